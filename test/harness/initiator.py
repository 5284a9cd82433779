"""Drives a daemon's NVMe disks: it exports them again, to the tests' own NVMe/TCP host."""

import contextlib
import itertools
import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import nvme_command as nvme
from harness.daemon import Daemon
from harness.nvme_tcp import Controller, Queue
from harness.util import wait_for

NQN = "nqn.2016-06.io.spdk:remote"
RECONNECTS = {"ctrlr_loss_timeout_sec": -1, "reconnect_delay_sec": 1}
_export_numbers = itertools.count()


def address(port: int) -> dict[str, str]:
    return {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": str(port)}


def attachment(port: int, **params: Any) -> dict[str, Any]:
    """Parameters for bdev_nvme_attach_controller."""
    return {"name": "Nvme0", "subnqn": NQN, **address(port), **params}


class Initiator:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon

    def attach(self, port: int, **params: Any) -> Any:
        return self.daemon.bdev_nvme_attach_controller(**attachment(port, **params))

    def detach(self, **params: Any) -> None:
        self.daemon.bdev_nvme_detach_controller(**{"name": "Nvme0", **params})

    def detach_all(self) -> None:
        for group in self.daemon.bdev_nvme_get_controllers():
            self.detach(name=group["name"])

    def controllers(self) -> Any:
        return self.daemon.bdev_nvme_get_controllers(name="Nvme0")[0]["ctrlrs"]

    def wait_for_states(self, *states: str) -> None:
        wait_for(lambda: tuple(c["state"] for c in self.controllers()) == states, str(states))

    def disks(self) -> dict[str, Any]:
        bdevs = self.daemon.bdev_get_bdevs()
        return {bdev["name"]: bdev for bdev in bdevs if bdev["product_name"] == "NVMe disk"}

    def current_ports(self) -> set[int]:
        """The ports through which I/O goes now."""
        cores = self.daemon.bdev_nvme_get_io_paths(name="Nvme0n1")["poll_groups"]
        paths = (path for core in cores for path in core["io_paths"])
        return {int(path["transport"]["trsvcid"]) for path in paths if path["current"]}

    @contextlib.contextmanager
    def host(self, bdev: str = "Nvme0n1") -> Iterator[Controller]:
        """A host that has the disk as its namespace 1."""
        nqn = f"nqn.2016-06.io.spdk:again{next(_export_numbers)}"
        with Controller(self.daemon.export_tcp(nqn, bdev), nqn) as controller:
            yield controller
        self.daemon.nvmf_delete_subsystem(nqn=nqn)

    @contextlib.contextmanager
    def queue(self, bdev: str = "Nvme0n1") -> Iterator[Queue]:
        with self.host(bdev) as controller:
            yield controller.io_queue()


class VerifiedLoad:
    """For the length of a `with` block: writes many blocks at once, and reads each back."""

    SLOTS, SLOT_BLOCKS = 24, 128

    def __init__(self, queue: Queue, first_lba: int = 0) -> None:
        self.queue, self.first_lba = queue, first_lba
        self.rounds = 0
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def __enter__(self) -> "VerifiedLoad":
        self._outcome = self._pool.submit(self._run)
        self.progress()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._pool.shutdown()
        self._outcome.result()

    def progress(self) -> None:
        """Waits for a whole round that begins after this call."""
        goal = self.rounds + 2
        wait_for(lambda: self.rounds >= goal or self._outcome.done(), "the load to go on", 60)
        if self._outcome.done():
            self._outcome.result()

    def _run(self) -> None:
        rng = random.Random(self.first_lba)
        lbas = [self.first_lba + slot * self.SLOT_BLOCKS for slot in range(self.SLOTS)]
        while not self._stop.is_set():
            blocks = {lba: rng.randbytes(rng.choice((512, 4096, 12288, 65536))) for lba in lbas}
            writes = self.queue.execute_all(nvme.write(*item) for item in blocks.items())
            reads = self.queue.execute_all(nvme.read(lba, len(blocks[lba]) // 512) for lba in lbas)
            assert not any(done.status for done in writes + reads), [
                d.status for d in writes + reads
            ]
            assert all(done.data == blocks[lba] for lba, done in zip(lbas, reads, strict=True))
            self.rounds += 1
