"""Runs things in a Linux guest, through test/tools/guest."""

import json
import shlex
import shutil
import tempfile
from pathlib import Path

from .results import Results
from .setup import ROOT, CannotRunError, Setup, run

GUEST_ADDRESS = "10.0.2.15"


def boot(setup: Setup, script: str, *flags: object) -> str:
    """The guest has no network beyond itself."""
    if not shutil.which("qemu-system-x86_64"):
        raise CannotRunError("QEMU is missing: run scripts/pkgdep.sh --guest")
    tool, timeout = ROOT / "test/tools/guest", setup.rounds * (900 + 100 * setup.seconds)
    return run(tool, f"--timeout={timeout:.0f}", "--memory=3072", *flags, f"set -e\n{script}")


def repeat_in_guest(setup: Setup, results: Results) -> None:
    """Runs the experiment in a guest, which has Soft-RoCE and a kernel that it may change."""
    results.progress("running it in an emulated guest")
    folder = Path(tempfile.mkdtemp(dir=setup.scratch))
    argv = [ROOT / "scripts/bench.py", results.name, "--output", folder, "--build", setup.build]
    argv += ["--host-kernel", "--rdma-address", GUEST_ADDRESS, *["--quick"] * setup.is_quick]
    argv += ["--seconds", str(max(setup.seconds, 1)), "--rounds", str(setup.rounds)]
    argv += [f"--peer={label}={path}" for label, path in list(setup.daemons.items())[1:]]
    script = f"""
        modprobe -a rdma_rxe rdma_ucm
        rdma link add rxe0 type rxe netdev eth0
        ulimit -l unlimited
        {shlex.join(map(str, argv))}
    """
    shown = [f"--share-ro={path}" for path in (ROOT, setup.build, *setup.daemons.values())]
    boot(setup, script, "--cpus=2", f"--share={folder}", *shown)
    results.add_emulated(json.loads((folder / "results.json").read_text())["experiments"][0])
