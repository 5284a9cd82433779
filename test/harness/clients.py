"""Runs the command-line clients against a daemon."""

import subprocess
import sys
from pathlib import Path

from harness.rpc import RpcClient
from harness.util import ROOT

RPC_PY = (sys.executable, ROOT / "scripts" / "rpc.py")
SPDK_RPC = (sys.executable, "-m", "spdk.spdk_rpc")


def run_client(
    daemon: RpcClient,
    *words: str | Path,
    stdin: str = "",
    client: tuple[str | Path, ...] = RPC_PY,
) -> subprocess.CompletedProcess[str]:
    command = [*client, "-s", daemon.socket_path, *words]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
