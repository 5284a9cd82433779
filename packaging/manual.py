"""manual.py NAME VERSION PROGRAM: prints the manual page NAME(1), made from PROGRAM --help."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SUMMARIES = {
    "nvmf_tgt": "serve block devices over NVMe over Fabrics",
    "vhost": "serve block devices to virtual machines",
    "pollux_tgt": "serve block devices to NVMe over Fabrics hosts and virtual machines",
    "nvme_perf": "measure NVMe drives and targets",
    "bdevperf": "measure Pollux's block devices",
    "pollux-rpc": "configure and inspect a Pollux daemon",
    "pollux-rpc-http-proxy": "offer a Pollux daemon's JSON-RPC over HTTP",
    "pollux-setup": "reserve huge pages and bind NVMe drives for Pollux",
}
# A term, which may have its description beside it. Deeper lines continue a description.
ENTRY = re.compile(r" {2,6}(\S.*?)(?: {2,}(\S.*))?")


def escaped(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-")


def body(lines: list[str]) -> Iterator[str]:
    after_entry = False
    for line in lines:
        entry = ENTRY.fullmatch(line)
        if entry:
            yield from (".TP", f"\\fB{escaped(entry[1])}\\fR")
            if entry[2]:
                yield escaped(entry[2])
        elif re.fullmatch(r"\w[\w ]*:", line):
            yield f".SH {line[:-1].upper()}"
        elif line.startswith(" "):
            yield escaped(line.strip())
        else:
            if after_entry or not line:
                yield ".PP"
            if line:
                yield escaped(line)
        after_entry = line.startswith(" ")


def page(name: str, version: str, help_text: str) -> Iterator[str]:
    usage, *lines = help_text.splitlines()
    while lines and lines[0].startswith(" "):
        usage += " " + lines.pop(0).strip()
    yield f'.TH {name.upper()} 1 "" "Pollux {version}" "Pollux"'
    yield from (".nh", ".ad l", ".SH NAME", f"{name} \\- {SUMMARIES[name]}")
    yield from (".SH SYNOPSIS", escaped(usage[len("usage: ") :]))
    yield from (".SH DESCRIPTION", *body(lines), ".SH SEE ALSO")
    yield ", ".join(f"\\fB{other}\\fR(1)" for other in SUMMARIES if other != name)
    yield from (".PP", "The manual is in \\fIshare/doc/pollux\\fR, under the prefix of Pollux.")


def main() -> None:
    name, version, program = sys.argv[1:]
    help_text = subprocess.check_output([program, "--help"], text=True)
    print(*page(name, version, help_text.replace(Path(program).name, name)), sep="\n")


if __name__ == "__main__":
    main()
