"""The load generators. Each call is one run."""

import json
import math
import shlex
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

from .results import Json
from .setup import Setup, mask, run
from .target import Target

T = TypeVar("T")
WARM_UP_SECONDS = 0.2


class Workload(NamedTuple):
    name: str
    is_random: bool
    io_bytes: int
    read_percent: int
    depth: int


READ = Workload("4 KiB random read", True, 4096, 100, 128)
WRITE = Workload("4 KiB random write", True, 4096, 0, 128)
MIXED = Workload("4 KiB random 70/30", True, 4096, 70, 128)
LARGE_READ = Workload("128 KiB sequential read", False, 131072, 100, 16)
LARGE_WRITE = Workload("128 KiB sequential write", False, 131072, 0, 16)


def json_in(output: str) -> Any:
    """The object that starts a line, amid a program's other output."""
    return json.JSONDecoder().raw_decode(output, ("\n" + output).index("\n{"))[0]


def on_initiator(setup: Setup, argv: Sequence[object], stdin: str = "") -> str:
    words = [str(word) for word in argv]
    return run(*([*setup.initiator, shlex.join(words)] if setup.initiator else words), stdin=stdin)


def nvme_perf(
    setup: Setup,
    ids: Sequence[str],
    cores: Sequence[int],
    work: Workload,
    *flags: object,
    prefix: Sequence[str] = (),
) -> Json:
    """`work.depth` is for each pair of a namespace and a core."""
    argv = [*prefix, setup.build / "bin/nvme_perf", "-c", mask(cores), "--disable-cpumask-locks"]
    argv += ["-u", "-t", setup.seconds, "-a", WARM_UP_SECONDS, "--json-output", "/dev/stdout"]
    argv += ["-w", "randrw" if work.is_random else "rw", "-M", work.read_percent]
    argv += ["-q", work.depth, "-o", work.io_bytes, *flags]
    argv += [word for transport_id in ids for word in ("-r", transport_id)]
    return dict(json_in(on_initiator(setup, argv))["total"])


def fio_flags(seconds: float, work: Workload) -> list[str]:
    return [
        *("--output-format=json", "--thread", "--direct=1", "--group_reporting", "--norandommap"),
        *("--time_based", f"--runtime={seconds * 1000:.0f}ms", "--ramp_time=200ms"),
        f"--rw={'randrw' if work.is_random else 'rw'}",
        *(f"--rwmixread={work.read_percent}", f"--bs={work.io_bytes}", f"--iodepth={work.depth}"),
    ]


def fio_iops(output: str) -> float:
    [job] = json_in(output)["jobs"]
    return float(job["read"]["iops"] + job["write"]["iops"])


def fio_plugin(setup: Setup, ids: Sequence[str], cores: Sequence[int], work: Workload) -> float:
    """One job for each core, each on a subsystem of its own."""
    calls = [
        {
            "method": "bdev_nvme_attach_controller",
            "params": {"name": f"Nvme{n}", **dict(pair.split(":", 1) for pair in text.split())},
        }
        for n, text in enumerate(ids)
    ]
    config = json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]})
    argv = ["fio", f"--ioengine={setup.build}/fio/spdk_bdev", "--spdk_json_conf=CONFIG"]
    argv += fio_flags(setup.seconds, work)
    for n, core in enumerate(cores):
        argv += [f"--name={n}", f"--filename=Nvme{n}n1", f"--cpus_allowed={core}"]
    command = shlex.join(argv).replace("=CONFIG", '="$config"')
    script = f'config=$(mktemp) && trap \'rm "$config"\' EXIT && cat >"$config" && {command}'
    return fio_iops(on_initiator(setup, ["sh", "-c", script], stdin=config))


def yardstick(setup: Setup, program: str, core: int, *args: object, seconds: float = 0) -> Json:
    """tcpload or vhostload, which run beside the target."""
    path = setup.build / "test/bench" / program
    return dict(json_in(run("taskset", "-c", core, path, "-t", seconds or setup.seconds, *args)))


def vms(setup: Setup, protocol: str, sockets: Sequence[str], work: Workload) -> float:
    """The IOPS of all these VMs, shared out among the load's cores."""
    cores = setup.load_cores[: len(sockets)]
    flags = ["-i", "-k", *(["-S"] if protocol == "scsi" else [])]
    flags += [f"-q{work.depth}", f"-b{work.io_bytes}", f"-r{work.read_percent}"]

    def drive(n: int) -> float:
        share = sockets[n :: len(cores)]
        return float(yardstick(setup, "vhostload", cores[n], *flags, *share)["iops"])

    with ThreadPoolExecutor(len(cores)) as pool:
        return math.fsum(pool.map(drive, range(len(cores))))


def with_cores_used(target: Target, load: Callable[[], T]) -> tuple[T, float]:
    """Runs a load, and finds how many cores the target kept busy meanwhile.

    That is its use over the busiest half of the measured time, which leaves out the generator's
    connecting and disconnecting.
    """
    step, samples = target.setup.seconds / 10, [(time.monotonic(), target.cpu_seconds())]
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(load)
        while len(samples) == 1 or not result.done():
            wait([result], timeout=step)
            samples.append((time.monotonic(), target.cpu_seconds()))
    spans = zip(samples, samples[min(5, len(samples) - 1) :], strict=False)
    return result.result(), max((c2 - c1) / (t2 - t1) for (t1, c1), (t2, c2) in spans)
