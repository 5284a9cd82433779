"""rpc.py: its own flags, its commands and its ways of reading them."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from . import config, tools
from .arguments import Formatter, MethodParser
from .client import Client, CommandError, failure_of
from .schema import Catalogue, Json, Method


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e9:
        raise ValueError(text)
    return float(text)


def main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rpc.py",
        usage="%(prog)s [OPTION]... [COMMAND [ARGUMENT]...]",
        description="Calls a Pollux daemon. Without a command, reads one a line from standard "
        "input. COMMAND --help describes a command.",
        add_help=False,
        formatter_class=Formatter,
    )
    add = parser.add_argument
    add("-h", "--help", action="store_true", help="show this and the commands")
    add("-s", dest="address", default="/var/tmp/spdk.sock", help="socket or IP (%(default)s)")
    add("-p", dest="port", type=int, default=5260, help="port, for an IP address (%(default)s)")
    add("-t", dest="timeout", type=seconds, default=60, help="seconds to wait (%(default)s)")
    add("-r", dest="retries", type=int, default=0, help="more tries to connect, 0.2 s apart")
    add("-v", dest="level", action="store_const", const="INFO", help="show requests and replies")
    add("--verbose", dest="level", choices=["DEBUG", "INFO", "ERROR"], help=argparse.SUPPRESS)
    add("--dry-run", "--dry_run", action="store_true", help="show the request and send nothing")
    add("-b", "--batch-mode", action="store_true", help="send standard input as one batch")
    add("--no-batch-mode", dest="batch_mode", action="store_false", help=argparse.SUPPRESS)
    add("--server", action="store_true", help="end each line's output with **STATUS=0 or 1")
    add("--plugin", help="a Python module that adds commands, as for SPDK's client")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def show_help(catalogue: Catalogue) -> None:
    main_parser().print_help()
    texts = {name: catalogue.method(name).help for name in catalogue.names()}
    texts |= {name: command.__doc__ or "" for name, command in config.COMMANDS.items()}
    texts |= tools.SUMMARIES
    print("\ncommands:")
    for name, text in sorted(texts.items()):
        print(f"  {name:38} {text.split('. ')[0].rstrip('.')}")


def show_result(method: Method, result: Any) -> None:
    if method.output == "none" or result is True:
        return
    if method.output == "words":
        print(shlex.join(result))
    elif isinstance(result, str) and method.output != "json":
        print(result)
    else:
        print(json.dumps(result, indent=2))


def show_request(request: Json | list[Json]) -> None:
    print(f"Request:\n{json.dumps(request, indent=2)}")


def show_failure(error: CommandError, where: str = "") -> None:
    if error.transcript:
        print(error.transcript, flush=True)
    print(f"rpc.py: {where}{error}", file=sys.stderr)


def script_lines() -> Iterator[tuple[str, str]]:
    """Each line of standard input, after its place for a message."""
    for number, line in enumerate(sys.stdin.buffer, 1):
        yield f"line {number}: ", os.fsdecode(line).removeprefix("\ufeff").strip()


def split(line: str) -> list[str]:
    try:
        return [] if line.startswith("#") else shlex.split(line)
    except ValueError as error:
        raise CommandError(f"{error}.") from None


class Session:
    """Commands that share a connection."""

    def __init__(self, args: argparse.Namespace, catalogue: Catalogue) -> None:
        self.args, self.catalogue = args, catalogue
        verbose = args.level in ("INFO", "DEBUG")
        self.client = Client(args.address, args.port, args.timeout, args.retries, verbose)
        self.parsers: dict[str, tuple[Method, MethodParser]] = {}
        self.plugin_parsers = load_plugin(args.plugin) if args.plugin else {}

    def parse(self, name: str, words: list[str]) -> tuple[Method, Json]:
        if name in self.catalogue.refusals:
            raise CommandError(f"{name} is not supported. {self.catalogue.refusals[name]}")
        if name not in self.catalogue.owners:
            raise unknown_command(
                name, [*self.catalogue.names(), *config.COMMANDS, *tools.SUMMARIES]
            )
        if name not in self.parsers:
            method = self.catalogue.method(name)
            self.parsers[name] = method, MethodParser(method)
        method, parser = self.parsers[name]
        return method, parser.parse_params(words)

    def run(self, name: str, *words: str) -> None:
        if name in config.COMMANDS or name in tools.SUMMARIES or name in self.plugin_parsers:
            self.run_compound(name, list(words))
            return
        method, params = self.parse(name, list(words))
        if self.args.dry_run:
            show_request(self.client.request(method.name, params))
        else:
            show_result(method, self.client.call(method.name, params))

    def run_compound(self, name: str, words: list[str]) -> None:
        parser_of = tools.parser_of if name in tools.SUMMARIES else config.parser_of
        parser = self.plugin_parsers.get(name) or parser_of(name)
        args = parser.parse_args(words, argparse.Namespace(client=self.client))
        if self.args.dry_run:
            raise CommandError(f"{name} needs the daemon's answers, so it has no dry run.")
        if name in self.plugin_parsers:
            args.func(args)
        elif name in tools.SUMMARIES:
            tools.run(name, self.client, args)
        else:
            config.COMMANDS[name](self.client, args)

    def run_script(self) -> int:
        """Stops at the first line that fails; a batch is sent only if every line is sound."""
        batch = []
        for where, line in script_lines():
            try:
                words = split(line)
                if words and self.args.batch_mode:
                    method, params = self.parse(words[0], words[1:])
                    batch.append((where, method, self.client.request(method.name, params)))
                elif words:
                    self.run(*words)
            except CommandError as error:
                show_failure(error, where)
                return 1
            except SystemExit as end:
                if end.code:
                    show_failure(CommandError(line), where)
                raise
        return self.run_batch(batch) if batch else 0

    def run_batch(self, batch: list[tuple[str, Method, Json]]) -> int:
        requests = [request for _, _, request in batch]
        if self.args.dry_run:
            show_request(requests)
            return 0
        answer = self.client.exchange(requests)
        if isinstance(answer, dict):
            raise failure_of({"method": "the batch", "id": None}, answer["error"])
        replies = {reply["id"]: reply for reply in answer}
        for where, method, request in batch:
            reply = replies[request["id"]]
            if "error" in reply:
                show_failure(failure_of(request, reply["error"]), where)
            else:
                show_result(method, reply["result"])
        return int(any("error" in reply for reply in answer))


def unknown_command(name: str, known: list[str]) -> CommandError:
    import difflib

    guess = "".join(
        f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1)
    )
    return CommandError(f"There is no command {name}; --help lists them.{guess}")


def load_plugin(module: str) -> dict[str, argparse.ArgumentParser]:
    subparsers = argparse.ArgumentParser(prog="rpc.py").add_subparsers()
    try:
        importlib.import_module(module).spdk_rpc_plugin_initialize(subparsers)
    except (ImportError, AttributeError) as error:
        raise CommandError(f"Cannot load the plugin {module}: {error}.") from None
    return subparsers.choices


def run_command(args: argparse.Namespace, catalogue: Catalogue) -> int:
    try:
        session = Session(args, catalogue)
        try:
            if not args.words:
                return session.run_script()
            session.run(*args.words)
            return 0
        finally:
            session.client.close()
    except CommandError as error:
        show_failure(error)
        return 1


def serve(defaults: argparse.Namespace, catalogue: Catalogue) -> int:
    """For a shell's coprocess: each line is a whole command line, with its own connection."""
    parser = main_parser()
    for _, line in script_lines():
        try:
            args = parser.parse_args(split(line), argparse.Namespace(**vars(defaults)))
            status = run_command(args, catalogue) if args.words else 0
        except CommandError as error:
            show_failure(error)
            status = 1
        except SystemExit as end:
            status = int(bool(end.code))
        print(f"**STATUS={status}", flush=True)
    return 0


def main(argv: list[str]) -> int:
    args, catalogue = main_parser().parse_args(argv), Catalogue()
    try:
        if args.help or (not args.words and not args.server and sys.stdin.isatty()):
            show_help(catalogue)
            status = 0 if args.help else 1
        else:
            status = serve(args, catalogue) if args.server else run_command(args, catalogue)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as head, has had enough. This keeps the final flush quiet.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status
