"""rpc.py check_config. The daemon's own program reads the file and decodes each call, without
starting, so that the verdict cannot drift from the loader's. Names are followed here."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from .client import Client, CommandError
from .schema import ROOT, Json
from .text import plain, plural

PROGRAM = "pollux_tgt"
REPORT_FORMAT = 1
# Any other reason is an error.
LABELS = {"not_supported": "lacks", "unknown_method": "lacks", "skipped": "lacks", "notice": "note"}

BDEV_PARAMS = ("bdev_name", "dev_name")
MAX_STACK_DEPTH = 64
# SPDK finds logical volumes on their disks, so a saved file only uses their names.
VOLUME_NAME = r"[0-9a-fA-F-]{36}|[^/]+/[^/]+"
SUBSYSTEM_MAKER, TRANSPORT_MAKER = "nvmf_create_subsystem", "nvmf_create_transport"
DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
TRANSPORTS = ("TCP", "RDMA", "VFIOUSER", "PCIE")
# Names that a method chooses when it is given none.
NUMBERED = {"bdev_malloc_create": "Malloc", "bdev_rbd_create": "Ceph"}

Findings = Iterator[tuple[str, str]]  # each a label and a sentence


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="The configuration; - for standard input.")
    add("--program", metavar="PATH", help=f"The daemon to check it for ({PROGRAM}).")


def find_program() -> str:
    build = Path(os.environ.get("POLLUX_BUILD", Path(ROOT, "build")))
    folders = [build / "bin", Path(sys.argv[0]).absolute().parent, *os.get_exec_path()]
    if program := shutil.which(PROGRAM, path=os.pathsep.join(map(str, folders))):
        return program
    raise CommandError(f"check_config needs {PROGRAM}: build it, or name it with --program.")


def report_on(path: str, program: str) -> Json:
    command = [program, f"--report-on-config={'/dev/stdin' if path == '-' else path}"]
    try:
        # Descriptors stay open for a file such as <(command).
        done = subprocess.run(command, capture_output=True, check=False, close_fds=False)
        report: Json = json.loads(done.stdout)
    except OSError as error:
        raise CommandError(f"Cannot run {program}: {error.strerror}.") from None
    except ValueError:
        complaint = plain(done.stderr.decode(errors="replace").strip())
        raise CommandError(f"{program} gave no report. {complaint}") from None
    if report.get("format") != REPORT_FORMAT:
        raise CommandError(f"{program} is from another release than this client.")
    return report


class Names:
    """What the calls so far have made. Each method gives the faults that it finds."""

    def __init__(self) -> None:
        self.made: dict[str, set[str]] = {
            "bdev": set(),
            "subsystem": {DISCOVERY_NQN},
            "transport": set(),
            "vhost controller": set(),
        }
        self.drives: set[str] = set()
        self.uuids: set[str] = set()
        self.bases: dict[str, str] = {}
        self.numbers: Counter[str] = Counter()

    def make(self, kind: str, name: object) -> Findings:
        if str(name) in self.made[kind]:
            yield "error", f"An earlier entry has already made the {kind} {name}."
        self.made[kind].add(str(name))

    def use(self, kind: str, name: object) -> Findings:
        if name is not None and str(name) not in self.made[kind]:
            yield "error", f"No earlier entry makes the {kind} {name}."

    def may_be_bdev(self, name: str, seen: tuple[str, ...] = ()) -> bool:
        """Which namespaces and partitions there are shows only once the disk is opened."""
        if name in seen or len(seen) > MAX_STACK_DEPTH:
            return False
        if name in self.made["bdev"]:
            return name not in self.bases or self.may_be_bdev(self.bases[name], (*seen, name))
        if part := re.fullmatch(r"(.*)([pn])\d+", name):
            is_partition = part[2] == "p" and self.may_be_bdev(part[1], (*seen, name))
            return is_partition or (part[2] == "n" and part[1] in self.drives)
        return name.lower() in self.uuids

    def follow_bdevs(self, method: str, params: Json) -> Findings:
        namespace = params.get("namespace")
        names = params | (namespace if isinstance(namespace, dict) else {})
        keys = [*BDEV_PARAMS, *(["name"] if method == "bdev_set_qos_limit" else [])]
        for name in (str(names[key]) for key in keys if key in names):
            if not self.may_be_bdev(name) and re.fullmatch(VOLUME_NAME, name):
                yield "lacks", f"{name} seems to be a logical volume, which Pollux cannot open."
            elif not self.may_be_bdev(name):
                what = "what is under " if name in self.made["bdev"] else ""
                yield "error", f"No earlier entry makes {what}the bdev {name}."
        if method.startswith("bdev_") and "uuid" in params:
            self.uuids.add(str(params["uuid"]).lower())
        # These may come before their bases, and wait for them.
        if "base_name" in params:
            self.bases[f"EE_{params['base_name']}"] = str(params["base_name"])
        if "base_bdev_name" in params:
            self.bases[str(params.get("name"))] = str(params["base_bdev_name"])
        if method == "bdev_nvme_attach_controller":
            self.drives.add(str(params.get("name")))
        elif method == "bdev_error_create":
            yield from self.make("bdev", f"EE_{params.get('base_name')}")
        elif re.fullmatch(r"bdev_\w+_create", method) and "name" in params:
            yield from self.make("bdev", params["name"])
        elif method in NUMBERED:
            self.made["bdev"].add(f"{NUMBERED[method]}{self.numbers[method]}")
            self.numbers[method] += 1
        elif re.fullmatch(r"bdev_\w+_delete", method):
            self.made["bdev"].discard(str(params.get("name")))

    def follow_exports(self, method: str, params: Json) -> Findings:
        address = params.get("listen_address")
        if method == SUBSYSTEM_MAKER and "nqn" in params:
            yield from self.make("subsystem", params["nqn"])
        elif method == TRANSPORT_MAKER and "trtype" in params:
            yield from self.make("transport", str(params["trtype"]).upper())
        elif re.fullmatch(r"vhost_create_\w+_controller", method) and "ctrlr" in params:
            yield from self.make("vhost controller", params["ctrlr"])
        elif method.startswith("nvmf_"):
            yield from self.use("subsystem", params.get("nqn"))
        elif method.startswith("vhost_") and "/" not in str(params.get("ctrlr")):
            yield from self.use("vhost controller", params.get("ctrlr"))
        if isinstance(address, dict) and "trtype" in address:
            yield from self.use("transport", str(address["trtype"]).upper())
        if method == "nvmf_delete_subsystem":
            self.made["subsystem"].discard(str(params.get("nqn")))
        if method == "vhost_delete_controller":
            self.made["vhost controller"].discard(str(params.get("ctrlr")))


def findings_of(call: Json, names: Names) -> Findings:
    method = call["method"]
    params = call["params"] if isinstance(call.get("params"), dict) else {}
    for finding in call["findings"]:
        yield LABELS.get(finding["reason"], "error"), finding["text"].removeprefix(f"{method}: ")
    if str(params.get("trtype", "TCP")).upper() not in TRANSPORTS and not call["findings"]:
        yield "lacks", f"Pollux has no {params['trtype']} transport."
    yield from names.follow_bdevs(method, params)
    yield from names.follow_exports(method, params)
    path = params.get("filename")
    if isinstance(path, str) and not os.path.exists(path):
        yield "note", f"{path} does not exist on this machine."


def run(client: Client, args: argparse.Namespace) -> None:
    report, names = report_on(args.file, args.program or find_program()), Names()
    lines = [(LABELS.get(each["reason"], "error"), each["text"]) for each in report["findings"]]
    for call in report["calls"]:
        entry = f"{call['subsystem']} entry {call['entry']}"
        where = (f"Line {call['line']}" if "line" in call else entry) + f", {call['method']}"
        lines += [(label, f"{where}: {text}") for label, text in findings_of(call, names)]
    lines = list(dict.fromkeys(lines))
    for label, text in lines:
        print(f"{label}: {plain(text)}")
    counts = Counter(label for label, _ in lines)
    checked = f"{plain(args.file)}: {plural(len(report['calls']), 'call')}"
    if counts["error"] or counts["lacks"]:
        sys.stdout.flush()
        lacking = plural(counts["lacks"], "thing")
        raise CommandError(
            f"{checked}, {plural(counts['error'], 'error')}, {lacking} that Pollux lacks."
        )
    print(f"{checked}, no errors, and nothing that Pollux lacks.")
