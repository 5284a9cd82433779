"""rpc.py slow: the last slow requests, and where their time went."""

from __future__ import annotations

import argparse
import json
from datetime import datetime

from .client import Client
from .schema import Json
from .text import duration, plain, plural, table

STAGES = {
    "network": "waiting for the host to send its data or take the answer",
    "buffer": "waiting for a data buffer; iobuf_set_options gives more",
    "qos": "held by a rate limit; see bdev_set_qos_limit",
    "device": "in the device",
}
NAMES = ("client", "subsystem", "bdev")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--count", type=positive, default=20, help="How many to show (%(default)s).")
    add("-w", "--worst", action="store_true", help="Show the slowest, and not the latest.")
    add("-f", "--filter", default="", metavar="TEXT", help="Only those with this in a name.")
    add("-c", "--clear", action="store_true", help="Empty the record afterwards.")
    add("--json", action="store_true", help="Print them as JSON.")


def microseconds(value: int) -> str:
    return duration(value / 1e6) if value else "-"


def row(request: Json) -> list[str]:
    ended = datetime.fromtimestamp(request["ended_unix_us"] / 1e6)
    return [
        ended.isoformat(" ", "milliseconds"),
        microseconds(request["total_us"]),
        *(microseconds(request["stages_us"][stage]) for stage in STAGES),
        request["op"],
        f"{request['offset_blocks']}+{request['num_blocks']}" if request["num_blocks"] else "-",
        f"{request['status']:#x}" if request["status"] else "ok",
        str(request["core"]),
        plain(request.get("bdev", "-")),
        f"{request['protocol']} {plain(request.get('client', '-'))}",
    ]


def verdict(requests: list[Json]) -> str:
    totals = {stage: sum(request["stages_us"][stage] for request in requests) for stage in STAGES}
    worst = max(STAGES, key=totals.__getitem__)
    share = totals[worst] / max(sum(totals.values()), 1)
    return f"{share:.0%} of their time was spent {STAGES[worst]}."


def run(client: Client, args: argparse.Namespace) -> None:
    record = client.call("metrics_get_slow_requests", {"clear": args.clear})
    requests = [r for r in record["requests"] if any(args.filter in r.get(n, "") for n in NAMES)]
    if args.worst:
        requests.sort(key=lambda request: request["total_us"])
    shown = requests[-args.count :]
    if args.json:
        print(json.dumps(shown, indent=2))
        return
    if shown:
        heads = ["ENDED", "TOTAL", *map(str.upper, STAGES), "OP", "BLOCKS", "STATUS", "CORE"]
        rows = [[*heads, "BDEV", "CLIENT"], *map(row, shown)]
        print(*table(rows, left=(0, 6, 10, 11)), sep="\n")
        print(f"\n{len(shown)} of {plural(len(requests), 'recorded request')}.", verdict(shown))
    if not record["threshold_us"]:
        print("The record is off: metrics_set_slow_threshold turns it on.")
    elif not shown:
        print(f"No request of {microseconds(record['threshold_us'])} or more is on record.")
