"""The experiments of the NVMe-oF reports."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from . import loads
from .loads import LARGE_READ, LARGE_WRITE, MIXED, READ, WRITE
from .results import Plot, Results
from .setup import BenchError, CannotRunError, Setup, run
from .target import running

SUBSYSTEMS = 16


def fabrics(setup: Setup) -> dict[str, str]:
    return {"TCP": setup.address} | ({"RDMA": setup.rdma_address} if setup.rdma_address else {})


def scale_target(setup: Setup, results: Results, transport: str, address: str) -> None:
    count = max(4, len(setup.target_cores), len(setup.load_cores), len(setup.drives))
    workloads = (READ, LARGE_WRITE) if setup.is_quick else (READ, WRITE, MIXED)
    for cores in setup.core_sweep(setup.target_cores):
        for label, folder in setup.turns():
            with running(setup, folder / "nvmf_tgt", cores) as target:
                ids = target.serve_fabric(transport, address, target.disks(count))
                for work in workloads + (() if setup.is_quick else (LARGE_READ, LARGE_WRITE)):
                    load = partial(loads.nvme_perf, setup, ids, setup.load_cores, work)
                    total, used = loads.with_cores_used(target, load)
                    size = "4 KiB random" if work.is_random else "128 KiB sequential"
                    plot = Plot(f"{transport}, {size}", "target cores", "IOPS")
                    series = f"{label} {work.name.split()[-1]}"
                    results.add(plot, series, len(cores), total["iops"])
                    per_core = plot._replace(y_label="IOPS for each core used")
                    results.add(per_core, series, len(cores), total["iops"] / used)


def target_tcp(setup: Setup, results: Results) -> None:
    """The target on more and more cores, over TCP, under nvme_perf on all the load's cores."""
    scale_target(setup, results, "TCP", setup.address)


def target_rdma(setup: Setup, results: Results) -> None:
    """The same over RDMA."""
    if not setup.rdma_address:
        raise CannotRunError("no --rdma-address was given")
    scale_target(setup, results, "RDMA", setup.rdma_address)


def initiator(setup: Setup, results: Results) -> None:
    """Pollux's initiator on more cores and at more depth: 4 KiB reads of null disks."""
    has_plugin = (setup.build / "fio/spdk_bdev").exists() and shutil.which("fio")
    if not has_plugin:
        results.leave_out("the fio plugin", "fio or the plugin is missing")
    for transport, address in fabrics(setup).items():
        for label, folder in setup.turns():
            with running(setup, folder / "nvmf_tgt", setup.target_cores) as target:
                ids = target.serve_fabric(transport, address, target.nulls(len(setup.load_cores)))
                for cores in setup.core_sweep(setup.load_cores):
                    series = f"{len(cores)} core{'s' * (len(cores) > 1)}, to {label}"
                    for depth in setup.sweep(1, 8, 32, 64, 128):
                        job = (setup, ids[: len(cores)], cores, READ._replace(depth=depth))
                        plot = Plot(f"nvme_perf, {transport}", "depth for each core", "IOPS")
                        results.add(plot, series, depth, loads.nvme_perf(*job)["iops"])
                        if has_plugin:
                            plot = plot._replace(title=f"fio plugin, {transport}")
                            results.add(plot, series, depth, loads.fio_plugin(*job))


def connections(setup: Setup, results: Results) -> None:
    """16 subsystems with more and more connections, which share a depth of 32 for each."""
    for transport, address in fabrics(setup).items():
        plot = Plot(f"{transport}, 16 subsystems", "connections to each", "IOPS")
        for label, folder in setup.turns():
            with running(setup, folder / "nvmf_tgt", setup.target_cores) as target:
                ids = target.serve_fabric(transport, address, target.disks(SUBSYSTEMS))
                for count in setup.sweep(1, 4, 16, 32):
                    for work in (READ,) if setup.is_quick else (READ, WRITE, MIXED):
                        job = (ids, setup.load_cores[:SUBSYSTEMS], work._replace(depth=32))
                        total = loads.nvme_perf(setup, *job, "-P", count)
                        results.add(plot, f"{label} {work.name.split()[-1]}", count, total["iops"])


@contextlib.contextmanager
def linked_namespaces(mtu: int) -> Iterator[dict[str, list[str]]]:
    """Yields each end's address, and a prefix that runs a command there."""
    names = {f"192.0.2.{end}": f"pollux-bench-{os.getpid()}-{end}" for end in (1, 2)}
    near, far = names.values()
    with contextlib.ExitStack() as stack:
        try:
            for name in names.values():
                run("ip", "netns", "add", name)
                stack.callback(run, "ip", "netns", "delete", name)
            run("ip", "-n", near, "link", "add", "v0", "type", "veth", "peer", "v0", "netns", far)
        except BenchError as error:
            raise CannotRunError(f"it needs root, iproute2 and veth: {error}") from None
        for address, name in names.items():
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "v0")
            # A veth would otherwise carry 64 KiB at a time, whatever its MTU.
            run("ip", "-n", name, "link", "set", "v0", "mtu", mtu, "gso_max_segs", 1, "up")
        yield {address: ["nsenter", f"--net=/run/netns/{n}"] for address, n in names.items()}


def network(setup: Setup, results: Results) -> None:
    """MTU 1500 against 9000, between two network namespaces, with segmentation offload off."""
    local = replace(setup, initiator=[])
    for label, folder in setup.turns():
        for mtu in (1500, 9000):
            with linked_namespaces(mtu) as ends:
                (address, near), (_, far) = ends.items()
                with running(setup, folder / "nvmf_tgt", setup.target_cores, near) as target:
                    ids = target.serve_fabric("TCP", address, target.disks(4))
                    for work in (READ,) if setup.is_quick else (READ, WRITE, LARGE_READ):
                        total = loads.nvme_perf(local, ids, setup.load_cores, work, prefix=far)
                        plot = Plot("TCP between namespaces", "MTU", "MiB/s")
                        results.add(plot, f"{label} {work.name}", str(mtu), total["mibps"])
