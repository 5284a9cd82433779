"""Writes docs/rpc-reference.md from the schema; with --check, says whether it is up to date.

usage: PYTHONPATH=scripts python3 -m pollux_rpc.reference [--check]
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from .options import options_of
from .schema import ROOT, Folder, Method, Param, all_folders

PAGE = Path(ROOT, "docs", "rpc-reference.md")
COMMAND = "PYTHONPATH=scripts python3 -m pollux_rpc.reference"
INTRODUCTION = f"""\
# RPC reference

Every method, by the folder that serves it. [rpc.md](rpc.md) describes the protocol and
`scripts/rpc.py`. A method works at run time and returns `true` unless its entry says otherwise.

This page is made from the [schema](rpc-schema.md): `{COMMAND}`.
"""
STATES = {"startup": "Start-up state only.", "any": "Works in the start-up state too."}


def code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def flattened(
    params: list[Param], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Param]]:
    for param in params:
        if not param.inline:
            yield (*path, param.name), param
        yield from flattened(param.members, path if param.inline else (*path, param.name))


def parameter_rows(method: Method) -> Iterator[str]:
    options = {option.path: option for option in options_of(method)}
    for path, param in flattened(method.params, ()):
        option = options.get(path)
        flags = code(option.shown + option.off) if option else ""
        place = f"argument {param.position}" if option and param.position else flags
        place += ", in MiB" if param.form == "mib_to_blocks" else ""
        place += " clears it" if param.form == "clear" else ""
        legacy = [f"Also {code(param.legacy)}."] if param.legacy else []
        kind = param.type + (", required" if param.required else "")
        text = " ".join([param.help, *param.notes(), *legacy])
        yield row(code([".".join(path)]), kind, place, text)


def describe(method: Method) -> Iterator[str]:
    facts = [
        method.help,
        STATES.get(method.state),
        method.waits and "May be overtaken.",
        method.aliases and f"Also {code(method.aliases)}.",
    ]
    yield f"### {method.name}\n\n{' '.join(fact for fact in facts if isinstance(fact, str))}\n"
    if method.params:
        yield row("Parameter", "Type", "rpc.py", "Meaning") + "\n|---|---|---|---|"
        yield "\n".join(parameter_rows(method)) + "\n"
    if method.result:
        yield f"Result: {method.result}\n"


def render(folders: list[Folder]) -> Iterator[str]:
    served = {str(Path(f.path).relative_to(ROOT)): f.methods() for f in folders if f.raw_methods}
    yield INTRODUCTION
    yield row("Folder", "Methods") + "\n|---|---|"
    for title, methods in served.items():
        yield row(f"`{title}`", ", ".join(f"[{m.name}](#{m.name})" for m in methods))
    yield ""
    for title, methods in served.items():
        yield f"## {title}\n"
        for method in methods:
            yield from describe(method)
    yield "## Refused methods\n\nThese fail with -32601 and the reason, as do their older names.\n"
    yield row("Methods", "Reason") + "\n|---|---|"
    for folder in folders:
        for refusal in folder.refusals:
            yield row(code(list(refusal["methods"])), refusal["why"])


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Writes {PAGE.name} from the schema.")
    parser.add_argument("--check", action="store_true", help="only fail if it is out of date")
    text = "\n".join(render(all_folders())) + "\n"
    if not parser.parse_args().check:
        PAGE.write_text(text, encoding="utf-8")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != text:
        sys.exit(f"docs/{PAGE.name} is out of date. Run: {COMMAND}")


if __name__ == "__main__":
    main()
