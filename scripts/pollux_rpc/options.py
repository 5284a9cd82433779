"""Works out a method's command line from its schema."""

from __future__ import annotations

from collections.abc import Iterator

from .schema import Method, Param, require


class Option:
    """A parameter on the command line. `path` leads to it through the request's objects."""

    def __init__(self, param: Param, path: tuple[str, ...], is_required: bool) -> None:
        self.param, self.path, self.is_required = param, path, is_required
        self.shown: list[str] = []
        self.off = list(param.off_flags)
        # Spellings that work unless another option has them.
        self.spare = [hyphenated(name) for name in (param.name, *param.legacy)]
        if not param.position:
            has_long = any(flag.startswith("--") for flag in param.flags)
            self.shown = param.flags + ([] if has_long else [hyphenated(param.name)])
        if param.form == "toggle":
            self.off = [f"--no-{flag[2:]}" for flag in self.shown if flag[1] == "-"] + self.off
        self.on = self.shown + param.old_flags + (param.flags if param.position else [])


def hyphenated(name: str) -> str:
    return "--" + name.replace("_", "-")


def walk(params: list[Param], path: tuple[str, ...], is_required: bool) -> Iterator[Option]:
    for param in params:
        if param.form == "none":
            continue
        if param.inline:
            yield from walk(param.members, path, is_required)
        elif param.members and param.form != "members":
            yield from walk(param.members, (*path, param.name), is_required and param.required)
        else:
            yield Option(param, (*path, param.name), is_required and param.required)


def options_of(method: Method) -> list[Option]:
    return list(walk(method.params, (), True))


def check_options(method: Method) -> None:
    options = options_of(method)
    flags = [flag for option in options for flag in {*option.on, *option.off}]
    repeated = sorted({flag for flag in flags if flags.count(flag) > 1})
    require(not repeated, method.name, f"two parameters have the flag {', '.join(repeated)}")
    positions = sorted(option.param.position for option in options if option.param.position)
    require(positions == list(range(1, len(positions) + 1)), method.name, "positions go 1, 2, ...")
