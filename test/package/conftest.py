"""What the tests of installing share."""

import os
import subprocess

import pytest

from harness import ROOT


@pytest.fixture(scope="session")
def make(build):
    def run(*arguments):
        argv = ["make", "-s", f"BUILD={os.path.relpath(build, ROOT)}", *arguments]
        # Another test file may be making the same manual pages.
        subprocess.run(["flock", build / "config.mk", *argv], cwd=ROOT, check=True)

    return run
