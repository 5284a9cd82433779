"""Fused Compare and Write, and Copy."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness import nvme_command as nvme
from harness import nvme_sharing as sharing
from harness import nvmf_rig as rig
from harness.initiator import Initiator
from harness.nvme_command import field
from harness.nvme_sharing import FAILED_FUSED, MISCOMPARE, MISSING_FUSED, fused, statuses
from harness.nvmf_rig import Subsystem, refusal
from harness.sharing_gateway import check_sharing_through
from harness.tcp_target import DELAYED, DISK_BLOCKS, NQN, RAM, TcpTarget, noise, two_cores
from harness.util import wait_for

OLD, NEW = noise(512, 1), noise(512, 2)
on_both_disks = pytest.mark.parametrize("nsid", [RAM, DELAYED])


@pytest.fixture(scope="module")
def target(start_module_daemon):
    return TcpTarget(start_module_daemon("nvmf_tgt", *two_cores()))


@pytest.fixture
def host(target):
    with target.daemon.no_leaks(), target.connect() as host:
        yield host


@pytest.fixture
def queue(host):
    queue = host.io_queue()
    queue.check(nvme.write(0, OLD))
    return queue


def block_0(queue):
    return queue.check(nvme.read(0, 1)).data


@on_both_disks
@pytest.mark.parametrize("length", [512, 128 * 1024])
def test_it_writes_only_what_compares_equal(host, queue, nsid, length):
    old, new = noise(length, 3), noise(length, 4)
    assert field(host.identify(1), 522, 2) == 1
    queue.check(nvme.write(9, old, nsid))
    wrong = old[:-1] + bytes([old[-1] ^ 1])
    assert statuses(queue, fused(9, wrong, new, nsid)) == [MISCOMPARE, FAILED_FUSED]
    assert queue.check(nvme.read(9, length // 512, nsid)).data == old
    assert statuses(queue, fused(9, old, new, nsid)) == [0, 0]
    assert queue.check(nvme.read(9, length // 512, nsid)).data == new


@pytest.mark.parametrize("late", [0, 1], ids=["compare", "write"])
def test_halves_pair_by_arrival_whenever_their_data_comes(queue, late):
    first, second = fused(0, OLD, NEW), fused(1, NEW, OLD)
    first[late].in_capsule = False
    queue.check(nvme.write(1, NEW))
    cids = queue.submit_all(first)
    request = queue.receive()
    # Meanwhile other commands, and a whole other pair, go by.
    assert statuses(queue, [nvme.flush(), *second]) == [0, 0, 0]
    assert block_0(queue) == OLD and not queue.completed
    queue.handle(request)
    assert [queue.wait(cid).status for cid in cids] == [0, 0]
    assert queue.check(nvme.read(0, 2)).data == NEW + OLD


def test_a_broken_pair_writes_nothing(host, queue):
    compare, write = fused(0, OLD, NEW)
    bad, beyond = rig.INVALID_FIELD, {"cdw10": DISK_BLOCKS}
    short = {"sgl": nvme.descriptor(8, 0x01)}
    for commands, expected in (
        ([write], [MISSING_FUSED]),
        ([compare, nvme.read(0, 1), write], [MISSING_FUSED, 0, MISSING_FUSED]),
        ([replace(compare, in_capsule=False), nvme.flush()], [MISSING_FUSED, 0]),
        ([compare, *fused(0, OLD, OLD)], [MISSING_FUSED, 0, 0]),
        ([compare, replace(write, cdw10=1)], [bad, bad]),
        ([compare, replace(write, nsid=DELAYED)], [bad, bad]),
        ([compare, fused(0, OLD * 2, NEW * 2)[1]], [bad, bad]),
        ([compare, replace(compare, flags=0x42)], [bad, bad]),
        ([replace(write, flags=0x41), write], [bad, FAILED_FUSED]),
        ([replace(write, flags=0x43)], [bad]),
        ([replace(compare, **beyond), replace(write, **beyond)], [rig.OUT_OF_RANGE, FAILED_FUSED]),
        ([replace(compare, **short), write], [0xF, FAILED_FUSED]),
        ([compare, replace(write, **short)], [FAILED_FUSED, 0xF]),
    ):
        assert statuses(queue, commands) == expected
        assert block_0(queue) == OLD
    assert refusal(host.admin, replace(nvme.keep_alive(), flags=0x41)) == bad


def test_a_waiting_half_can_be_aborted_or_abandoned(target, host, queue):
    def wait_until_parked():
        groups = target.daemon.nvmf_get_stats
        wait_for(lambda: any(group["pending_bdev_io"] for group in groups()["poll_groups"]))

    compare, write = fused(0, OLD, NEW)
    cid = queue.submit(compare)
    wait_until_parked()
    assert host.admin.check(nvme.abort(queue.qid, cid)).result == 0
    assert queue.wait(cid).status == rig.ABORTED
    assert queue.execute(write).status == FAILED_FUSED
    assert block_0(queue) == OLD
    queue.submit(compare)
    wait_until_parked()


def count_up(queues, rounds, nsid=1):
    """Each queue adds to a counter in block 0; returns the value that it then has."""

    def add(queue):
        for _ in range(rounds):
            while True:
                old = queue.check(nvme.read(0, 1, nsid)).data
                new = (field(old, 0, 8) + 1).to_bytes(512, "little")
                outcome = statuses(queue, fused(0, old, new, nsid))
                if outcome == [0, 0]:
                    break
                assert outcome == [MISCOMPARE, FAILED_FUSED]

    queues[0].check(nvme.write(0, bytes(512), nsid))
    with ThreadPoolExecutor(len(queues)) as pool:
        list(pool.map(add, queues))
    return field(queues[0].check(nvme.read(0, 1, nsid)).data, 0, 8)


@on_both_disks
def test_no_update_is_lost_between_cores(host, nsid, size):
    rounds = size(15, 1000)
    assert count_up([host.io_queue() for _ in range(4)], rounds, nsid) == 4 * rounds


def test_it_stays_atomic_through_our_initiator(target, start_daemon, size):
    """Two gateways to one namespace, with so few command slots that pairs must wait for them."""
    rounds, remote = size(15, 500), TcpTarget(start_daemon("nvmf_tgt"), max_queue_depth=4)
    initiator = Initiator(target.daemon)
    with contextlib.ExitStack() as stack:
        queues = []
        for name in ("A", "B"):
            initiator.attach(remote.port, name=name, subnqn=NQN)
            front = stack.enter_context(initiator.host(f"{name}n{DELAYED}"))
            queues += [front.io_queue(entries=128), front.io_queue()]
        assert count_up(queues, rounds) == 4 * rounds
        assert statuses(queues[0], fused(0, OLD * 2, NEW * 2)) == [0x14, 0x14]

        queues[0].check(nvme.write(0, OLD * 40))
        crowd = [each for lba in range(40) for each in (*fused(lba, OLD, NEW), nvme.read(99, 1))]
        assert statuses(queues[0], crowd) == [0] * 120
        assert queues[3].check(nvme.read(0, 40)).data == NEW * 40
    initiator.detach_all()


def test_pairs_reservations_and_ana_work_over_vfio_user(nvmf_tgt, start_daemon):
    address = {"trtype": "VFIOUSER", "traddr": str(nvmf_tgt.dir)}
    check_sharing_through(nvmf_tgt, start_daemon("nvmf_tgt"), address)


def test_a_transport_can_withhold_them(start_daemon):
    daemon = start_daemon("nvmf_tgt")
    daemon.nvmf_create_transport(
        trtype="TCP", masked_fuses=["fcws"], masked_oncs=["reservs", "nvmcpys"]
    )
    subsystem = Subsystem(daemon)
    subsystem.add()
    with subsystem.connect() as host:
        queue, controller, namespace = host.io_queue(), host.identify(1), host.identify(0, 1)
        assert (field(controller, 520, 4), namespace[31], field(namespace, 74, 7)) == (0x1D, 0, 0)
        assert statuses(queue, fused(0, OLD, NEW)) == [rig.INVALID_FIELD] * 2
        for command in (sharing.register(1), sharing.report(), sharing.copy(1, [(0, 1)])):
            assert refusal(queue, command) == rig.INVALID_OPCODE


# ---- Copy ----


@on_both_disks
def test_copy_gathers_its_ranges(queue, nsid):
    chance, source = random.Random(nsid), noise(1024 * 512, 5)
    queue.execute_all(
        nvme.write(at // 512, source[at:][:65536], nsid) for at in range(0, 1 << 19, 65536)
    )
    for ranges in (
        [(3, 1)],
        [(1, 700), (0, 257)],
        [(chance.randrange(1000), 3) for _ in range(256)],
    ):
        wanted = b"".join(source[512 * first :][: 512 * count] for first, count in ranges)
        queue.check(nvme.write_zeroes(1024, 1024, nsid))
        queue.check(sharing.copy(1024, ranges, nsid))
        reads = queue.execute_all(nvme.read(lba, 256, nsid) for lba in range(1024, 2048, 256))
        assert b"".join(read.data for read in reads) == wanted.ljust(1 << 19, b"\0")


def test_a_bad_copy_writes_nothing(host, queue):
    namespace = host.identify(0, 1)
    assert [field(namespace, *at) for at in ((74, 2), (76, 4), (80, 1))] == [65535, 65536, 255]
    for command, expected in (
        (sharing.copy(0, [(8, 1), (DISK_BLOCKS, 1)]), rig.OUT_OF_RANGE),
        (sharing.copy(0, [(8, 1), (2**64 - 1, 2)]), rig.OUT_OF_RANGE),
        (sharing.copy(DISK_BLOCKS - 1, [(8, 2)]), rig.OUT_OF_RANGE),
        (sharing.copy(0, [(8, 1), (1, 1)]), 0x187),
        (sharing.copy(0, [(8, 65536)]), 0x183),
        (sharing.copy(0, [(8, 1000)] * 66), 0x183),
        (replace(sharing.copy(0, [(8, 1)]), cdw12=0x100), rig.INVALID_FIELD),
    ):
        assert refusal(queue, command) == expected
    assert block_0(queue) == OLD


def test_a_copy_ends_with_its_disks_error_or_its_connection(target):
    daemon = target.daemon
    with daemon.no_leaks():
        subsystem = Subsystem(daemon)
        disk = subsystem.add_faulty()
        with subsystem.connect() as host:
            queue = host.io_queue()
            daemon.bdev_error_inject_error(name=disk, io_type="read", error_type="failure")
            assert queue.execute(sharing.copy(0, [(8, 1)])).status == rig.INTERNAL_ERROR
            daemon.bdev_error_inject_error(name=disk, io_type="write", error_type="failure")
            assert statuses(queue, fused(0, bytes(512), NEW)) == [rig.INTERNAL_ERROR] * 2
            queue.submit_all([sharing.copy(0, [(1024, 1024)])] * 30)
        daemon.nvmf_delete_subsystem(nqn=subsystem.nqn)
        daemon.bdev_malloc_delete(name=disk.removeprefix("EE_"))


def test_more_copies_than_there_are_buffers_all_end(start_daemon):
    target = TcpTarget(start_daemon("nvmf_tgt", "-s", "32"), delay_us=2000)
    with target.daemon.no_leaks(), target.connect() as host:
        queues, data = [host.io_queue(entries=128) for _ in range(4)], noise(32 * 512, 6)
        queues[0].check(nvme.write(0, data, DELAYED))
        places = iter(range(32, DISK_BLOCKS, 32))
        copies = [
            [sharing.copy(next(places), [(0, 32)], DELAYED) for _ in range(120)] for _ in queues
        ]
        sent = [(queue, queue.submit_all(each)) for queue, each in zip(queues, copies, strict=True)]
        assert not any(queue.wait(cid).status for queue, cids in sent for cid in cids)
        reads = queues[0].execute_all(nvme.read(32 + 256 * i, 256, DELAYED) for i in range(60))
        assert b"".join(read.data for read in reads) == data * 480
