"""The RDMA target and initiator against Linux's, over Soft-RoCE. One boot runs rdma_steps.py."""

import pytest

SCRIPT = """
modprobe nvme-core multipath=0
modprobe dummy numdummies=0
modprobe -a rdma_rxe rdma_ucm nvme-rdma nvme-tcp configfs nvmet-rdma brd
mount -t configfs none /sys/kernel/config
ulimit -l unlimited
PYTHONPATH=test python3 -B test/guest/rdma_steps.py
"""
STEPS = (
    "no device",
    "a listener's errors",
    "discovery",
    "fio with and without a shared receive queue",
    "TCP, IPv4 and IPv6 at once",
    "the bdev on Linux's target",
    "nvme_perf on both targets",
    "hosts that vanish leave nothing",
    "a device goes under load",
    "every device goes and comes back",
    "shutdown",
)


@pytest.fixture(scope="module")
def result(guest, build, size):
    if "PLX_CONFIG_RDMA 1" not in (build / "config.h").read_text():
        pytest.skip("built without RDMA")
    env = {"IO_MIB": size(4, 24), "CYCLES": size(4, 200)}
    flags = ("--memory", "2048", "--cpus", "2")
    return guest.run(SCRIPT, *flags, env=env, timeout=size(300, 1800), check=False)


@pytest.mark.parametrize("step", STEPS)
def test_step(result, step):
    assert f"passed: {step}\n" in result.stdout, str(result)
