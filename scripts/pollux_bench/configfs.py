"""Sets up the kernel's own targets on a file in memory, and takes them down again."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .setup import BenchError, CannotRunError, run
from .target import RAM_MIB, unused_port

CONFIGFS = Path("/sys/kernel/config")


def load_modules(*names: str) -> None:
    try:
        run("modprobe", "-a", *names)
        if not CONFIGFS.is_mount():
            run("mount", "-t", "configfs", "none", CONFIGFS)
    except BenchError as error:
        raise CannotRunError(error) from None


def make(stack: contextlib.ExitStack, folder: Path, **attributes: object) -> Path:
    folder.mkdir()
    stack.callback(folder.rmdir)
    for name, value in attributes.items():
        (folder / name).write_text(f"{value}\n")
    return folder


def link(stack: contextlib.ExitStack, path: Path, to: Path) -> None:
    path.symlink_to(to)
    stack.callback(path.unlink)


@contextlib.contextmanager
def memory_file(name: str) -> Iterator[Path]:
    path = Path(f"/dev/shm/pollux-bench-{os.getpid()}-{name}")
    with path.open("xb") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, RAM_MIB << 20)
            yield path
        finally:
            path.unlink()


@contextlib.contextmanager
def nvmet(transport: str, address: str) -> Iterator[str]:
    """Yields the transport ID."""
    load_modules(f"nvmet-{transport.lower()}")
    nqn, port = f"nqn.2016-06.io.spdk:bench-nvmet-{os.getpid()}", unused_port()
    family = "ipv6" if ":" in address else "ipv4"
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(memory_file("nvmet"))
        subsystem = make(stack, CONFIGFS / "nvmet/subsystems" / nqn, attr_allow_any_host=1)
        make(stack, subsystem / "namespaces/1", device_path=disk, buffered_io=1, enable=1)
        where = {"addr_adrfam": family, "addr_traddr": address, "addr_trsvcid": port}
        folder = make(
            stack, CONFIGFS / f"nvmet/ports/{port}", addr_trtype=transport.lower(), **where
        )
        link(stack, folder / "subsystems" / nqn, subsystem)
        yield f"trtype:{transport} adrfam:{family} traddr:{address} trsvcid:{port} subnqn:{nqn}"


@contextlib.contextmanager
def kernel_vhost_scsi() -> Iterator[str]:
    """Yields the name of the port, for QEMU's wwpn."""
    load_modules("target_core_mod", "target_core_file", "vhost_scsi")
    wwpn = f"naa.5001405{os.getpid():09x}"
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(memory_file("lio"))
        adapter = make(stack, CONFIGFS / f"target/core/fileio_{os.getpid()}")
        control = f"fd_dev_name={disk},fd_dev_size={RAM_MIB << 20},fd_buffered_io=1"
        device = make(stack, adapter / "bench", control=control, enable=1)
        (CONFIGFS / "target/vhost").mkdir(exist_ok=True)
        port = make(stack, CONFIGFS / "target/vhost" / wwpn)
        group = make(stack, port / "tpgt_1", nexus=f"naa.5001406{os.getpid():09x}")
        link(stack, make(stack, group / "lun/lun_0") / "disk", device)
        yield wwpn
