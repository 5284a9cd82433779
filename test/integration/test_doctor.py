"""rpc.py doctor, on made-up /proc and /sys trees and on a real daemon."""

import json

import pytest

from pollux_rpc.cli import main

DRIVE, OTHER = "sys/bus/pci/devices/0000:60:00.0", "sys/bus/pci/devices/0000:60:00.1"
POOL = "hugepages/hugepages-2048kB"
PORT = "sys/class/infiniband/mlx5_0/ports/1/state"


def limits(locked="unlimited", files=1048576):
    return f"Max open files  1024  {files}  files\nMax locked memory  {locked}  {locked}  bytes\n"


# A value that begins with -> is a link.
HEALTHY = {
    "proc/self/limits": limits(),
    "proc/self/status": "CapEff:\t0000000000000000\n",
    "proc/cpuinfo": "vendor_id\t: GenuineIntel\n",
    f"sys/kernel/mm/{POOL}/nr_hugepages": "1024",
    f"sys/kernel/mm/{POOL}/free_hugepages": "1000",
    "sys/devices/system/cpu/online": "0-7",
    "sys/devices/system/node/node0/cpulist": "0-3",
    "sys/devices/system/node/node1/cpulist": "4-7",
    f"sys/devices/system/node/node0/{POOL}/nr_hugepages": "1024",
    "sys/kernel/iommu_groups/5/type": "DMA",
    f"{DRIVE}/class": "0x010802",
    f"{DRIVE}/numa_node": "0",
    f"{DRIVE}/driver": "->vfio-pci",
    PORT: "4: ACTIVE",
    "dev/infiniband/uverbs0": "",
    "dev/infiniband/rdma_cm": "",
}
NO_PAGES = {f"sys/kernel/mm/{POOL}/resv_hugepages": "999"}
NO_IOMMU = {"sys/kernel/iommu_groups/5/type": None}
ON_UIO = {f"{DRIVE}/driver": "->uio_pci_generic"}
SHARED_GROUP = {f"{DRIVE}/iommu_group/devices/0000:60:00.1/driver": "->ixgbe"}
RIVAL = {
    "proc/77/comm": "nvmf_tgt\x1b",
    "proc/77/task/78/comm": "reactor_1",
    "proc/77/task/78/status": "Cpus_allowed_list:\t1\n",
}
SIBLINGS = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": "0-1" for n in (0, 1)}


@pytest.fixture
def doctor(tmp_path, capsys):
    def run(changes, *flags):
        for name, text in (HEALTHY | changes).items():
            if text is not None:
                (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(text[2:]) if text.startswith("->") else path.write_text(text)
        status = main(["-s", str(tmp_path / "none"), "doctor", "--root", str(tmp_path), *flags])
        return status, capsys.readouterr().out

    return run


def test_a_healthy_machine_passes_every_check(doctor):
    status, shown = doctor({})
    assert status == 0 and "No daemon answers" in shown and "0 problems, 0 warnings." in shown
    for check in ("huge pages", "memory lock", "open files", "IOMMU", "RDMA", "NUMA", "cores"):
        assert f"{check}  " in shown


@pytest.mark.parametrize(
    ("changes", "mask", "level", "check", "fix"),
    [
        (NO_PAGES, "1", "warning", "huge pages", "HUGEMEM=4096 scripts/setup.sh"),
        (NO_PAGES | ON_UIO, "1", "problem", "huge pages", "HUGEMEM"),
        ({"proc/self/limits": limits(locked=8 << 20)}, "1", "problem", "memory lock", "MEMLOCK"),
        ({"proc/self/limits": limits(files=4096)}, "1", "warning", "open files", "LimitNOFILE"),
        (NO_IOMMU, "1", "warning", "IOMMU", "intel_iommu=on"),
        (
            NO_IOMMU | {"proc/cpuinfo": "vendor_id : AuthenticAMD"},
            "1",
            "warning",
            "IOMMU",
            "AMD-Vi",
        ),
        (SHARED_GROUP, "1", "problem", "IOMMU", "Unbind 0000:60:00.1"),
        (ON_UIO, "1", "warning", "IOMMU", "DRIVER_OVERRIDE=vfio-pci"),
        ({f"{DRIVE}/driver": "->nvme"}, "1", "note", "IOMMU", "PCI_ALLOWED"),
        ({"proc/sys/kernel/io_uring_disabled": "2"}, "1", "note", "io_uring", "sysctl"),
        ({PORT: "1: DOWN"}, "1", "warning", "RDMA", "cable"),
        ({"dev/infiniband/rdma_cm": None}, "1", "warning", "RDMA", "modprobe rdma_ucm"),
        ({f"{DRIVE}/numa_node": "1"}, "1", "warning", "NUMA", "[4-7]"),
        ({}, "[0,4]", "warning", "NUMA", "HUGENODE=1"),
        (RIVAL, "0x3", "problem", "cores", "[0,2-7]"),
        ({}, "0x101", "problem", "cores", "[0-7]"),
        (SIBLINGS, "0x3", "note", "cores", "one thread of each"),
    ],
)
def test_each_fault_is_found_and_comes_with_its_fix(doctor, changes, mask, level, check, fix):
    status, shown = doctor(changes, "--json", "-m", mask)
    [finding] = [f for f in json.loads(shown) if f["check"] == check and f["level"] != "ok"]
    assert finding["level"] == level and fix in finding["fix"]
    assert status == (level == "problem")


def test_another_processs_name_stays_text(doctor):
    assert r"nvmf_tgt\x1b (process 77) has reactors on 1 too." in doctor(RIVAL, "-m", "2")[1]


def test_a_running_daemon_is_checked_by_its_own_limits(start_daemon, capsys):
    daemon = start_daemon("vhost", "--lcores=0@0,1@0", prefix=["prlimit", "--nofile=500"])
    daemon.bdev_null_create(name="null", num_blocks=8, block_size=512)
    for name in "ab":
        daemon.vhost_create_blk_controller(ctrlr=name, dev_name="null", cpumask="0x1")
    main(["-s", str(daemon.socket_path), "doctor"])
    shown = capsys.readouterr().out
    assert "of 500 are in use" in shown and f"prlimit --pid {daemon.pid}" in shown
    assert "2 reactors share CPU 0" in shown
    assert "2 vhost controllers share core 0, and none may use 1" in shown
