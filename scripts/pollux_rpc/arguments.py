"""Turns a method's command line into its parameters."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

from .options import Option, hyphenated, options_of
from .schema import INTEGER_RANGES, Json, Method, Param

DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
MIB = 1024 * 1024


# argparse names these functions in its complaints: "invalid integer value".
def integer(text: str) -> int:
    return int(text, 16 if text.lower().startswith("0x") else 10)


def size(text: str) -> int:
    """From MiB, which may have a fraction, to bytes."""
    try:
        return int(float(text) * MIB)
    except OverflowError:
        raise ValueError(text) from None


def pair(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def converter(param: Param) -> Callable[[str], Any]:
    everyone = [member.name for member in param.members]
    by_form: dict[str, Callable[[str], Any]] = {
        "mib_to_blocks": size,
        "spaces": str.split,
        "nqn": lambda text: DISCOVERY_NQN if text == "discovery" else text,
        "members": lambda text: dict.fromkeys(
            everyone if text == "all" else comma_list(text), True
        ),
    }
    by_type: dict[str, Callable[[str], Any]] = {"strings": comma_list, "map": pair}
    by_type |= dict.fromkeys(INTEGER_RANGES, integer)
    return by_form.get(param.form) or by_type.get(param.type, str)


def metavar(param: Param) -> str:
    if param.form == "mib_to_blocks":
        return "size_mib"
    return "KEY=VALUE" if param.type == "map" else param.name


def help_of(option: Option) -> str:
    required = ["Required."] if option.is_required and not option.param.position else []
    return " ".join([option.param.help, *required, *option.param.notes()]).replace("%", "%%")


def spelled(flag: str) -> str:
    """Long flags once had underscores."""
    name, equals, value = flag.partition("=")
    return hyphenated(name[2:]) + equals + value if flag.startswith("--") else flag


class Formatter(argparse.HelpFormatter):
    """Left to find the width, argparse imports shutil and its compressors, even to show no help."""

    def __init__(self, prog: str) -> None:
        try:
            columns = int(os.environ.get("COLUMNS") or os.get_terminal_size(1).columns)
        except (OSError, ValueError):
            columns = 0
        super().__init__(prog, width=(columns if columns > 0 else 80) - 2)


class MethodParser(argparse.ArgumentParser):
    def __init__(self, method: Method) -> None:
        super().__init__(
            prog=f"rpc.py {method.name}",
            description=method.help.replace("%", "%%"),
            formatter_class=Formatter,
        )
        self.options = options_of(method)
        self.taken = {"-h", "--help"}
        for option in sorted(self.options, key=lambda option: option.param.position):
            self._add_option(option)
        for option in self.options:
            self._add_flags(option, option.spare, argparse.SUPPRESS)
            if option.param.type == "bool":
                negated = hyphenated(f"no_{option.param.name}")
                self._add_flags(option, [negated], argparse.SUPPRESS, turns_off=True)

    def _add_option(self, option: Option) -> None:
        param = option.param
        if param.position:
            # Optional to argparse, since a flag may give it instead.
            self.add_argument(
                str(option.path),
                nargs=None if option.is_required and not option.on else "?",
                type=converter(param),
                metavar=metavar(param),
                help=help_of(option),
            )
            option.spare = [] if option.is_required and not option.on else option.spare
        self._add_flags(option, option.shown, help_of(option))
        self._add_flags(option, option.on, argparse.SUPPRESS)
        self._add_flags(option, option.off, f"Set {param.name} to false.", turns_off=True)

    def _add_flags(
        self, option: Option, flags: list[str], text: str, turns_off: bool = False
    ) -> None:
        param = option.param
        free = [flag for flag in dict.fromkeys(map(spelled, flags)) if flag not in self.taken]
        self.taken.update(free)
        how: Json = {"type": converter(param), "metavar": metavar(param).upper()}
        if param.type == "bool":
            how = {"action": "store_const", "const": not turns_off and param.form != "clear"}
        elif param.type == "map":
            how["action"] = "append"
        if free:
            self.add_argument(*free, dest=f"flag {option.path}", help=text, **how)

    def parse_params(self, words: list[str]) -> Json:
        given = vars(self.parse_intermixed_args([spelled(word) for word in words]))
        params: Json = {}
        for option in self.options:
            value = given.get(f"flag {option.path}")
            value = given.get(str(option.path)) if value is None else value
            if value is None and option.is_required:
                spellings = option.shown + option.off or [metavar(option.param)]
                self.error(f"{' or '.join(spellings)} is required")
            if value is not None:
                parent = params
                for name in option.path[:-1]:
                    parent = parent.setdefault(name, {})
                parent[option.path[-1]] = dict(value) if option.param.type == "map" else value
        self._divide_sizes(params)
        return params

    def _divide_sizes(self, params: Json) -> None:
        for option in self.options:
            if option.param.form == "mib_to_blocks" and option.param.name in params:
                if params.get("block_size", 0) <= 0:
                    self.error("block_size must be above 0")
                params[option.param.name] //= params["block_size"]
