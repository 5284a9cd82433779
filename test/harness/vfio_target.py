"""A daemon with vhost-nvme controllers, for a file's tests to share."""

import contextlib
from collections.abc import Iterator
from typing import Any

from harness import nvme_command as nvme
from harness.daemon import Daemon
from harness.nvme_pci import Host, SubmissionQueue, with_sgl
from harness.util import wait_for

# Namespaces. The first completes I/O inside the call that submits it, and the second later.
RAM, DELAYED = 1, 2
BLOCKS, MIB = 32768, 1 << 20


class VfioTarget:
    """Tests use the controller "drive", of 4 I/O queues. The flags are to give two reactors."""

    FLAGS = ("--lcores", "0@0,1@0")

    def __init__(self, daemon: Daemon, **controller: Any) -> None:
        self.daemon, self.path = daemon, daemon.dir / "drive"
        for name in ("ram", "base", "other"):
            daemon.bdev_malloc_create(name=name, num_blocks=BLOCKS, block_size=512)
        latencies = {f"{n}_{io}_latency": 300 for n in ("avg", "p99") for io in ("read", "write")}
        daemon.bdev_delay_create(base_bdev_name="base", name="delayed", **latencies)
        for ctrlr, bdevs in {"drive": ("ram", "delayed"), "bystander": ("other",)}.items():
            daemon.vhost_create_nvme_controller(ctrlr=ctrlr, io_queues=4, **controller)
            for bdev in bdevs:
                daemon.vhost_nvme_controller_add_ns(ctrlr=ctrlr, bdev_name=bdev)

    def sessions(self) -> list[dict[str, Any]]:
        return list(self.daemon.vhost_get_controllers(name="drive")[0]["sessions"])

    def session(self) -> dict[str, Any]:
        return self.sessions()[0]

    @contextlib.contextmanager
    def holding(self, queue: SubmissionQueue, address: int) -> Iterator[list[int]]:
        """Reads a MiB to `address` so often that the disk has some until the block ends.

        Gives the commands' IDs.
        """
        self.daemon.bdev_set_qos_limit(name="delayed", rw_mbytes_per_sec=1)
        try:
            read = with_sgl(nvme.read(0, MIB // 512, DELAYED), nvme.descriptor(MIB, 0, address))
            cids = [queue.place(read) for _ in range(60)]
            queue.ring()
            wait_for(lambda: self.session()["inflight_task_cnt"] > 40, "the disk to have them")
            yield cids
        finally:
            self.daemon.bdev_set_qos_limit(name="delayed", rw_mbytes_per_sec=0)

    def is_asleep(self) -> bool:
        """Whether every queue has asked for its doorbell, and no reactor polls."""
        return not any(t["active_pollers"] for t in self.daemon.thread_get_pollers()["threads"])

    @contextlib.contextmanager
    def unharmed(self) -> Iterator[None]:
        """Checks that another VM is still served after the block, and that nothing has leaked."""
        with self.daemon.no_leaks(), Host(self.daemon.dir / "bystander", mib=1) as host:
            queue = host.io_queue()
            yield
            queue.check(nvme.read(0, 1))
