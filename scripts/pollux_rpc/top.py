"""rpc.py top: cores, disks, hosts and VMs, live or once."""

from __future__ import annotations

import argparse
import sys
import time

from .client import Client, CommandError
from .samples import Sample
from .top_tables import KINDS, SORT_KEYS, Table


def interval(text: str) -> float:
    if not 0.05 <= float(text) <= 3600:
        raise ValueError(text)
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--once", action="store_true", help="Print one interval as plain text, and end.")
    add("-d", "--delay", type=interval, default=1, help="Seconds an interval, 0.05 to 3600 (1).")
    add("-s", "--sort", choices=SORT_KEYS, metavar="COLUMN", help="One of: %(choices)s.")
    add("-r", "--reverse", action="store_true", help="Sort the other way.")
    add("-o", "--only", choices=list(KINDS), help="Show one table.")
    add("-f", "--filter", default="", metavar="TEXT", help="Only the rows with this in their name.")


def print_once(client: Client, tables: list[Table], args: argparse.Namespace) -> None:
    before = Sample.take(client)
    time.sleep(args.delay)
    after = Sample.take(client)
    blocks = []
    for table in tables:
        table.update(before, after)
        if (rows := table.sorted_rows(args.filter)) or args.only:
            blocks.append("\n".join(table.plain_lines(rows)))
    print(*blocks, sep="\n\n")


def run(client: Client, args: argparse.Namespace) -> None:
    tables = {name: Table(kind, args.sort, args.reverse) for name, kind in KINDS.items()}
    if args.once:
        print_once(client, [tables[args.only]] if args.only else list(tables.values()), args)
    elif sys.stdin.isatty() and sys.stdout.isatty():
        from .top_screen import watch

        watch(client, tables, args)
    else:
        raise CommandError("top needs a terminal; top --once prints plain text.")
