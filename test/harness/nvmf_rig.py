"""What the tests of the NVMe controller and its methods share."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from harness import nvme_command as nvme
from harness.daemon import Daemon
from harness.nvme_command import Command
from harness.nvme_tcp import Controller, Queue
from harness.util import free_port, wait_for

INVALID_OPCODE, INVALID_FIELD, INTERNAL_ERROR, ABORTED, QUEUE_DELETED = 0x1, 0x2, 0x6, 0x7, 0x8
INVALID_NAMESPACE, SEQUENCE_ERROR, WRITE_PROTECTED, OUT_OF_RANGE = 0xB, 0xC, 0x20, 0x80
CONTROLLER_BUSY, INVALID_PARAMETER, INVALID_HOST = 0x181, 0x182, 0x184
ALL_NAMESPACES = 0xFFFFFFFF
BLOCKS = 2048

_numbers = itertools.count()


def address(port: int, traddr: str = "127.0.0.1", adrfam: str = "IPv4") -> dict[str, str]:
    return {"trtype": "TCP", "adrfam": adrfam, "traddr": traddr, "trsvcid": str(port)}


def refusal(queue: Queue, command: Command) -> int:
    """The status of a command that must fail, and for good."""
    completion = queue.execute(command)
    assert completion.status and completion.dnr, completion
    return completion.status


class Subsystem:
    """A new subsystem with a listener. Any other attribute is an nvmf_subsystem_ method of it."""

    def __init__(self, daemon: Daemon, port: int | None = None, **options: Any) -> None:
        self.daemon = daemon
        self.nqn = f"nqn.2016-06.io.spdk:test{next(_numbers)}"
        daemon.nvmf_create_subsystem(nqn=self.nqn, **{"allow_any_host": True, **options})
        self.port = daemon.listen_tcp(self.nqn, port=port or free_port())

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda **params: self.daemon.call(f"nvmf_subsystem_{name}", nqn=self.nqn, **params)

    def connect(self, **options: Any) -> Controller:
        return Controller(self.port, self.nqn, **options)

    def described(self) -> dict[str, Any]:
        (entry,) = self.daemon.nvmf_get_subsystems(nqn=self.nqn)
        return dict(entry)

    def new_disk(self, kind: str = "malloc", **options: Any) -> str:
        options = {"num_blocks": BLOCKS, "block_size": 512, **options}
        return str(self.daemon.call(f"bdev_{kind}_create", name=f"disk{next(_numbers)}", **options))

    def add(self, disk: str | None = None, **namespace: Any) -> int:
        return int(self.add_ns(namespace={"bdev_name": disk or self.new_disk(), **namespace}))

    def add_faulty(self) -> str:
        """Adds a namespace whose disk takes injected errors, and returns that disk's name."""
        base = self.new_disk()
        self.daemon.bdev_error_create(base_name=base)
        self.add(f"EE_{base}")
        return f"EE_{base}"

    def hold_write(self, queue: Queue, disk: str, nsid: int = 1) -> int:
        """Sends a write that a faulty disk keeps until it is deleted, and returns its id."""
        self.daemon.bdev_error_inject_error(name=disk, io_type="write", error_type="pending")
        cid = queue.submit(nvme.write(0, bytes(512), nsid))
        wait_for(lambda: self.pending_io() > 0, "the write to reach the disk")
        return cid

    def pending_io(self) -> int:
        return sum(g["pending_bdev_io"] for g in self.daemon.nvmf_get_stats()["poll_groups"])


@contextlib.contextmanager
def tidy(daemon: Daemon) -> Iterator[None]:
    """Deletes subsystems and RAM disks after the block, and checks that nothing else is left."""
    with daemon.no_leaks():
        yield
        nqns = [entry["nqn"] for entry in daemon.nvmf_get_subsystems()[1:]]
        daemon.call_each(("nvmf_delete_subsystem", {"nqn": nqn}) for nqn in nqns)
        disks = [b["name"] for b in daemon.bdev_get_bdevs() if b["product_name"] == "Malloc disk"]
        daemon.call_each(("bdev_malloc_delete", {"name": name}) for name in disks)
