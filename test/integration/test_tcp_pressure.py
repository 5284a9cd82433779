"""Hosts that are slow, greedy or gone, and a daemon that is short of buffers or descriptors."""

import contextlib
import os
import resource

import pytest

from harness import nvme_command as nvme
from harness import wait_for
from harness.nvme_pdu import Connection, Type, icreq
from harness.tcp_target import DELAYED, NQN, RAM, TcpTarget, check_round_trip, noise, two_cores

KIB, DEPTH = 1024, 127
LARGE_BLOCKS = 256


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def stalled_reader(controller, nsid=RAM):
    """A queue that has asked for 16 MiB, far more than its socket holds, and read none of it."""
    queue = controller.io_queue(DEPTH + 1, receive_buffer=64 * KIB)
    cids = queue.submit_all([nvme.read(0, LARGE_BLOCKS, nsid)] * DEPTH)
    assert queue.has_input(30)
    return queue, cids


@pytest.mark.parametrize("digests", [False, True])
@pytest.mark.parametrize("nsid", [RAM, DELAYED], ids=["ram", "delayed"])
def test_a_stalled_reader_blocks_no_writer_and_gets_whole_blocks(nvmf_tgt, nsid, digests):
    """On one core: on two, a read may run at the same moment as the write, and mix with it."""
    target, old, new = TcpTarget(nvmf_tgt), b"o" * 512, b"n" * 512
    with nvmf_tgt.no_leaks(), target.connect(hdgst=digests, ddgst=digests) as controller:
        writer = controller.io_queue()
        writer.check(nvme.write(0, old * LARGE_BLOCKS, nsid))
        reader, cids = stalled_reader(controller, nsid)
        # This read is answered before the write is sent, so it must not see it.
        first = reader.wait(cids[0])
        writer.check(nvme.write(0, new * LARGE_BLOCKS, nsid))
        assert first.data == old * LARGE_BLOCKS
        for cid in cids[1:]:
            data = reader.wait(cid).data
            blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
            assert len(blocks) == LARGE_BLOCKS and set(blocks) <= {old, new}


def test_a_stalled_reader_does_not_pin_its_disk(nvmf_tgt):
    target, data = TcpTarget(nvmf_tgt), noise(LARGE_BLOCKS * 512)
    with nvmf_tgt.no_leaks(), target.connect() as controller:
        controller.io_queue().check(nvme.write(0, data))
        reader, cids = stalled_reader(controller)
        nvmf_tgt.bdev_malloc_delete(name="ram")
        answers = [reader.wait(cid) for cid in cids]
        assert answers[0].status == 0
        assert all(answer.status or answer.data == data for answer in answers)


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_a_host_vanishes_with_commands_at_every_stage(tcp_target, ending, size):
    commands = [
        nvme.read(0, LARGE_BLOCKS, RAM),
        nvme.read(0, LARGE_BLOCKS, DELAYED),
        nvme.write(0, bytes(4 * KIB), DELAYED),
        nvme.write(0, bytes(64 * KIB), DELAYED),
    ]
    for steps in range(0, size(60, 120), size(6, 1)):
        with tcp_target.connect() as controller:
            queue = controller.io_queue(DEPTH + 1)
            queue.submit_all(commands * 30)
            for _ in range(steps):
                queue.step()
            getattr(controller.admin if steps % 4 else queue, ending)()


def busy_controller(target, stack):
    """A controller with answers that it has not read, and a write whose data it withholds."""
    controller = stack.enter_context(target.connect())
    stalled_reader(controller, DELAYED)
    writer = controller.io_queue()
    writer.submit(nvme.write(0, bytes(64 * KIB)))
    assert writer.receive().type == Type.R2T
    return controller


TEARDOWNS = {
    "subsystem": lambda target: target.daemon.nvmf_delete_subsystem(nqn=NQN),
    "listener": lambda target: target.daemon.nvmf_subsystem_remove_listener(
        nqn=NQN,
        listen_address={"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": str(target.port)},
    ),
    "daemon": lambda target: target.daemon.stop(),
}


@pytest.mark.parametrize("what", TEARDOWNS)
def test_teardown_does_not_wait_for_a_stuck_host(start_daemon, stack, what):
    target = TcpTarget(start_daemon("nvmf_tgt", *two_cores()))
    with contextlib.nullcontext() if what == "daemon" else target.daemon.no_leaks():
        controller = busy_controller(target, stack)
        TEARDOWNS[what](target)
        for queue in controller.queues:
            assert queue.wait_closed() is None


def test_losing_the_admin_queue_ends_stuck_io_queues(tcp_target, stack):
    with tcp_target.daemon.no_leaks():
        controller = busy_controller(tcp_target, stack)
        controller.admin.close()
    for queue in controller.queues[1:]:
        assert queue.wait_closed() is None


@pytest.fixture
def starved(start_daemon):
    """A target with few buffers, and a disk that takes 20 ms."""
    return TcpTarget(start_daemon("nvmf_tgt", "--mem-size=32"), delay_us=20_000)


def wait_until_buffers_run_out(daemon):
    """What is left then is in the reserves, which are most of so small a budget."""

    def have_run_out():
        (stats,) = daemon.iobuf_get_stats()
        return stats["in_use_bytes"] >= stats["total_bytes"] / 4

    wait_for(have_run_out, "the buffers to run out")


def set_write_latency(daemon, microseconds):
    for kind in ("avg_write", "p99_write"):
        daemon.bdev_delay_update_latency(
            delay_bdev_name="delayed", latency_type=kind, latency_us=microseconds
        )


@pytest.mark.parametrize("length", [4 * KIB, 16 * KIB], ids=["capsule", "solicited"])
def test_thousands_of_writes_wait_on_a_slow_disk(starved, length):
    """Data in a capsule arrives unasked, so only a disk that holds on to it uses the buffers up."""
    set_write_latency(starved.daemon, 1_000_000 if length == 4 * KIB else 20_000)
    blocks = length // 512
    writes = [nvme.write(i * blocks, noise(length, i), DELAYED) for i in range(DEPTH)]
    with starved.unharmed(), starved.connect() as greedy:
        waiting = {q: q.submit_all(writes) for q in [greedy.io_queue(DEPTH + 1) for _ in range(20)]}
        wait_until_buffers_run_out(starved.daemon)
        with starved.connect() as newcomer:
            witness = newcomer.io_queue()
            check_round_trip(witness, 128 * KIB)
            while busy := [queue for queue in waiting if queue.in_flight]:
                for queue in wait_for(lambda: [q for q in busy if q.has_input()], "progress"):
                    while queue.has_input():
                        queue.step()
            assert not any(q.wait(cid).status for q, cids in waiting.items() for cid in cids)
            reads = (nvme.read(i * blocks, blocks, DELAYED) for i in range(DEPTH))
            stored = [done.data for done in witness.execute_all(reads)]
            assert stored == [write.data for write in writes]


@pytest.mark.parametrize("hoard", ["unanswered r2t", "unread data"])
def test_hosts_that_hoard_buffers_starve_no_one(starved, hoard):
    with starved.unharmed(), starved.connect(ddgst=True) as hoarder:
        for _ in range(8):
            if hoard == "unread data":
                stalled_reader(hoarder)
            else:
                hoarder.io_queue(DEPTH + 1).submit_all([nvme.write(0, bytes(128 * KIB))] * DEPTH)
        wait_until_buffers_run_out(starved.daemon)
        hoarder.admin.check(nvme.keep_alive())
        with starved.connect() as newcomer:
            check_round_trip(newcomer.io_queue(), 128 * KIB, DELAYED)


def test_a_command_that_waits_for_a_buffer_can_be_aborted(starved):
    aborted_by_request = 0x07
    with starved.unharmed(), starved.connect() as controller:
        queue = controller.io_queue(DEPTH + 1)
        cids = queue.submit_all([nvme.write(0, bytes(128 * KIB))] * DEPTH)
        wait_for(lambda: controller.admin.check(nvme.abort(queue.qid, cids[-1])).result & 1 == 0)
        assert [queue.wait(cid).status for cid in cids] == [0] * (DEPTH - 1) + [aborted_by_request]


def test_connections_past_the_descriptor_limit_wait_their_turn(nvmf_tgt, stack):
    target = TcpTarget(nvmf_tgt)
    with target.unharmed(), target.connect() as controller:
        queue = controller.io_queue()
        limit = max(map(int, os.listdir(f"/proc/{nvmf_tgt.pid}/fd"))) + 8
        before = resource.prlimit(nvmf_tgt.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(nvmf_tgt.pid, resource.RLIMIT_NOFILE, (limit, before[1]))
        *earlier, last = (stack.enter_context(Connection(target.port)) for _ in range(limit))
        last.send(icreq())
        nvmf_tgt.wait_for_log("cannot accept.*Too many open files")
        check_round_trip(queue)
        for connection in earlier:
            connection.close()
        assert last.receive().type == Type.ICRESP
        last.close()
        resource.prlimit(nvmf_tgt.pid, resource.RLIMIT_NOFILE, before)
