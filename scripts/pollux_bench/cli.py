"""Reads the command line, runs the experiments and saves the results after each."""

import argparse
import ipaddress
import json
import os
import re
import resource
import shlex
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from . import fabrics, kernel, latency, machine, report, vhost, vm
from .guest import repeat_in_guest
from .results import FORMAT_VERSION, Json, Results
from .setup import ROOT, BenchError, CannotRunError, Setup, run
from .target import PCI_ADDRESS

EXPERIMENTS: dict[str, Callable[[Setup, Results], None]] = {
    "target-tcp": fabrics.target_tcp,
    "target-rdma": fabrics.target_rdma,
    "initiator": fabrics.initiator,
    "latency": latency.latency,
    "connections": fabrics.connections,
    "vhost": vhost.vhost,
    "network": fabrics.network,
    "kernel": kernel.kernel,
    "vm": vm.vm,
}
CAN_RUN_IN_A_GUEST = ("target-rdma", "kernel")


def core_list(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0-3,8")
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",")]
    if any(ends[0] > ends[-1] for ends in ranges):
        raise argparse.ArgumentTypeError(f"{text!r} has a range that runs backwards")
    return list(dict.fromkeys(core for ends in ranges for core in range(ends[0], ends[-1] + 1)))


def drive(text: str) -> str:
    if PCI_ADDRESS.fullmatch(text.lower()):
        return text.lower()
    try:
        # The kernel refuses O_EXCL on a block device that is mounted or otherwise held.
        is_device = stat.S_ISBLK(os.stat(text).st_mode)
        os.close(os.open(text, os.O_RDWR | (os.O_EXCL if is_device else 0)))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{text}: {error.strerror}") from None
    return os.path.abspath(text)


def peer(text: str) -> tuple[str, Path]:
    label, _, folder = text.partition("=")
    if not label or label == "pollux" or not Path(folder, "nvmf_tgt").is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a new LABEL=FOLDER with nvmf_tgt in it")
    return label, Path(folder).resolve()


def address(text: str) -> str:
    return str(ipaddress.ip_address(text))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bench.py",
        description="Repeats the experiments of SPDK's reports, and writes results.json and "
        "report.html. With no options it uses RAM disks on loopback.",
    )
    add = parser.add_argument
    add("experiments", nargs="*", metavar="EXPERIMENT", help=f"{', '.join(EXPERIMENTS)} (all)")
    add("-o", "--output", type=Path, metavar="DIR", help="where the results go (BUILD/bench)")
    add("--build", type=Path, default=ROOT / "build", help="Pollux's build folder (build)")
    add(
        "--peer",
        type=peer,
        action="append",
        default=[],
        metavar="LABEL=DIR",
        help="also measure the nvmf_tgt and vhost there; repeatable",
    )
    add("--target-cores", type=core_list, metavar="LIST", help="such as 0-3,8 (the first half)")
    add("--load-cores", type=core_list, metavar="LIST", help="for the generators (the rest)")
    add(
        "--drive",
        type=drive,
        action="append",
        default=[],
        help="a PCI address, block device or file to use and OVERWRITE; repeatable",
    )
    add("--address", type=address, default="127.0.0.1", help="where TCP listens (127.0.0.1)")
    add("--rdma-address", type=address, metavar="ADDRESS", help="where RDMA listens")
    add(
        "--initiator",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="such as 'ssh HOST': runs nvme_perf and fio there, from the same build path",
    )
    add("--host-kernel", action="store_true", help="load modules and set up nvmet and LIO here")
    add("--kvm", action="store_true", help="run the guest of the vm experiment under KVM")
    add("--no-guests", action="store_true", help="leave out what needs QEMU")
    add("-t", "--seconds", type=float, default=0.5, help="measured in each run (0.5)")
    add("-n", "--rounds", type=int, default=3, help="runs for each point (3)")
    add("--quick", action="store_true", help="only the ends of each sweep, and fewer workloads")
    return parser


def choose_cores(options: argparse.Namespace) -> tuple[list[int], list[int]]:
    usable = sorted(os.sched_getaffinity(0))
    spare = [core for core in usable if core not in (options.load_cores or [])]
    target = options.target_cores or spare[: max(1, len(usable) // 2)] or usable
    load = options.load_cores or [core for core in usable if core not in target] or usable
    return target, load


def check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for name in set(options.experiments) - set(EXPERIMENTS):
        parser.error(f"there is no experiment {name!r}; choose from {', '.join(EXPERIMENTS)}")
    if not (0.1 <= options.seconds <= 3600 and options.rounds >= 1):
        parser.error("--seconds must be from 0.1 to 3600, and --rounds at least 1")
    target, load = choose_cores(options)
    for core in {*target, *([] if options.initiator else load)} - os.sched_getaffinity(0):
        parser.error(f"core {core} cannot be used here")
    if not (options.build / "bin/nvme_perf").exists():
        parser.error(f"{options.build} has no bin/nvme_perf: run ./configure && make")


def describe_run(setup: Setup, argv: list[str]) -> Json:
    versions = {
        f"Daemon {label}": run(folder / "nvmf_tgt", "--version").strip()
        for label, folder in setup.daemons.items()
    }
    shares_cores = not setup.initiator and bool(set(setup.target_cores) & set(setup.load_cores))
    return {
        "Command": shlex.join(["bench.py", *argv]),
        "Started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        **versions,
        "Target cores": setup.target_cores,
        "Load cores": setup.load_cores,
        "Target and load share cores": shares_cores,
        "Disks": setup.drives or ["RAM"],
        "Runs": f"{setup.rounds} of {setup.seconds:g} s for each point",
    }


def run_experiment(setup: Setup, name: str, may_boot: bool) -> Results:
    results = Results(name, " ".join((EXPERIMENTS[name].__doc__ or "").split()))
    try:
        try:
            if name == "vm" and not may_boot:
                raise CannotRunError("--no-guests was given")
            EXPERIMENTS[name](setup, results)
        except CannotRunError as error:
            if name not in CAN_RUN_IN_A_GUEST or not may_boot or results.runs:
                raise
            results.leave_out(f"{name} on this machine itself", error)
            repeat_in_guest(setup, results)
    except CannotRunError as error:
        results.leave_out(name, error)
    except (BenchError, OSError) as error:
        results.failures.append(str(error))
        results.progress(f"failed: {error}")
    return results


def main(argv: list[str]) -> int:
    parser = make_parser()
    options = parser.parse_args(argv)
    check(parser, options)
    build, (target_cores, load_cores) = options.build.resolve(), choose_cores(options)
    output = options.output or build / "bench"
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="pollux-bench-") as scratch:
            setup = Setup(
                build=build,
                daemons={"pollux": build / "bin", **dict(options.peer)},
                target_cores=target_cores,
                load_cores=load_cores,
                drives=options.drive,
                address=options.address,
                rdma_address=options.rdma_address,
                initiator=options.initiator,
                use_host_kernel=options.host_kernel,
                use_kvm=options.kvm,
                seconds=options.seconds,
                rounds=options.rounds,
                is_quick=options.quick,
                scratch=Path(scratch),
            )
            saved: Json = {"pollux_bench_format": FORMAT_VERSION, "machine": machine.describe()}
            saved |= {"run": describe_run(setup, argv), "experiments": []}
            for name in options.experiments or EXPERIMENTS:
                results = run_experiment(setup, name, may_boot=not options.no_guests)
                saved["experiments"].append(results.as_json())
                (output / "results.json").write_text(json.dumps(saved, indent=1), encoding="utf-8")
                (output / "report.html").write_text(report.page(saved), encoding="utf-8")
    except (BenchError, OSError) as error:
        print(f"bench.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"bench.py: interrupted; the experiments that ended are in {output}", file=sys.stderr)
        return 130
    print(f"{output}/report.html")
    return int(any(experiment["failures"] for experiment in saved["experiments"]))
