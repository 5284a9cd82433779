"""The client's commands for people. Each is a module, loaded only when it is run."""

from __future__ import annotations

import argparse
import importlib

from .client import Client

SUMMARIES = {
    "top": "Watch cores, disks, hosts and VMs.",
    "status": "Show one tree, from drives to bdevs, exports and the hosts connected.",
    "slow": "List the last slow requests, with the time that each stage took.",
    "doctor": "Check this machine's set-up, and say how to mend it. It needs no daemon.",
    "check_config": "Check a JSON or INI configuration, and list what Pollux lacks for it.",
}


def parser_of(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"rpc.py {name}", description=SUMMARIES[name])
    importlib.import_module(f".{name}", __package__).add_arguments(parser)
    return parser


def run(name: str, client: Client, args: argparse.Namespace) -> None:
    importlib.import_module(f".{name}", __package__).run(client, args)
