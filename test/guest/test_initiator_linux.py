"""The initiator against Linux's NVMe/TCP target, both inside one guest."""

import pytest

SCRIPT = """
modprobe -a configfs nvmet-tcp brd
mount -t configfs none /sys/kernel/config
PYTHONPATH=test python3 -B test/guest/initiator_steps.py
"""
STEPS = (
    "discovery",
    "data",
    "digests",
    "ANA",
    "a path dies and returns",
    "namespaces come, grow and go",
    "detach",
)


@pytest.fixture(scope="module")
def result(guest):
    return guest.run(SCRIPT, "--memory", "1536", check=False)


@pytest.mark.parametrize("step", STEPS)
def test_step(result, step):
    assert f"passed: {step}\n" in result.stdout, str(result)
