"""Writes a folder's rpc_schema.h and rpc_schema.c.

usage: python3 -m pollux_rpc.generate FOLDER OUTPUT_FOLDER
"""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

from .options import check_options
from .schema import Folder, Method, Param, SchemaError

C_TYPES = {
    "string": "const char *",
    "bool": "bool ",
    "u8": "uint8_t ",
    "u16": "uint16_t ",
    "u32": "uint32_t ",
    "u64": "uint64_t ",
    "i32": "int32_t ",
    "uuid": "struct plx_uuid ",
    "strings": "struct plx_rpc_strings ",
    "map": "struct plx_rpc_map ",
}
SAVING = {
    True: "PLX_RPC_SAVE_IF_SET",
    "given": "PLX_RPC_SAVE_IF_GIVEN",
    False: "PLX_RPC_SAVE_NEVER",
}


def text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False).replace("??", "?\\?") if value else "NULL"


def names(values: list[str]) -> str:
    return f"(const char *const[]){{ {', '.join(map(text, values))}, NULL }}" if values else "NULL"


def initializer(fields: dict[str, object]) -> str:
    """Leaves out what is zero."""
    given = {key: value for key, value in fields.items() if value and value != "NULL"}
    items = (f".{key} = {'true' if value is True else value}" for key, value in given.items())
    return f"{{ {', '.join(items) or 0} }}"


def tag_of(param: Param) -> str:
    return f"rpc_{param.group}" if param.group else f"rpc_{param.owner}_{param.name}"


def enumerator(param: Param, value: str) -> str:
    return re.sub(r"\W", "_", f"{tag_of(param)}_{value}").upper()


def c_type(param: Param) -> str:
    keyword = "enum" if param.type == "enum" else "struct"
    return C_TYPES.get(param.type, f"{keyword} {tag_of(param)} ")


def default_of(param: Param) -> object:
    if param.members:
        return defaults_of(param.members)
    if not param.default:
        return None
    if param.type == "enum":
        return enumerator(param, param.default)
    if param.type == "strings":
        return f"{{ {names(param.default)}, {len(param.default)} }}"
    return text(param.default) if param.type == "string" else param.default


def defaults_of(params: list[Param]) -> str:
    fields = {param.name: default_of(param) for param in params}
    return initializer({name: value for name, value in fields.items() if value != "{ 0 }"})


class Generator:
    def __init__(self, folder: Folder) -> None:
        notice = f"/* Made by the build from {folder.path}/rpc.json. */"
        self.header = [notice, "#pragma once", "", "#include <pollux/rpc.h>", ""]
        self.source = [notice, '#include "rpc_schema.h"', "", "#include <pollux/rpc_method.h>", ""]
        self.declared: set[str] = set()
        self.registered: list[str] = []

        for group in folder.groups:
            self.add_struct(f"rpc_{group}", folder.params(group, [group], {}))
        for method in folder.methods():
            check_options(method)
            self.add_method(method)
        for name, aliases, why in folder.refused():
            self.add_entry(name, {"aliases": names(aliases), "refusal": text(why)})
        self.source.append("__attribute__((constructor)) static void register_methods(void)\n{")
        self.source += [f"\tplx_rpc_register(&{name}_method);" for name in self.registered]
        self.source.append("}")

    def declare_enum(self, param: Param) -> None:
        tag = tag_of(param)
        enumerators = ", ".join(enumerator(param, value) for value in param.values)
        self.header += [
            f"enum {tag} {{ {enumerators} }};",
            f"static const char *const {tag}_names[] __attribute__((unused)) =",
            f"\t{{ {', '.join(map(text, param.values))}, NULL }};\n",
        ]

    def declare_struct(self, tag: str, params: list[Param]) -> None:
        if tag in self.declared:
            return
        self.declared.add(tag)
        for param in params:
            if param.members:
                self.declare_struct(tag_of(param), param.members)
            elif param.type == "enum" and tag_of(param) not in self.declared:
                self.declared.add(tag_of(param))
                self.declare_enum(param)
        self.header.append(f"struct {tag} {{")
        self.header += [f"\t{c_type(param)}{param.name};" for param in params]
        self.header.append(f"\tstruct {{ bool {', '.join(p.name for p in params)}; }} has;\n}};\n")

    def define_shape(self, name: str, tag: str, params: list[Param]) -> None:
        """One struct may have several shapes, since each use of a group can amend it."""
        for param in params:
            if param.members:
                self.define_shape(f"{name}__{param.name}", tag_of(param), param.members)
        self.source.append(f"static const struct {tag} {name}_defaults = {defaults_of(params)};")
        self.source.append(f"static const struct plx_rpc_param {name}_params[] = {{")
        self.source += [f"\t{describe(param, name, tag)}," for param in params]
        self.source += [
            "};",
            f"static const struct plx_rpc_shape {name}_shape = {{",
            f"\t{name}_params, {len(params)}, sizeof(struct {tag}), &{name}_defaults",
            "};\n",
        ]

    def add_function(self, prototype: str, body: str) -> None:
        self.header.append(f"{prototype};")
        self.source.append(f"{prototype}\n{{\n\t{body};\n}}\n")

    def add_struct(self, tag: str, params: list[Param]) -> None:
        self.declare_struct(tag, params)
        self.define_shape(tag, tag, params)
        argument = f"struct {tag} *params"
        self.add_function(f"void {tag}_init({argument})", f"*params = {tag}_defaults")
        self.add_function(
            f"struct {tag} *{tag}_copy(const {argument})",
            f"return plx_rpc_copy(&{tag}_shape, params)",
        )
        self.add_function(
            f"json_t *{tag}_encode(const {argument})",
            f"return plx_rpc_encode(&{tag}_shape, params)",
        )

    def add_handler(self, method: Method) -> None:
        tag = f"rpc_{method.name}"
        first = f"const struct {tag} *params, " if method.params else ""
        self.header.append(f"json_t *{tag}({first}struct plx_error *error);\n")
        self.source.append(
            f"static json_t *{tag}_handler(const void *params, struct plx_error *error)\n"
            f"{{\n\treturn {tag}({'params, ' if method.params else ''}error);\n}}\n"
        )

    def add_method(self, method: Method) -> None:
        tag = f"rpc_{method.name}"
        if method.params:
            self.add_struct(tag, method.params)
            self.add_function(
                f"void {tag}_save(json_t *config, const struct {tag} *params)",
                f'plx_rpc_save_call(config, "{method.name}", {tag}_encode(params))',
            )
        if method.has_handler:
            self.add_handler(method)
        fields: dict[str, object] = {
            "aliases": names(method.aliases),
            "shape": method.params and f"&{tag}_shape",
            "handler": method.has_handler and f"{tag}_handler",
            "remember_in": text(method.remember),
            "state": f"PLX_RPC_{method.state.upper()}",
            "decode_error": method.decode_error,
            "ignores_unknown": method.ignore_unknown,
            "waits": method.waits,
            "is_durable": method.is_durable,
            "undoes": names(method.undoes),
            "identity": names(method.identity),
        }
        self.add_entry(method.name, fields)
        if method.remember:
            kept = f"{method.name}_method.remembered"
            self.add_function(
                f"const struct {tag} *{tag}_current(void)",
                f"return {kept} ? (const struct {tag} *){kept} : &{tag}_defaults",
            )

    def add_entry(self, name: str, fields: dict[str, object]) -> None:
        entry = initializer({"name": text(name), **fields})
        self.source.append(f"static struct plx_rpc_method {name}_method = {entry};\n")
        self.registered.append(name)


def describe(param: Param, shape: str, tag: str) -> str:
    return initializer(
        {
            "name": text(param.name),
            "legacy": names(param.legacy),
            "values": names(param.values),
            "shape": param.members and f"&{shape}__{param.name}_shape",
            "accept": param.accept and text(json.dumps(param.accept)),
            "why": text(param.why),
            "min": param.min,
            "max": param.max,
            "offset": f"offsetof(struct {tag}, {param.name})",
            "has_offset": f"offsetof(struct {tag}, has.{param.name})",
            "type": f"PLX_RPC_{param.type.upper()}",
            "policy": f"PLX_RPC_{param.policy.upper()}",
            "saving": SAVING[param.save],
            "is_required": param.required,
            "is_inline": param.inline,
            "has_default": param.default is not None,
            "zero_is_unset": param.zero_is_unset,
        }
    )


def main() -> None:
    folder, output = map(Path, sys.argv[1:])
    try:
        generator = Generator(Folder(str(folder)))
    except SchemaError as error:
        sys.exit(f"the schema of {folder}: {error}")
    output.mkdir(parents=True, exist_ok=True)
    (output / "rpc_schema.h").write_text("\n".join(generator.header) + "\n", encoding="utf-8")
    (output / "rpc_schema.c").write_text("\n".join(generator.source) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
