"""Runs each CUnit program in this folder as one test."""

import subprocess

import pytest

from harness import ROOT
from harness.util import DIE_WITH_PARENT, SANITIZER_ENV

PROGRAMS = sorted(source.stem for source in (ROOT / "test/unit").glob("*_test.c"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(build, name, tmp_path, size):
    if name.startswith("rdma_") and "PLX_CONFIG_RDMA 1" not in (build / "config.h").read_text():
        pytest.skip("built without RDMA")
    done = subprocess.run(
        [*DIE_WITH_PARENT, build / "test/unit" / name],
        cwd=tmp_path,
        env=SANITIZER_ENV | {"POLLUX_TEST_FULL": size("0", "1")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=size(300, 3600),
        check=False,
    )
    assert done.returncode == 0, done.stdout
