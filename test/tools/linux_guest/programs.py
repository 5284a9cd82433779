"""Finds and runs the host's programs."""

import os
import shutil
import subprocess
from pathlib import Path

SEARCH_PATH = os.environ.get("PATH", "") + ":/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"


class GuestError(Exception):
    """The guest could not be run; the command in it is not at fault."""


def find(name: str) -> str:
    path = shutil.which(name, path=SEARCH_PATH)
    if not path:
        raise GuestError(f"{name} not found; run scripts/pkgdep.sh --test")
    return path


def output(program: str, *args: str | Path, cwd: Path | None = None) -> str:
    argv = [find(program), *map(str, args)]
    result = subprocess.run(argv, cwd=cwd, text=True, capture_output=True, check=False)
    if result.returncode:
        raise GuestError(f"{' '.join(argv)} failed:\n{result.stderr}")
    return result.stdout
