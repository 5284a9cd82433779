"""Reads Prometheus's text format strictly, and speaks HTTP rudely."""

import os
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

from harness.rpc import RpcClient

PROMETHEUS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pollux/prometheus")
LABEL = r'([a-z_]+)="((?:[^"\\\n]|\\["\\n])*)"'
SAMPLE = re.compile(rf"(pollux_[a-z_]+)(?:\{{((?:{LABEL},?)+)\}})? (\d+(?:\.\d+)?)")


class Metrics:
    """`metrics("bdev_bytes_total", op="read")` adds up the samples with those labels."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.samples: dict[tuple[str, frozenset[tuple[str, str]]], float] = {}
        assert text.endswith("\n")
        for line in text[:-1].split("\n"):
            if re.match("# (HELP|TYPE) pollux_", line):
                continue
            sample = SAMPLE.fullmatch(line)
            assert sample, line
            labels = frozenset((k, unescape(v)) for k, v in re.findall(LABEL, sample[2] or ""))
            assert (sample[1], labels) not in self.samples, f"given twice: {line}"
            self.samples[sample[1], labels] = float(sample[5])

    def series(self, name: str, **labels: str) -> list[tuple[dict[str, str], float]]:
        return [
            (dict(own), value)
            for (own_name, own), value in self.samples.items()
            if own_name == f"pollux_{name}" and own >= labels.items()
        ]

    def __call__(self, name: str, **labels: str) -> float:
        found = self.series(name, **labels)
        assert found, f"there is no {name} with {labels}"
        return sum(value for _, value in found)

    def lint(self) -> None:
        argv = [str(PROMETHEUS / "promtool"), "check", "metrics"]
        done = subprocess.run(argv, input=self.text, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")


def unescape(value: str) -> str:
    return re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), value)


def metrics_of(daemon: RpcClient) -> Metrics:
    return Metrics(daemon.call("metrics_get"))


def fetch(url: str) -> str:
    """Directly, whatever proxy the environment names."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return str(page.read().decode())


def scrape(port: int) -> Metrics:
    return Metrics(fetch(f"http://127.0.0.1:{port}/metrics"))


def connect(port: int) -> socket.socket:
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def read_reply(connection: socket.socket) -> tuple[int, bytes, bytes]:
    """The status, the head and the body."""
    with connection, connection.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), head, body


def exchange(port: int, request: bytes) -> tuple[int, bytes, bytes]:
    connection = connect(port)
    connection.sendall(request)
    return read_reply(connection)


def trickle(port: int, start: bytes) -> int:
    """Goes on with a request, a byte at a time for a minute, and gives the status that ends it."""
    with connect(port) as connection:
        connection.sendall(start)
        connection.settimeout(0.1)
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            try:
                return int(connection.recv(4096).split()[1])
            except TimeoutError:
                connection.sendall(b" ")
    raise AssertionError("a client that trickles was never cut off")
