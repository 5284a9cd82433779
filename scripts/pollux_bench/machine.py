"""Describes the machine that the figures come from."""

import os
import platform
import re
from pathlib import Path

from .results import Json


def field(path: str, name: str) -> str:
    match = re.search(rf"^{name}\s*[:=]\s*(.*)$", Path(path).read_text(), re.M)
    return match[1].strip('"') if match else "unknown"


def names_in(folder: str, pattern: str = "*") -> list[str]:
    return sorted(path.name for path in Path(folder).glob(pattern))


def describe() -> Json:
    governors = Path("/sys/devices/system/cpu").glob("cpu*/cpufreq/scaling_governor")
    huge_pages = (field("/proc/meminfo", name) for name in ("HugePages_Free", "Hugepagesize"))
    return {
        "CPU": field("/proc/cpuinfo", "model name"),
        "Logical cores": os.cpu_count(),
        "Virtual machine": "hypervisor" in field("/proc/cpuinfo", "flags").split(),
        "Frequency governors": sorted({path.read_text().strip() for path in governors}),
        "NUMA nodes": len(names_in("/sys/devices/system/node", "node[0-9]*")),
        "Memory": field("/proc/meminfo", "MemTotal"),
        "Free huge pages": " of ".join(huge_pages),
        "System": field("/etc/os-release", "PRETTY_NAME"),
        "Kernel": platform.release(),
        "RDMA devices": names_in("/sys/class/infiniband"),
        "Load average at the start": round(os.getloadavg()[0], 2),
    }
