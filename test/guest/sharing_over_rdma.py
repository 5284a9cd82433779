"""Runs in the guest, which has a software RDMA device on its own address."""

import os
from pathlib import Path

from harness import Daemon
from harness.sharing_gateway import check_sharing_through

ADDRESS = {"trtype": "RDMA", "adrfam": "IPv4", "traddr": "10.0.2.15", "trsvcid": "4420"}

if __name__ == "__main__":
    program = Path(os.environ["BUILD"], "bin/nvmf_tgt")
    with Daemon(program, "-s", "64") as daemon, Daemon(program, "-s", "64") as gateway:
        check_sharing_through(daemon.start(), gateway.start(), ADDRESS)
    print("passed")
