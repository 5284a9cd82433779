"""A daemon that serves disks over NVMe/TCP, for tests of the transport."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

from harness import nvme_command as nvme
from harness.daemon import Daemon
from harness.nvme_tcp import Controller, Queue

NQN = "nqn.2016-06.io.spdk:wire"
DISK_BLOCKS, BLOCK_BYTES = 32768, 512
# Namespaces. The first completes I/O inside the call that submits it, and the second later.
RAM, DELAYED = 1, 2


def two_cores() -> list[str]:
    """Flags for a daemon with two reactors, if the machine has two cores."""
    return ["-m", hex(sum(1 << core for core in sorted(os.sched_getaffinity(0))[:2]))]


def noise(length: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(length)


def check_round_trip(queue: Queue, length: int = 8192, nsid: int = RAM, lba: int = 0) -> None:
    """Writes what the disk cannot already hold, and reads it back."""
    read = nvme.read(lba, length // BLOCK_BYTES, nsid)
    data = noise(length, int.from_bytes(queue.check(read).data[:8]) + length)
    queue.check(nvme.write(lba, data, nsid))
    assert queue.check(read).data == data


class TcpTarget:
    """`transport` goes to nvmf_create_transport."""

    def __init__(self, daemon: Daemon, delay_us: int = 100, **transport: Any) -> None:
        self.daemon = daemon
        for name in ("ram", "base"):
            daemon.bdev_malloc_create(name=name, num_blocks=DISK_BLOCKS, block_size=BLOCK_BYTES)
        kinds = ("avg_read", "p99_read", "avg_write", "p99_write")
        latencies = {f"{kind}_latency": delay_us for kind in kinds}
        daemon.bdev_delay_create(name="delayed", base_bdev_name="base", **latencies)
        self.port = daemon.export_tcp(NQN, "ram", "delayed", **transport)

    def connect(self, **options: Any) -> Controller:
        return Controller(self.port, NQN, **options)

    @contextlib.contextmanager
    def unharmed(self) -> Iterator[None]:
        """Checks that the block leaks nothing, and that a host connected before it still works."""
        with self.daemon.no_leaks(), self.connect() as bystander:
            queue = bystander.io_queue()
            yield
            check_round_trip(queue, lba=DISK_BLOCKS - 16)
