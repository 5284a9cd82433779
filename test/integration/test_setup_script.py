"""setup.sh's settings, through `status`, which changes nothing. test/guest/test_pcie.py binds."""

import os
import subprocess

import pytest

from harness import ROOT


def setup(*argv, **env):
    return subprocess.run(
        [ROOT / "scripts/setup.sh", *argv],
        env={"PATH": os.environ["PATH"], **env},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HUGEMEM", "2G"),
        ("NRHUGE", "-1"),
        ("HUGENODE", "0 1"),
        ("PCI_ALLOWED", "nvme0n1"),
        ("PCI_BLOCKED", "0000:60:00.8"),
        ("DRIVER_OVERRIDE", "igb_uio"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    done = setup("status", **{name: value})
    assert done.returncode == 1 and not done.stdout
    assert f"{name} " in done.stderr and f"'{value}'" in done.stderr


def test_a_stray_argument_is_refused():
    done = setup("status", "now")
    assert done.returncode == 1 and "not 'status now'" in done.stderr
