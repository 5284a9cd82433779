"""Runs in the guest, for test/bench/rdma_compare: nvme_perf on each target's RAM disk in turn."""

import statistics
import sys

from soft_roce import (
    ADDRESSES,
    add_device,
    export,
    export_from_linux,
    make_interfaces,
    perf,
    started_target,
    trid,
    where,
)

NQN = "nqn.2016-06.io.spdk:compare"
POLLUX, LINUX = where(ADDRESSES[0]), where(ADDRESSES[0], 4421)


def rate(address: dict[str, str], pattern: str) -> float:
    flags = ("-c", "0x2", "-q", "32", "-o", "4k", "-w", pattern, "-t", "2")
    return float(perf(trid(address, NQN), *flags)["iops"])


def main() -> None:
    make_interfaces()
    add_device(0)
    export_from_linux(NQN, "/dev/ram0", LINUX)
    with started_target() as daemon:
        daemon.nvmf_create_transport(trtype="RDMA")
        daemon.bdev_malloc_create(name="disk", num_blocks=32768, block_size=512)
        export(daemon, NQN, "disk", POLLUX)
        for pattern in ("randread", "randwrite"):
            rounds = [
                (rate(POLLUX, pattern), rate(LINUX, pattern)) for _ in range(int(sys.argv[1]))
            ]
            ratio = statistics.median(ours / theirs for ours, theirs in rounds)
            rates = ", ".join(f"{ours:.0f}/{theirs:.0f}" for ours, theirs in rounds)
            print(f"{pattern}: {ratio:.2f} times nvmet-rdma, emulated (IOPS: {rates})", flush=True)


if __name__ == "__main__":
    main()
