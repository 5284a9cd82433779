"""What rpc.py doctor reads of a machine and of a daemon. It changes nothing."""

from __future__ import annotations

import ctypes
import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from .client import Client, CommandError
from .schema import Json

IO_URING_SETUP = 425
IO_URING_PARAMS_BYTES = 120
MAX_CPUS = 1024


def cpu_list(text: str) -> set[int]:
    """From the kernel's form, such as 0-3,8."""
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",") if part.strip()]
    if any(len(ends) > 2 or ends[0] > ends[-1] or ends[-1] >= MAX_CPUS for ends in ranges):
        raise ValueError(text)
    return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}


def cpumask(text: str) -> set[int]:
    """From the daemon's form: 0x3 or [0-1]."""
    if text.startswith("[") and text.endswith("]"):
        cpus = cpu_list(text[1:-1])
    else:
        mask = int(text, 16)
        cpus = {cpu for cpu in range(mask.bit_length()) if mask > 0 and mask >> cpu & 1}
    if not cpus:
        raise ValueError(text)
    return cpus


def show_cpus(cpus: set[int]) -> str:
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


@dataclass
class Daemon:
    """`pid` is None if it is in another PID namespace, or on another machine."""

    pid: int | None
    cores: set[int]
    metrics: str
    bdevs: list[Json] = field(default_factory=list)
    controllers: list[Json] = field(default_factory=list)
    transports: list[Json] = field(default_factory=list)

    def gauge(self, name: str) -> int:
        found = re.search(rf"^pollux_{name} (\d+)$", self.metrics, re.MULTILINE)
        return int(found[1]) if found else 0


class Machine:
    """Paths are taken under `root`, which may hold a copy of another machine's /proc and /sys."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, path: str | Path) -> Path:
        return path if isinstance(path, Path) else self.root / path

    def read(self, path: str | Path) -> str:
        """Empty for a file that is missing or barred."""
        try:
            return self.path(path).read_text(errors="replace").strip()
        except OSError:
            return ""

    def number(self, path: str | Path, default: int = 0) -> int:
        text = self.read(path)
        return int(text) if re.fullmatch(r"-?\d+", text) else default

    def glob(self, pattern: str) -> list[Path]:
        # Unlike pathlib's, this one passes over a process that ends meanwhile.
        return [self.root / name for name in sorted(glob.glob(pattern, root_dir=self.root))]

    def field(self, path: str | Path, name: str) -> str:
        found = re.search(rf"^{name}\s*:\s*(.*)$", self.read(path), re.MULTILINE)
        return found[1] if found else ""

    def limits(self, process: str, name: str) -> tuple[float, float]:
        """The soft and the hard one; infinite if unknown."""
        found = re.search(rf"^{name} +(\S+) +(\S+)", self.read(f"proc/{process}/limits"), re.M)
        soft, hard = found.groups() if found else ("unlimited", "unlimited")
        return float(soft.replace("unlimited", "inf")), float(hard.replace("unlimited", "inf"))

    def nodes(self) -> dict[int, set[int]]:
        """The CPUs of each NUMA node."""
        folders = self.glob("sys/devices/system/node/node[0-9]*")
        return {int(node.name[4:]): cpu_list(self.read(node / "cpulist")) for node in folders}

    def reactors(self) -> dict[int, list[set[int]]]:
        """For each process with reactors, SPDK's too, the CPUs that each may run on."""
        found: dict[int, list[set[int]]] = {}
        for thread in self.glob("proc/[0-9]*/task/[0-9]*"):
            if re.fullmatch(r"reactor_\d+", self.read(thread / "comm")):
                cpus = cpu_list(self.field(thread / "status", "Cpus_allowed_list"))
                found.setdefault(int(thread.parents[1].name), []).append(cpus)
        return found

    def io_uring_error(self) -> int:
        """0 if this process can make a ring."""
        libc = ctypes.CDLL(None, use_errno=True)
        fd = libc.syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(IO_URING_PARAMS_BYTES))
        if fd < 0:
            return ctypes.get_errno()
        os.close(fd)
        return 0


def look_at_daemon(client: Client, machine: Machine) -> Daemon:
    def listed(method: str) -> list[Json]:
        result: list[Json] = client.exchange(client.request(method)).get("result", [])
        return result

    metrics = client.call("metrics_get")
    cores = {int(core) for core in re.findall(r'^pollux_reactor_\w+\{core="(\d+)"', metrics, re.M)}
    try:
        reactors = client.call("framework_get_reactors")
        pid, thread = reactors["pid"], reactors["reactors"][0]["tid"]
        is_here = machine.read(f"proc/{pid}/task/{thread}/comm").startswith("reactor_")
    except CommandError:
        is_here = False
    lists = map(listed, ("bdev_get_bdevs", "vhost_get_controllers", "nvmf_get_transports"))
    return Daemon(pid if is_here else None, cores, metrics, *lists)
