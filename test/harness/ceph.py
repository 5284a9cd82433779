"""A real one-node Ceph cluster, through test/tools/ceph-node."""

import configparser
import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.util import DIE_WITH_PARENT, ROOT


class Ceph:
    """`env` makes a program find the cluster by itself; `options()` names it explicitly."""

    def __init__(self, folder: Path) -> None:
        self.dir = folder
        self.conf, self.keyring = folder / "ceph.conf", folder / "keyring"
        self.env = {"CEPH_CONF": str(self.conf)}
        self._numbers = itertools.count()

    @staticmethod
    def _value(path: Path, section: str, key: str) -> str:
        parser = configparser.ConfigParser()
        parser.read(path)
        return parser[section][key]

    def key(self, user: str = "admin") -> str:
        return self._value(self.keyring, f"client.{user}", "key")

    def options(self, user: str = "admin") -> dict[str, str]:
        return {"mon_host": self._value(self.conf, "global", "mon host"), "key": self.key(user)}

    def rbd(self, *args: str | Path, data: bytes | None = None) -> bytes:
        argv = ["rbd", "-c", self.conf, *args]
        done = subprocess.run(argv, input=data, capture_output=True, check=False, timeout=120)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def image(self, mib: int = 16, features: str = "layering", data: bytes | None = None) -> str:
        """Makes an image, empty or from `data`, and returns its name."""
        name = f"image{next(self._numbers)}"
        how = ["import", "-", name] if data else ["create", name, f"--size={mib}"]
        self.rbd(*how, f"--image-feature={features}", data=data)
        return name

    def export(self, image: str) -> bytes:
        return self.rbd("export", image, "-")

    @contextlib.contextmanager
    def stopped(self, daemon: str) -> Iterator[None]:
        """A block in which the "osd" or the "mon" does not run."""
        pid = int((self.dir / f"{daemon}.pid").read_text())
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def running_ceph() -> Iterator[Ceph]:
    with tempfile.TemporaryDirectory(prefix="pollux-ceph-") as folder:
        argv = [*DIE_WITH_PARENT, str(ROOT / "test/tools/ceph-node"), folder]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as node:
            try:
                assert node.stdout and node.stdout.readline() == b"ready\n", "Ceph did not start"
                yield Ceph(Path(folder))
            finally:
                node.terminate()
