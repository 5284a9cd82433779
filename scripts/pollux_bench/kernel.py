"""Against Linux's NVMe-oF target and initiator."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from . import loads
from .configfs import load_modules, nvmet
from .fabrics import fabrics
from .results import Plot, Results
from .setup import BenchError, CannotRunError, Setup, run
from .target import running


@contextlib.contextmanager
def linux_initiator(transport_id: str) -> Iterator[Path]:
    """Yields the disk, found by the subsystem's name so that it can be no other."""
    where, host = dict(pair.split(":", 1) for pair in transport_id.split()), uuid.uuid4()
    transport, nqn = where["trtype"].lower(), where["subnqn"]
    load_modules(f"nvme-{transport}")
    flags = ["-t", transport, "-a", where["traddr"], "-s", where["trsvcid"], "-n", nqn]
    run("nvme", "connect", *flags, "-q", f"nqn.2014-08.org.nvmexpress:uuid:{host}", "-I", host)
    try:
        for _ in range(600):
            for file in Path("/sys/block").glob("nvme*/device/subsysnqn"):
                device = Path("/dev", file.parts[3])
                if file.read_text().strip() == nqn and device.exists():
                    yield device
                    return
            time.sleep(0.1)
        raise BenchError(f"Linux found no disk in {nqn}")
    finally:
        run("nvme", "disconnect", "-n", nqn)


def compare_initiators(setup: Setup, results: Results, target: str, transport_id: str) -> None:
    transport, cores = transport_id.split()[0].removeprefix("trtype:"), setup.load_cores[:1]
    workloads = [work._replace(depth=32) for work in (loads.READ, loads.WRITE)]
    for work in workloads:
        plot = Plot(f"{transport}, {work.name}", "initiator", "IOPS")
        results.add(
            plot, target, "nvme_perf", loads.nvme_perf(setup, [transport_id], cores, work)["iops"]
        )
    with linux_initiator(transport_id) as disk:
        for work in workloads:
            job = [
                "--name=job",
                f"--filename={disk}",
                "--ioengine=libaio",
                f"--cpus_allowed={cores[0]}",
            ]
            iops = loads.fio_iops(run("fio", *loads.fio_flags(setup.seconds, work), *job))
            results.add(
                Plot(f"{transport}, {work.name}", "initiator", "IOPS"), target, "Linux, fio", iops
            )


def kernel(setup: Setup, results: Results) -> None:
    """nvmet beside each daemon, under nvme_perf and under Linux's initiator, at depth 32.

    All serve memory. nvmet may use any core.
    """
    if not setup.use_host_kernel:
        raise CannotRunError("--host-kernel was not given")
    for transport, address in fabrics(setup).items():
        for _ in range(setup.rounds):
            with nvmet(transport, address) as transport_id:
                compare_initiators(setup, results, "nvmet", transport_id)
            for label, folder in setup.daemons.items():
                with running(setup, folder / "nvmf_tgt", setup.target_cores) as target:
                    [ours] = target.serve_fabric(
                        transport, address, [target.create("malloc", "Ram")]
                    )
                    compare_initiators(setup, results, label, ours)
