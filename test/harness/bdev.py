"""For tests of block devices: making them, and doing I/O on them through NVMe/TCP."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.daemon import Daemon
from harness.nvme_tcp import Controller, Queue
from harness.rpc import RpcError
from harness.util import unavailable

MIB = 1 << 20
_subsystem_numbers = itertools.count()


def names(daemon: Daemon) -> list[str]:
    return [bdev["name"] for bdev in daemon.bdev_get_bdevs()]


def described(daemon: Daemon, name: str) -> Any:
    return daemon.bdev_get_bdevs(name=name)[0]


def sparse_file(path: Path, size_bytes: int = 8 * MIB) -> Path:
    path.touch()
    os.truncate(path, size_bytes)
    return path


def create_on_file(daemon: Daemon, driver: str, path: Path, name: str = "f", **more: Any) -> None:
    """`driver` is aio or uring."""
    try:
        daemon.call(f"bdev_{driver}_create", name=name, filename=str(path), **more)
    except RpcError as error:
        if error.data.get("reason") == "io_uring_forbidden":
            unavailable("io_uring")
        raise


@contextlib.contextmanager
def queue_to(daemon: Daemon, *bdevs: str) -> Iterator[Queue]:
    """An I/O queue on which the bdevs are namespaces 1, 2 and so on."""
    nqn = f"nqn.2016-06.io.spdk:bdev{next(_subsystem_numbers)}"
    with Controller(daemon.export_tcp(nqn, *bdevs), nqn) as controller:
        yield controller.io_queue()
    daemon.nvmf_delete_subsystem(nqn=nqn)
