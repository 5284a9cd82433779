"""One I/O at a time, on a null disk."""

import re

from . import loads
from .fabrics import fabrics
from .results import Json, Plot, Results
from .setup import Setup
from .target import running

SILENCE_RATE = 100


def record(results: Results, path: str, label: str, ios: float, figures: dict[str, float]) -> None:
    for name, least_ios in (("mean", 1), ("p99", 100), ("p99.99", 10000)):
        if ios >= least_ios:
            results.add(Plot(path, "statistic", "µs"), label, name, figures[name])


def from_yardstick(raw: Json) -> dict[str, float]:
    return {"mean": raw["mean_us"], "p99": raw["p99_us"], "p99.99": raw["p9999_us"]}


def busy_and_asleep(
    setup: Setup, results: Results, path: str, label: str, program: str, *args: str
) -> None:
    core = setup.load_cores[0]
    raw = loads.yardstick(setup, program, core, "-q1", *args)
    record(results, path, label, raw["iops"] * setup.seconds, from_yardstick(raw))
    seconds = setup.seconds if setup.is_quick else max(setup.seconds, 1.5)
    raw = loads.yardstick(setup, program, core, "-q1", f"-R{SILENCE_RATE}", *args, seconds=seconds)
    record(
        results,
        f"{path}, after 10 ms of silence",
        label,
        raw["iops"] * seconds,
        from_yardstick(raw),
    )


def latency(setup: Setup, results: Results) -> None:
    """4 KiB reads at depth 1 on a null disk: back to back, and after the reactor has gone to sleep.

    A percentile is left out when there are too few I/Os to show it.
    """
    cores = setup.target_cores[:1]
    for label, folder in setup.turns():
        with running(setup, folder / "nvmf_tgt", cores) as target:
            local, *others = target.nulls(3)
            for (transport, address), bdev in zip(fabrics(setup).items(), others, strict=False):
                ids = target.serve_fabric(transport, address, [bdev])
                work = loads.READ._replace(depth=1)
                total = loads.nvme_perf(setup, ids, setup.load_cores[:1], work, "-L")
                figures = {f"p{k}": v for k, v in total["latency_percentiles_us"].items()}
                figures["mean"] = total["avg_latency_us"]
                record(results, f"{transport}, nvme_perf", label, total["io_completed"], figures)
            [text] = target.serve_fabric("TCP", "127.0.0.1", [local])
            port, nqn = re.findall(r"(?:trsvcid|subnqn):(\S+)", text)
            busy_and_asleep(setup, results, "TCP loopback", label, "tcpload", "-p", port, "-n", nqn)
        with running(setup, folder / "vhost", cores) as target:
            for protocol, bdev in zip(("blk", "scsi"), target.nulls(2), strict=True):
                args = [
                    "-i",
                    "-k",
                    *["-S"] * (protocol == "scsi"),
                    target.serve_vhost(protocol, bdev),
                ]
                busy_and_asleep(setup, results, f"vhost-{protocol}", label, "vhostload", *args)
