"""Starts what the benchmarks measure: a daemon or a floor on core 0, a load generator on core 1."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import ROOT, Daemon, free_port, wait_for
from harness.util import DIE_WITH_PARENT

PROGRAMS = Path(os.environ.get("POLLUX_BUILD", ROOT / "build")).resolve() / "test/bench"
DAEMON_MIB, DISK_MIB, BLOCK_BYTES = 1024, 256, 4096
NQN = "nqn.2016-06.io.spdk:cnode1"
QEMU_STORAGE_DAEMON = "qemu-storage-daemon"


@dataclass
class Contender:
    """A process that serves a disk, and the arguments that point a load generator at it."""

    process: subprocess.Popen[bytes]
    address: list[str]

    def pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)


def has_huge_pages(daemons: int) -> bool:
    """Whether that many daemons, each with its disk, can all have them."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free_mib = int(fields["HugePages_Free"]) * int(fields["Hugepagesize"].split()[0]) // 1024
    is_mounted = " hugetlbfs " in Path("/proc/mounts").read_text()
    return is_mounted and free_mib >= daemons * (DAEMON_MIB + DISK_MIB)


def program(name: str) -> Path:
    if not (PROGRAMS / name).exists():
        raise SystemExit(f"{PROGRAMS / name} is missing: run make")
    return PROGRAMS / name


@contextmanager
def running_daemon(path: Path, *flags: str, huge: bool) -> Iterator[Daemon]:
    """Runs Pollux, or any daemon that takes the same flags and methods."""
    if not path.exists():
        raise SystemExit(f"{path} is missing")
    flags = ("-m", "0x1", "-u", "-s", str(DAEMON_MIB), *flags)
    with Daemon(path.resolve(), *flags, huge=huge) as daemon:
        yield daemon.start()


def add_disk(daemon: Daemon, kind: str) -> str:
    blocks = (DISK_MIB << 20) // BLOCK_BYTES
    daemon.call(f"bdev_{kind}_create", name=kind, num_blocks=blocks, block_size=BLOCK_BYTES)
    return kind


def subsystem_calls(index: int, port: int) -> Iterator[tuple[str, dict[str, Any]]]:
    nqn, name = f"{NQN}.{index}", f"disk{index}"
    address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": str(port)}
    yield "bdev_malloc_create", {"name": name, "num_blocks": 128, "block_size": BLOCK_BYTES}
    yield "nvmf_create_subsystem", {"nqn": nqn, "allow_any_host": True}
    yield "nvmf_subsystem_add_ns", {"nqn": nqn, "namespace": {"bdev_name": name}}
    yield "nvmf_subsystem_add_listener", {"nqn": nqn, "listen_address": address}


def serve_tcp(stack: ExitStack, spec: str, disk: str, huge: bool) -> Contender:
    """`spec` is BIN_DIR[,uring][,zcopy]."""
    folder, *tuning = spec.split(",")
    flags = ["--wait-for-rpc"] if "uring" in tuning else []
    daemon = stack.enter_context(running_daemon(Path(folder, "nvmf_tgt"), *flags, huge=huge))
    if "uring" in tuning:
        daemon.sock_set_default_impl(impl_name="uring")
        daemon.framework_start_init()
    daemon.nvmf_create_transport(trtype="TCP", **({"zcopy": True} if "zcopy" in tuning else {}))
    port = daemon.export_tcp(NQN, add_disk(daemon, disk))
    return Contender(daemon.process, ["-p", str(port), "-n", NQN])


def serve_vhost(stack: ExitStack, spec: str, protocol: str, disk: str, huge: bool) -> Contender:
    daemon = stack.enter_context(running_daemon(Path(spec.split(",")[0], "vhost"), huge=huge))
    bdev, path = add_disk(daemon, disk), str(daemon.dir / "disk")
    if protocol == "blk":
        daemon.vhost_create_blk_controller(ctrlr="disk", dev_name=bdev)
        return Contender(daemon.process, [path])
    daemon.vhost_create_scsi_controller(ctrlr="disk")
    daemon.vhost_scsi_controller_add_target(ctrlr="disk", scsi_target_num=0, bdev_name=bdev)
    return Contender(daemon.process, ["-S", path])


def accepts(address: str | tuple[str, int]) -> bool:
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as probe:
        return probe.connect_ex(address) == 0


def run_until_closed(stack: ExitStack, *argv: object) -> subprocess.Popen[bytes]:
    process = subprocess.Popen([*DIE_WITH_PARENT, "taskset", "-c", "0", *map(str, argv)])
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def serve_qemu_storage_daemon(stack: ExitStack, disk: str) -> Contender:
    """It has no RAM disk, so it gets a file in memory; and an I/O thread, which polls."""
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="qsd-", dir="/dev/shm"))
    path, node = f"{folder}/socket", f"null-co,size={DISK_MIB << 20}"
    if disk == "malloc":
        Path(folder, "disk").write_bytes(bytes(DISK_MIB << 20))
        node = f"file,filename={folder}/disk,aio=io_uring"
    export = "vhost-user-blk,id=export,node-name=disk,writable=on,iothread=io,num-queues=4"
    process = run_until_closed(
        stack,
        QEMU_STORAGE_DAEMON,
        *("--object", "iothread,id=io", "--blockdev", f"{node},node-name=disk"),
        *("--export", f"{export},addr.type=unix,addr.path={path}"),
    )
    wait_for(lambda: accepts(path), f"{QEMU_STORAGE_DAEMON} to listen")
    return Contender(process, [path])


def serve_floor(stack: ExitStack, protocol: str, disk: str) -> Contender:
    """SCSI is held against the virtio-blk floor: it moves the same data through the same rings."""
    is_tcp, port = protocol == "tcp", free_port()
    path = stack.enter_context(tempfile.TemporaryDirectory(prefix="floor-")) + "/disk"
    argv = [program("tcpfloor"), str(port)] if is_tcp else [program("vhostfloor"), path]
    mib = DISK_MIB if disk == "malloc" else 0
    process = run_until_closed(stack, *argv, mib)
    wait_for(lambda: accepts(("127.0.0.1", port) if is_tcp else path), "the floor to listen")
    return Contender(process, ["-p", str(port), "-n", NQN] if is_tcp else [path])


def load(generator: str, *args: str) -> dict[str, float]:
    """Runs a load generator, and returns its figures."""
    argv = [*DIE_WITH_PARENT, "taskset", "-c", "1", str(program(generator)), *args]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{generator} {' '.join(args)}: {done.stderr.strip()}")
    figures: dict[str, float] = json.loads(done.stdout)
    return figures
