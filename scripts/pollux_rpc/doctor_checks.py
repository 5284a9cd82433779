"""The checks of rpc.py doctor. Each gives findings, and each finding that is not OK has its fix."""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .machine import Daemon, Machine, cpu_list, cpumask, show_cpus
from .schema import ROOT
from .text import plural, size

OK, NOTE, WARNING, PROBLEM = "ok", "note", "warning", "problem"
MIB = 1 << 20
MIN_HUGE_BYTES = 64 * MIB  # below this the daemon takes ordinary pages
AMPLE_FILES = 65536
AMPLE_LOCKED_BYTES = 64 << 30
CAP_IPC_LOCK = 14
NVME_CLASS = "0x010802"
# An installed tree has scripts/setup.sh too, but nobody works there.
SETUP = "scripts/setup.sh" if Path(ROOT, "configure").exists() else "pollux-setup"


@dataclass
class Finding:
    level: str
    text: str
    fix: str = ""


Findings = Iterator[Finding]


def driver_of(device: Path) -> str:
    return (device / "driver").resolve().name if (device / "driver").is_symlink() else ""


class Checks:
    """They are about the running daemon if there is one, or one that this user would start."""

    def __init__(self, machine: Machine, daemon: Daemon | None, mask: set[int] | None) -> None:
        self.machine, self.daemon = machine, daemon
        self.reactors = machine.reactors()
        self.pid = daemon.pid if daemon else None
        self.process = str(self.pid or "self")
        self.own_reactors = self.reactors.get(self.pid or 0, [])
        running = set[int]().union(*self.own_reactors) or (daemon.cores if daemon else set())
        self.cpus = mask or running or {0}
        self.is_plan = bool(mask) or not daemon
        devices = machine.glob("sys/bus/pci/devices/*")
        self.drives = [device for device in devices if machine.read(device / "class") == NVME_CLASS]
        self.taken_drives = [d for d in self.drives if driver_of(d).startswith(("vfio", "uio"))]
        self.adapters = machine.glob("sys/class/infiniband/*")
        self.uses_rdma = any(t["trtype"] == "RDMA" for t in (daemon.transports if daemon else []))

    def all(self) -> dict[str, Callable[[], Findings]]:
        return {
            "huge pages": self.huge_pages,
            "memory lock": self.memory_lock,
            "open files": self.open_files,
            "IOMMU": self.iommu,
            "io_uring": self.io_uring,
            "RDMA": self.rdma,
            "NUMA": self.numa,
            "cores": self.cores,
        }

    def huge_bytes(self, folder: str, count: str) -> int:
        pools = self.machine.glob(f"{folder}/hugepages/hugepages-*kB")
        return sum(
            self.machine.number(pool / f"{count}_hugepages") * int(pool.name[10:-2]) << 10
            for pool in pools
        )

    def huge_pages(self) -> Findings:
        total, unused, promised = (
            self.huge_bytes("sys/kernel/mm", c) for c in ("nr", "free", "resv")
        )
        free = unused - promised
        text = f"{size(free)} of {size(total)} are free."
        fix = f"sudo HUGEMEM={total // MIB + 2048} {SETUP}"
        if self.daemon and self.daemon.gauge("huge_pages"):
            yield Finding(OK, f"The daemon uses them. {text}")
            if free < MIN_HUGE_BYTES:
                yield Finding(WARNING, "Too few are left for a daemon that takes over.", fix)
        elif free < MIN_HUGE_BYTES:
            is_needed = any(driver_of(drive).startswith("uio") for drive in self.taken_drives)
            effect = "A drive on uio needs them." if is_needed else "Ordinary pages are slower."
            yield Finding(PROBLEM if is_needed else WARNING, f"{text} {effect}", fix)
        elif self.daemon:
            fix = "Start it again, or with --takeover, without --no-huge."
            yield Finding(WARNING, f"The daemon uses ordinary pages, though {text}", fix)
        else:
            yield Finding(OK, text)

    def memory_lock(self) -> Findings:
        limit, _ = self.machine.limits(self.process, "Max locked memory")
        capabilities = int(self.machine.field(f"proc/{self.process}/status", "CapEff") or "0", 16)
        fix = "LimitMEMLOCK=infinity in the unit, or memlock unlimited in /etc/security/limits.conf"
        if capabilities >> CAP_IPC_LOCK & 1:
            yield Finding(OK, "CAP_IPC_LOCK lifts the limit.")
        elif limit >= AMPLE_LOCKED_BYTES:
            yield Finding(OK, "No limit." if limit == math.inf else f"The limit is {size(limit)}.")
        elif self.uses_rdma or any(driver_of(d) == "vfio-pci" for d in self.taken_drives):
            text = f"The limit is {size(limit)}, and VFIO and RDMA lock all memory that they reach."
            yield Finding(PROBLEM, text, fix)
        else:
            text = f"The limit is {size(limit)}: enough without PCIe drives or RDMA."
            yield Finding(WARNING if self.adapters else NOTE, text, fix)

    def open_files(self) -> Findings:
        # The daemon raises its soft limit to the hard one.
        limit = self.machine.limits(self.process, "Max open files")[1]
        used = 0
        if self.daemon:
            limit, used = self.daemon.gauge("open_files_limit"), self.daemon.gauge("open_files")
        fix = "LimitNOFILE=1048576 in the unit, or nofile in /etc/security/limits.conf"
        fix += f"; now: sudo prlimit --pid {self.pid} --nofile=1048576" if self.pid else ""
        text = f"{used} of {limit:.0f} are in use." if used else f"The limit is {limit:.0f}."
        if used > 0.8 * limit:
            yield Finding(PROBLEM, text, fix)
        elif limit < AMPLE_FILES:
            yield Finding(WARNING, f"{text} Each queue of a host or a VM takes one to three.", fix)
        else:
            yield Finding(OK, text)

    def iommu(self) -> Findings:
        groups = self.machine.glob("sys/kernel/iommu_groups/*")
        is_on = any(self.machine.read(group / "name") != "vfio-noiommu" for group in groups)
        is_amd = self.machine.field("proc/cpuinfo", "vendor_id") == "AuthenticAMD"
        fix = f"Turn on {'AMD-Vi' if is_amd else 'VT-d'} in the firmware, and boot with "
        fix += "iommu=pt" if is_amd else "intel_iommu=on iommu=pt"
        if is_on:
            yield Finding(OK, f"It is on, with {plural(len(groups), 'group')}.")
        elif self.drives:
            text = (
                "It is off. A PCIe drive then needs root and huge pages, and can reach all memory."
            )
            yield Finding(WARNING if self.taken_drives else NOTE, text, fix)
        else:
            yield Finding(OK, "It is off, and there is no NVMe drive that would need it.")
        for drive in self.taken_drives:
            yield from self.drive(drive, is_on)
        if self.drives and not self.taken_drives:
            text = f"Pollux can attach none of the {plural(len(self.drives), 'NVMe drive')} yet."
            yield Finding(
                NOTE, text, f"sudo PCI_ALLOWED=ADDRESS {SETUP}, for each that it is to have"
            )

    def drive(self, drive: Path, has_iommu: bool) -> Findings:
        if driver_of(drive) != "vfio-pci":
            if has_iommu:
                fix = f"sudo PCI_ALLOWED={drive.name} DRIVER_OVERRIDE=vfio-pci {SETUP}"
                yield Finding(WARNING, f"{drive.name} is on uio, which an IOMMU may block.", fix)
            return
        for other in sorted((drive / "iommu_group/devices").glob("*")):
            if driver_of(other) not in ("", "vfio-pci", "pci-stub", "pcieport"):
                text = f"{drive.name} shares its group with {other.name}, on {driver_of(other)}."
                yield Finding(
                    PROBLEM, text, f"Unbind {other.name}, or move the drive to another slot."
                )

    def io_uring(self) -> Findings:
        setting = self.machine.number("proc/sys/kernel/io_uring_disabled")
        code = errno.EPERM if setting == 2 else self.machine.io_uring_error()
        if not code:
            yield Finding(OK, "It works.")
            return
        fix = "Allow the io_uring calls in the container's or the unit's seccomp filter."
        if setting:
            fix = "sudo sysctl kernel.io_uring_disabled=0"
        elif code == errno.ENOMEM:
            fix = "Raise the memory-lock limit."
        text = f"It is not available ({os.strerror(code)}). Only uring bdevs would use it."
        yield Finding(NOTE, text, fix)

    def rdma(self) -> Findings:
        if not self.adapters:
            fix = "Load an adapter's driver, or: sudo rdma link add rxe0 type rxe netdev DEV"
            yield Finding(PROBLEM if self.uses_rdma else NOTE, "There is no device.", fix)
            return
        level = PROBLEM if self.uses_rdma else WARNING
        for nodes, module in (("uverbs*", "ib_uverbs"), ("rdma_cm", "rdma_ucm")):
            if not self.machine.glob(f"dev/infiniband/{nodes}"):
                fix = f"sudo modprobe {module}; give a container /dev/infiniband"
                yield Finding(level, f"There is no /dev/infiniband/{nodes}.", fix)
        for port in self.machine.glob("sys/class/infiniband/*/ports/*"):
            name, state = (
                f"{port.parents[1].name} port {port.name}",
                self.machine.read(port / "state"),
            )
            if state.endswith(" ACTIVE"):
                yield Finding(OK, f"{name} is active.")
            else:
                fix = "Check its cable, and bring its interface up (InfiniBand: a subnet manager)."
                yield Finding(WARNING, f"{name} is {state.partition(' ')[2].lower()}.", fix)

    def placed_devices(self) -> Iterator[tuple[str, int]]:
        for drive in self.taken_drives:
            yield f"The drive {drive.name}", self.machine.number(drive / "numa_node", -1)
        for adapter in self.adapters:
            yield (
                f"The adapter {adapter.name}",
                self.machine.number(adapter / "device/numa_node", -1),
            )
        for card in self.machine.glob("sys/class/net/*"):
            if self.machine.read(card / "operstate") == "up":
                yield (
                    f"The interface {card.name}",
                    self.machine.number(card / "device/numa_node", -1),
                )
        for bdev in self.daemon.bdevs if self.daemon else []:
            if "nvme" not in bdev["driver_specific"]:
                yield f"The bdev {bdev['name']}", bdev.get("numa_id", -1)

    def numa(self) -> Findings:
        nodes = self.machine.nodes()
        if len(nodes) < 2:
            yield Finding(OK, "There is one node.")
            return
        used = {node for node, cpus in nodes.items() if cpus & self.cpus}
        yield Finding(OK, f"The reactors are on node {show_cpus(used)} of {len(nodes)}.")
        for name, node in self.placed_devices():
            if nodes.get(node) and node not in used:
                fix = (
                    f"If it carries storage traffic, give -m cores from [{show_cpus(nodes[node])}]."
                )
                yield Finding(WARNING, f"{name} is on node {node}, which has no reactor.", fix)
        has_pages = self.huge_bytes("sys/kernel/mm", "nr")
        for node in sorted(used):
            if has_pages and not self.huge_bytes(f"sys/devices/system/node/node{node}", "nr"):
                fix = f"sudo HUGENODE={node} {SETUP}"
                yield Finding(WARNING, f"Node {node} has reactors and no huge pages.", fix)

    def cores(self) -> Findings:
        faults = [*self.overlaps(), *self.unfit_cores()]
        verb = "would run" if self.is_plan else "run"
        yield from faults or [Finding(OK, f"Reactors {verb} alone on {show_cpus(self.cpus)}.")]

    def overlaps(self) -> Findings:
        online = cpu_list(self.machine.read("sys/devices/system/cpu/online"))
        taken = set[int]().union(*(cpus for each in self.reactors.values() for cpus in each))
        free = online - taken
        fix = (
            f"Give -m cores from [{show_cpus(free)}]." if free else "Give one of them fewer cores."
        )
        for pid, reactors in self.reactors.items():
            if pid != self.pid and (shared := self.cpus & set[int]().union(*reactors)):
                name = f"{self.machine.read(f'proc/{pid}/comm')} (process {pid})"
                yield Finding(PROBLEM, f"{name} has reactors on {show_cpus(shared)} too.", fix)
        if online and (missing := self.cpus - online):
            yield Finding(PROBLEM, f"CPU {show_cpus(missing)} is not online.", fix)
        if not self.is_plan and len(self.own_reactors) > len(self.cpus):
            text = f"{len(self.own_reactors)} reactors share CPU {show_cpus(self.cpus)}."
            yield Finding(WARNING, text, "Give each its own in --lcores.")
        yield from self.crowded_controllers()

    def crowded_controllers(self) -> Findings:
        if not self.daemon:
            return
        masks = [cpumask(controller["cpumask"]) for controller in self.daemon.controllers]
        used = set[int]().union(*masks)
        if len(masks) > len(used) and (idle := self.daemon.cores - used):
            text = f"{len(masks)} vhost controllers share core {show_cpus(used)}"
            fix = "Create them with other masks, or with no cpumask."
            yield Finding(WARNING, f"{text}, and none may use {show_cpus(idle)}.", fix)

    def unfit_cores(self) -> Findings:
        def of_cpu(cpu: int, name: str) -> str:
            return self.machine.read(f"sys/devices/system/cpu/cpu{cpu}/{name}")

        siblings = {
            cpu: cpu_list(of_cpu(cpu, "topology/thread_siblings_list")) for cpu in self.cpus
        }
        if paired := {cpu for cpu in self.cpus if siblings[cpu] & self.cpus - {cpu}}:
            text = f"CPUs {show_cpus(paired)} are threads of the same cores, and slow each other."
            yield Finding(NOTE, text, "Take one thread of each core; lscpu -e lists them.")
        if slow := {c for c in self.cpus if of_cpu(c, "cpufreq/scaling_governor") == "powersave"}:
            fix = f"sudo cpupower -c {show_cpus(slow)} frequency-set -g performance"
            yield Finding(NOTE, f"CPU {show_cpus(slow)} has the powersave governor.", fix)
