"""Reads and checks the rpc.json files. docs/rpc-schema.md describes them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from glob import glob
from typing import Any

Json = dict[str, Any]

# Paths are strings here: importing pathlib would add a tenth to the time of a call.
ROOT = os.path.normpath(os.path.realpath(__file__) + "/../../..")
INTEGER_RANGES = {
    "u8": (0, 2**8 - 1),
    "u16": (0, 2**16 - 1),
    "u32": (0, 2**32 - 1),
    "u64": (0, 2**63 - 1),  # jansson's integers are signed
    "i32": (-(2**31), 2**31 - 1),
}
VALUE_TYPES = {"string": str, "uuid": str, "enum": str, "bool": bool, "strings": list, "map": dict}
FORM_TYPES = {
    "toggle": {"bool"},
    "clear": {"bool"},
    "mib_to_blocks": {"u64"},
    "spaces": {"strings"},
    "nqn": {"string"},
    "members": {"object"},
    "none": {*INTEGER_RANGES, *VALUE_TYPES, "object"},
}
FILE_KEYS = "decode_error groups methods refused"
METHOD_KEYS = (
    "help params include state aliases result decode_error ignore_unknown waits remember handler "
    "policy why output durable undoes identity"
)
PARAM_KEYS = (
    "type help required default min max values zero_is_unset legacy save policy accept why "
    "group params inline position flags old_flags off_flags form"
)


class SchemaError(Exception):
    pass


def require(condition: object, where: str, complaint: str) -> None:
    if not condition:
        raise SchemaError(f"{where}: {complaint}")


def check_keys(raw: Json, known: str, where: str) -> None:
    unknown = raw.keys() - known.split()
    require(not unknown, where, f"unknown key {', '.join(sorted(unknown))}")


def choice(raw: Json, key: str, choices: Sequence[Any], where: str) -> Any:
    """The value of a key whose default is the first choice."""
    value = raw.get(key, choices[0])
    require(value in choices, where, f"{key} must be one of {json.dumps(choices)}")
    return value


class Param:
    """`owner` is the method, group or object that declares it, and names its C types."""

    def __init__(self, folder: Folder, owner: str, name: str, raw: Json) -> None:
        where = f"{owner}.{name}"
        check_keys(raw, PARAM_KEYS, where)
        require("type" in raw and raw.get("help"), where, "needs a type and help")
        self.owner, self.name = owner, name
        self.type: str = choice(raw, "type", sorted(FORM_TYPES["none"]), where)
        self.help: str = raw["help"]
        self.required: bool = raw.get("required", False)
        self.default: Any = raw.get("default")
        lowest, highest = INTEGER_RANGES.get(self.type, INTEGER_RANGES["u64"])
        self.min: int = max(raw.get("min", lowest), lowest)
        self.max: int = min(raw.get("max", highest), highest)
        self.is_bounded = (self.min, self.max) != (lowest, highest)
        self.values: list[str] = raw.get("values", [])
        self.zero_is_unset: bool = raw.get("zero_is_unset", self.min > 0 and not self.required)
        self.legacy: list[str] = raw.get("legacy", [])
        self.save: bool | str = choice(raw, "save", [True, False, "given"], where)
        self.policy: str = choice(raw, "policy", ["implemented", "tuning", "refused"], where)
        self.accept: list[Any] = raw.get("accept", [])
        self.why: str = raw.get("why", "")
        self.group: str = raw.get("group", "")
        self.inline: bool = raw.get("inline", False)
        self.position: int = raw.get("position", 0)
        self.flags: list[str] = raw.get("flags", [])
        self.old_flags: list[str] = raw.get("old_flags", [])
        self.off_flags: list[str] = raw.get("off_flags", [])
        self.form: str = choice(raw, "form", ["", *FORM_TYPES], where)
        self.members: list[Param] = []
        if self.type == "object":
            self.members = folder.params(f"{owner}_{name}", [self.group] if self.group else [], raw)
        self._check(where)

    def notes(self) -> list[str]:
        """Sentences on its values, for the help and the reference."""
        notes = []
        if self.values:
            notes.append(f"{'One' if self.type == 'enum' else 'Any'} of {', '.join(self.values)}.")
        if self.is_bounded:
            unit = {"string": " bytes", "strings": " items"}.get(self.type, "")
            is_open = self.max == INTEGER_RANGES.get(self.type, INTEGER_RANGES["u64"])[1]
            notes.append(
                f"At least {self.min}{unit}." if is_open else f"{self.min} to {self.max}{unit}."
            )
        if self.default:
            is_all = self.default == self.values
            notes.append(f"Default {'all' if is_all else json.dumps(self.default)}.")
        if self.policy == "tuning":
            notes.append("Has no effect.")
        if self.policy == "refused":
            others = "".join(f" and {json.dumps(value)}" for value in self.accept)
            notes.append(f"Only the default{others} can be given.")
        return notes

    def _check(self, where: str) -> None:
        require(self.type != "enum" or self.values, where, "an enum needs values")
        require(self.type != "object" or self.members, where, "an object needs a group or params")
        require(not self.form or self.type in FORM_TYPES[self.form], where, "wrong form for type")
        if self.default is None:
            return
        require(self.type not in ("uuid", "map", "object"), where, "this type takes no default")
        require(type(self.default) is VALUE_TYPES.get(self.type, int), where, "default's type")
        require(self.type != "enum" or self.default in self.values, where, "default not in values")


class Method:
    def __init__(self, folder: Folder, name: str, raw: Json) -> None:
        check_keys(raw, METHOD_KEYS, name)
        require(raw.get("help"), name, "needs help")
        self.name = name
        self.help: str = raw["help"]
        self.state: str = choice(raw, "state", ["runtime", "startup", "any"], name)
        self.aliases: list[str] = raw.get("aliases", [])
        self.result: str = raw.get("result", "")
        self.output: str = choice(raw, "output", ["plain", "json", "words", "none"], name)
        self.decode_error: int = choice(raw, "decode_error", [-32602, -32603], name)
        self.ignore_unknown: bool = raw.get("ignore_unknown", False)
        self.waits: bool = raw.get("waits", False)
        self.remember: str = raw.get("remember", "")
        self.has_handler: bool = raw.get("handler", True)
        self.params = folder.params(name, raw.get("include", []), raw)
        require(self.params or not self.remember, name, "has no parameters to remember")
        is_idle = "get" in name.split("_") or not (self.has_handler or self.remember)
        self.is_durable: bool = raw.get("durable", not is_idle)
        created = [name.removesuffix("delete") + "create"] if name.endswith("_delete") else []
        self.undoes: list[str] = raw.get("undoes", created)
        values = list(leaves(self.params))
        named = [p.name for p in self.params if p.name == "name"]
        self.identity: list[str] = raw.get(
            "identity", named or [p.name for p in values if p.required]
        )
        require(set(self.identity) <= {p.name for p in values}, name, "no such identity")


def leaves(params: list[Param]) -> Iterator[Param]:
    """The parameters that are not objects, at every depth."""
    for param in params:
        yield from leaves(param.members) if param.members else [param]


class Folder:
    """The schema of one folder. Methods are checked as they are asked for."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.groups: dict[str, Json] = {}
        self.raw_methods: dict[str, Json] = {}
        self.refusals: list[Json] = []
        for file in sorted(glob("rpc*.json", root_dir=path)):
            self._read(os.path.join(path, file))

    def _read(self, file: str) -> None:
        try:
            with open(file, "rb") as stream:
                raw = json.load(stream)
        except ValueError as error:
            raise SchemaError(f"{file}: {error}") from None
        check_keys(raw, FILE_KEYS, file)
        self.groups.update(raw.get("groups", {}))
        self.refusals += raw.get("refused", [])
        for name, method in raw.get("methods", {}).items():
            self.raw_methods[name] = {"decode_error": raw.get("decode_error", -32602), **method}

    def method(self, name: str) -> Method:
        return Method(self, name, self.raw_methods[name])

    def methods(self) -> list[Method]:
        return [self.method(name) for name in self.raw_methods]

    def refused(self) -> Iterator[tuple[str, list[str], str]]:
        """Each refused method's name, aliases and reason."""
        for refusal in self.refusals:
            for name, aliases in refusal["methods"].items():
                yield name, aliases, refusal["why"]

    def params(self, owner: str, groups: list[str], parent: Json) -> list[Param]:
        """The parent's own parameters, then those of the groups, which its own may amend."""
        found = {name: (owner, raw) for name, raw in parent.get("params", {}).items()}
        shared: Json = {}
        for group in groups:
            require(group in self.groups, owner, f"no group {group}")
            for name, raw in self.groups[group].items():
                shared[name] = (group, {**raw, **found.pop(name, (owner, {}))[1]})
        require(not (found and parent.get("group")), owner, "cannot add members to a group")
        return [
            Param(self, declarer, name, inherit_policy(raw, parent))
            for name, (declarer, raw) in {**found, **shared}.items()
        ]


def inherit_policy(raw: Json, parent: Json) -> Json:
    if "policy" in raw and raw["policy"] != parent.get("policy"):
        return raw
    return {**{key: parent[key] for key in ("policy", "why") if key in parent}, **raw}


def all_folders() -> list[Folder]:
    patterns = ("lib/*/rpc*.json", "module/*/*/rpc*.json", "app/*/rpc*.json")
    paths = {os.path.dirname(file) for pattern in patterns for file in glob(pattern, root_dir=ROOT)}
    return [Folder(os.path.join(ROOT, path)) for path in sorted(paths)]


class Catalogue:
    """Every folder's methods, by name and by alias."""

    def __init__(self) -> None:
        self.owners: dict[str, tuple[Folder, str]] = {}
        self.refusals: dict[str, str] = {}
        for folder in all_folders():
            for name, raw in folder.raw_methods.items():
                self.owners |= dict.fromkeys([name, *raw.get("aliases", [])], (folder, name))
            for name, aliases, why in folder.refused():
                self.refusals |= dict.fromkeys([name, *aliases], why)

    def names(self) -> list[str]:
        return [spelling for spelling, (_, name) in self.owners.items() if spelling == name]

    def method(self, spelling: str) -> Method:
        folder, name = self.owners[spelling]
        return folder.method(name)
