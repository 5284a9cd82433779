"""Sharing over a transport that the tests' own host lacks: our initiator speaks it in between."""

from harness import nvme_command as nvme
from harness import nvme_sharing as sharing
from harness.daemon import Daemon
from harness.initiator import Initiator
from harness.nvmf_rig import Subsystem
from harness.tcp_target import noise
from harness.util import wait_for


def check_sharing_through(daemon: Daemon, gateway: Daemon, address: dict[str, str]) -> None:
    """Both daemons are new. `gateway` attaches to the other at `address`."""
    for trtype in ("TCP", address["trtype"]):
        daemon.nvmf_create_transport(trtype=trtype, max_queue_depth=32)
    subsystem, initiator = Subsystem(daemon, ana_reporting=True), Initiator(gateway)
    subsystem.add()
    subsystem.add_listener(listen_address=address)
    gateway.bdev_nvme_attach_controller(name="Nvme0", subnqn=subsystem.nqn, **address)
    old, new = noise(512, 1), noise(512, 2)

    def ana_state() -> str:
        return str(
            initiator.disks()["Nvme0n1"]["driver_specific"]["nvme"][0]["ns_data"]["ana_state"]
        )

    with initiator.queue() as far, subsystem.connect() as host:
        near = host.io_queue()
        near.check(nvme.write(0, old * 10))
        pairs = [half for lba in range(10) for half in sharing.fused(lba, old, new)]
        assert sharing.statuses(far, pairs) == [0] * 20
        assert sharing.statuses(far, pairs) == [sharing.MISCOMPARE, sharing.FAILED_FUSED] * 10
        assert near.check(nvme.read(0, 10)).data == new * 10
        # Only a pair that was passed on, rather than emulated, has this limit.
        assert sharing.statuses(far, sharing.fused(0, new * 2, old * 2)) == [0x14] * 2

        near.check(sharing.register(1))
        near.check(sharing.acquire(1, sharing.WRITE_EXCLUSIVE))
        assert far.execute(nvme.write(0, old)).status == sharing.CONFLICT
        assert sharing.CONFLICT in sharing.statuses(far, sharing.fused(0, new, old))
        assert far.check(nvme.read(0, 1)).data == new

        subsystem.listener_set_ana_state(listen_address=address, ana_state="non_optimized")
        wait_for(lambda: ana_state() == "non_optimized", "the ANA notice")
    initiator.detach_all()
