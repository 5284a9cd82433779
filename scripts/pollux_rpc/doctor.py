"""rpc.py doctor: runs the checks, and prints what they find."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from .client import Client, CommandError
from .doctor_checks import PROBLEM, WARNING, Checks
from .machine import Machine, cpumask, look_at_daemon
from .text import plain, plural, table

# It should finish even when the daemon is what is wrong.
ANSWER_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--cpumask", type=cpumask, help="The mask to check (the daemon's, or 0x1).")
    add("--root", type=Path, default=Path("/"), help="Read proc, sys and dev under this folder.")
    add("--json", action="store_true", help="Print the findings as JSON.")


def run(client: Client, args: argparse.Namespace) -> None:
    machine = Machine(args.root)
    if not (args.root / "proc").is_dir():
        raise CommandError(f"{plain(args.root / 'proc')} is not a folder.")
    client.timeout = min(client.timeout, ANSWER_SECONDS)
    try:
        daemon = look_at_daemon(client, machine)
        subject = f"Checked this machine and the daemon at {client.address}"
    except CommandError:
        daemon = None
        subject = f"No daemon answers at {client.address}. Checked for one that you would start"
    checks = Checks(machine, daemon, args.cpumask).all()
    findings = [(name, finding) for name, check in checks.items() for finding in check()]
    counts = Counter(finding.level for _, finding in findings)
    summary = f"{plain(subject)}: {plural(counts[PROBLEM], 'problem')}"
    summary += f", {plural(counts[WARNING], 'warning')}."
    if args.json:
        print(json.dumps([{"check": name, **vars(each)} for name, each in findings], indent=2))
    else:
        rows = []
        for name, finding in findings:
            rows.append([finding.level, name, plain(finding.text)])
            rows += [["", "", f"Fix: {plain(finding.fix)}"]] if finding.fix else []
        print(*table(rows, left=(0, 1, 2)), "", sep="\n")
    sys.stdout.flush()
    if counts[PROBLEM]:
        raise CommandError(summary)
    if not args.json:
        print(summary)
