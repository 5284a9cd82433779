"""Debian's kernel, unpacked into a cache and never installed."""

import fcntl
import lzma
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from linux_guest.programs import GuestError, output

DEFAULT_PACKAGES = ("linux-image-6.12-amd64", "linux-image-amd64")


class Kernel:
    def __init__(self, metapackage: str | None = None) -> None:
        """Downloads the kernel on first use."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        cache = cache.resolve() / "pollux/guest-kernel"
        cache.mkdir(parents=True, exist_ok=True)
        self.root = cache / (metapackage or "default")
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.root.exists():
                unpack(image_package([metapackage] if metapackage else DEFAULT_PACKAGES), self.root)
        self.modules = next((self.root / "lib/modules").iterdir())
        self.version = self.modules.name
        self.image = self.root / f"boot/vmlinuz-{self.version}"

    def read_modules(self, names: Iterable[str]) -> list[bytes]:
        """Returns these modules and those that they need, in the order to load them."""
        plan = output("modprobe", "-d", self.root, "-S", self.version, "-aD", *names)
        paths = map(Path, dict.fromkeys(re.findall(r"^insmod (.+?\.ko(?:\.xz)?)", plan, re.M)))
        return [
            lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            for path in paths
        ]


def image_package(metapackages: Sequence[str]) -> str:
    for name in metapackages:
        if output("apt-cache", "search", "--names-only", f"^{name}$"):
            depends = output("apt-cache", "depends", name)
            if match := re.search(r"Depends: (linux-image-\S+)", depends):
                return match[1]
    raise GuestError(f"apt knows no {' or '.join(metapackages)}; run apt-get update")


def unpack(package: str, destination: Path) -> None:
    print(f"guest: unpacking {package} into {destination}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=destination.parent) as name:
        folder = Path(name)
        root = folder / "root"
        output("apt-get", "download", package, cwd=folder)
        output("dpkg-deb", "-x", next(folder.glob("*.deb")), root)
        if not (root / "lib").exists():
            (root / "lib").symlink_to("usr/lib")
        output("depmod", "-b", root, next((root / "lib/modules").iterdir()).name)
        root.rename(destination)
