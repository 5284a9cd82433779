"""Builds the archive that the guest boots from."""

import os
import shlex
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path

from linux_guest.kernel import Kernel
from linux_guest.programs import SEARCH_PATH, find

BOOT_MODULES = ("virtio_pci", "virtio_console", "virtio_net", "9pnet_virtio", "9p", "overlay")
SCRATCH = ("/tmp", "/run", "/var/tmp", "/dev/shm")


def cpio(files: Mapping[str, bytes | None]) -> bytes:
    """Packs executable files, and folders where the content is None, in the "newc" format."""
    archive = bytearray()
    for inode, (name, content) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
        mode, data = (0o40755, b"") if content is None else (0o100755, content)
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = b"070701" + b"".join(b"%08x" % field for field in fields) + name.encode() + b"\0"
        for part in (header, data):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)


def below(path: str, folders: Iterable[str]) -> bool:
    return any(path.startswith(folder + "/") for folder in folders)


def mounts(options: Namespace, kernel: Kernel) -> str:
    """The lines of init.sh that depend on the options."""
    visible = [os.getcwd(), *options.share_ro]
    commands = [["cover", d] if d in visible else ["fs", "tmpfs", d] for d in SCRATCH]
    modules = f"/new{os.path.realpath('/lib/modules')}/{kernel.version}"
    commands.append(["show", str(kernel.modules), modules])
    hidden = (d for d in visible if below(d, SCRATCH) and not below(d, options.share))
    views = {d: ["show", d, "/new" + d] for d in hidden}
    views |= {d: ["p9", f"share{i}", "/new" + d, "cache=none"] for i, d in enumerate(options.share)}
    commands += [views[folder] for folder in sorted(views)]
    return "".join(shlex.join(command) + "\n" for command in commands)


def job(options: Namespace) -> str:
    variables = [f"PATH={SEARCH_PATH}", "HOME=/tmp", "LANG=C.UTF-8", *options.env]
    argv = ["bash", "-c", *options.command] if len(options.command) == 1 else options.command
    return f"cd {shlex.quote(os.getcwd())} && exec /usr/bin/env -i {shlex.join(variables + argv)}\n"


def build(options: Namespace, kernel: Kernel) -> bytes:
    modules = kernel.read_modules(BOOT_MODULES)
    return cpio(
        {
            **dict.fromkeys(("bin", "sbin", "modules")),
            "bin/busybox": Path(find("busybox")).read_bytes(),
            "sbin/modprobe": b'#!/bin/sh\nexec /bin/chroot /new /sbin/modprobe "$@"\n',
            "init": Path(__file__).with_name("init.sh").read_bytes(),
            "mounts": mounts(options, kernel).encode(),
            "job": job(options).encode(),
            **{f"modules/{i:02}.ko": module for i, module in enumerate(modules)},
        }
    )
