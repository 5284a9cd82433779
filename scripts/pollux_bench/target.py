"""Runs a daemon that has SPDK's flags and methods, and gives it disks to serve."""

import contextlib
import math
import re
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pollux_rpc.client import Client, CommandError

from .machine import field
from .setup import DIE_WITH_PARENT, BenchError, Setup, mask

BLOCK_BYTES, RAM_MIB, BUFFERS_MIB = 4096, 256, 1024
PCI_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class Target:
    def __init__(self, setup: Setup, folder: Path, pid: int) -> None:
        self.setup, self.folder, self.pid = setup, folder, pid
        self.client = Client(str(folder / "rpc"), 0, timeout=120, retries=0, verbose=False)
        self.transports: set[str] = set()

    def call(self, method: str, **params: Any) -> Any:
        return self.client.call(method, params)

    def cpu_seconds(self) -> float:
        total = 0
        for thread in Path(f"/proc/{self.pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):
                total += int(thread.read_text().split()[0])
        return total / 1e9

    def create(self, kind: str, name: str) -> str:
        blocks = (RAM_MIB << 20) // BLOCK_BYTES
        self.call(f"bdev_{kind}_create", name=name, num_blocks=blocks, block_size=BLOCK_BYTES)
        return name

    def nulls(self, count: int) -> list[str]:
        return [self.create("null", f"Null{number}") for number in range(count)]

    def attach(self, drive: str, name: str) -> str:
        if not PCI_ADDRESS.fullmatch(drive):
            self.call("bdev_aio_create", name=name, filename=drive)
            return name
        names = self.call("bdev_nvme_attach_controller", name=name, trtype="PCIe", traddr=drive)
        return str(names[0])

    def disks(self, count: int) -> list[str]:
        """Equal parts of the drives that were named, or else of a RAM disk."""
        drives = [self.attach(d, f"Drive{n}") for n, d in enumerate(self.setup.drives[:count])]
        bases = drives or [self.create("malloc", "Ram")]
        if len(bases) == count:
            return bases
        each = math.ceil(count / len(bases))
        parts = [self.call("bdev_split_create", base_bdev=b, split_count=each) for b in bases]
        return [part for row in zip(*parts, strict=True) for part in row][:count]

    def serve_fabric(self, transport: str, address: str, bdevs: Sequence[str]) -> list[str]:
        """Gives each bdev a subsystem, and returns their transport IDs."""
        if transport not in self.transports:
            self.call("nvmf_create_transport", trtype=transport)
            self.transports.add(transport)
        where = {"trtype": transport, "adrfam": "IPv6" if ":" in address else "IPv4"}
        where |= {"traddr": address, "trsvcid": str(unused_port())}
        ids = []
        for bdev in bdevs:
            # Linux's disk is found by this name and overwritten, so no other target may have it.
            nqn = f"nqn.2016-06.io.spdk:bench-{uuid.uuid4()}"
            self.call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True)
            self.call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": bdev})
            self.call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=where)
            ids.append(" ".join(f"{k}:{v}" for k, v in (where | {"subnqn": nqn}).items()))
        return ids

    def serve_vhost(self, protocol: str, bdev: str) -> str:
        """Returns the socket's path."""
        if protocol == "blk":
            self.call("vhost_create_blk_controller", ctrlr=bdev, dev_name=bdev)
        else:
            self.call("vhost_create_scsi_controller", ctrlr=bdev)
            self.call(
                "vhost_scsi_controller_add_target", ctrlr=bdev, scsi_target_num=0, bdev_name=bdev
            )
        return str(self.folder / bdev)


def unused_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def memory_flags() -> list[str]:
    """Every daemon gets huge pages, or none does. The load generator needs some too."""
    page_kib = int(field("/proc/meminfo", "Hugepagesize").split()[0])
    free_mib = int(field("/proc/meminfo", "HugePages_Free")) * page_kib // 1024
    has_enough = free_mib >= BUFFERS_MIB + 2 * RAM_MIB
    return ["-s", str(BUFFERS_MIB), *([] if has_enough else ["--no-huge"])]


def wait_until_ready(target: Target, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            target.call("framework_wait_init")
            return
        except CommandError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


@contextlib.contextmanager
def running(
    setup: Setup, program: Path, cores: Sequence[int], prefix: Sequence[str] = ()
) -> Iterator[Target]:
    folder = Path(tempfile.mkdtemp(dir=setup.scratch))
    allowed = [word for d in setup.drives if PCI_ADDRESS.fullmatch(d) for word in ("-A", d)]
    argv = [*DIE_WITH_PARENT, *prefix, str(program), "-m", mask(cores), "-r", f"{folder}/rpc"]
    argv += ["--disable-cpumask-locks", *memory_flags(), *(allowed or ["-u"])]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(argv, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            target = Target(setup, folder, process.pid)
            wait_until_ready(target, process)
            yield target
        except (BenchError, CommandError) as error:
            tail = (folder / "log").read_text(errors="replace")[-1000:]
            raise BenchError(f"{error}\n{program.name} logged:\n{tail}") from None
        finally:
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()
