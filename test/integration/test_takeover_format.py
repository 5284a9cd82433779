"""Every release must take over from the samples in test/data, which are never changed.

A sample is what a daemon sent in the situation that `record_sample` sets up. Here the test stands
in for that daemon, with descriptors of its own. After raising the format, add a sample:

    PYTHONPATH=test python3 test/integration/test_takeover_format.py >test/data/handover-N.txt
"""

import contextlib
import mmap
import os
import re
import socket
import struct

import pytest

from harness import ROOT, Daemon, handover
from harness import nvme_command as nvme
from harness import virtio_blk as blk
from harness import virtio_scsi as scsi
from harness.guest_memory import GuestMemory, Region, SharedFile
from harness.nvme_tcp import Controller, Queue
from harness.tcp_target import NQN, noise
from harness.vhost_user import FrontEnd
from harness.virtqueue import SplitQueue

SAMPLES = sorted((ROOT / "test/data").glob("handover-*.txt"))
ROUNDS = {"plan": handover.PLAN, "sessions": handover.SESSIONS, "state": handover.STATE}
DISK_BYTES, HALF_WRITE, CUT, WRITE_CID, EVENT_CID = 65536, nvme.write(8, noise(512)), 200, 70, 71
SCSI_KEY, READ_KEYS = 0xABCDEF, struct.pack(">BB5xHx", 0x5E, 0, 16)


def record_sample(daemon):
    (daemon.dir / "file").write_bytes(bytes(DISK_BYTES))
    daemon.bdev_aio_create(name="file", filename="file", block_size=512)
    daemon.bdev_malloc_create(name="ram", num_blocks=DISK_BYTES // 512, block_size=512)
    daemon.bdev_set_qos_limit(name="file", rw_ios_per_sec=100_000)
    daemon.vhost_create_blk_controller(ctrlr="blk", dev_name="file")
    daemon.vhost_create_scsi_controller(ctrlr="scsi")
    daemon.vhost_scsi_controller_add_target(ctrlr="scsi", scsi_target_num=0, bdev_name="file")
    with FrontEnd(daemon.dir / "scsi") as vm:
        host = scsi.Host(vm)
        host.ready()
        host.run(struct.pack(">BBB2xIx", 0x5F, 0, 0, 24), [struct.pack(">QQ8x", 0, SCSI_KEY)])
    with Controller(daemon.export_tcp(NQN, "ram"), NQN) as host, FrontEnd(daemon.dir / "blk") as vm:
        vm.track_inflight()
        vm.start_queue()
        queue = host.io_queue()
        queue.check(nvme.write(0, bytes(1024)))
        queue.send(queue.capsule(HALF_WRITE, WRITE_CID)[1][:CUT])
        host.set_feature(0x0B, 1 << 8)
        host.admin.send(host.admin.capsule(nvme.async_event(), EVENT_CID)[1])
        host.identify(1)
        with daemon.connect() as peer:
            handover.send(peer, handover.HELLO, [("prepare_ms", 9000), ("pause_ms", 9000)], 99)
            sample = []
            for name in ROUNDS:
                sample.append((name, handover.receive(peer)[1]))
                if name != "state":
                    handover.send(peer, handover.READY, [])
            return sample


class Predecessor:
    """The old daemon of a sample, and its clients."""

    def __init__(self, stack, daemon, path, edit=lambda line: line):
        self.stack, self.daemon = stack, daemon
        # A socket's inode is the one thing that cannot be made again.
        lines = [edit(line) for line in path.read_text().splitlines() if '["inode"' not in line]
        # The rate limit's clock is from another boot, whose times may lie far ahead of this one's.
        lines = [re.sub(r'(?<="rw_ios_per_sec", "number", )\d+', "1", line) for line in lines]
        self.rounds = dict(handover.from_lines(lines))
        self.version = int(path.stem.split("-")[1])
        self.verdict, self.ram = self.memory(4), self.memory(DISK_BYTES)
        self.rpc = self.listen("rpc.sock")
        self.tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.region = stack.enter_context(contextlib.closing(Region(1 << 20, 256 << 20)))
        self.ring = SplitQueue(GuestMemory([self.region]), 0, 128, False)
        stack.callback(self.ring.close)
        os.set_blocking(self.ring.kick_fd, False)
        self.queues = []
        for name, record in self.rounds.items():
            for where, descriptor in handover.descriptors(record, name):
                descriptor.fd = self.provide(where)
        self.tcp.setblocking(False)

    def memory(self, size):
        return self.stack.enter_context(contextlib.closing(SharedFile(size)))

    def listen(self, name):
        listener = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(self.daemon.dir / name))
        listener.listen()
        return listener

    def connection(self):
        self.queues.append(self.stack.enter_context(Queue(self.tcp.getsockname()[1])))
        return self.stack.enter_context(self.tcp.accept()[0]).fileno()

    def provide(self, where):
        makers = {
            "/verdict": lambda: self.verdict.fd,
            "/rpc/listener": self.rpc.fileno,
            "/rpc/lock": lambda: self.memory(1).fd,
            "/driver/memory": lambda: self.ram.fd,
            "/driver/file": lambda: self.memory(DISK_BYTES).fd,
            "/transport/listener": self.tcp.fileno,
            "/transport/socket": self.connection,
            "/blk/listener": lambda: self.listen("blk").fileno(),
            "/scsi/listener": lambda: self.listen("scsi").fileno(),
            "/region/file": lambda: self.region.fd,
            "/inflight/file": lambda: self.memory(mmap.PAGESIZE * 16).fd,
            "/ring/kick": lambda: self.ring.kick_fd,
            "/ring/call": lambda: self.ring.call_fd,
            "/ring/error": lambda: self.ring.error_fd,
        }
        for ending, make in makers.items():
            if where.endswith(ending):
                return make()
        assert where.endswith(("/session/socket", "/session/backend", "/client/socket")), where
        theirs, _ours = map(self.stack.enter_context, socket.socketpair())
        return theirs.fileno()

    def hand_over(self, version=None):
        """Returns the new daemon's last message."""
        self.daemon.argv.append("--takeover")
        self.daemon.start(wait=False)
        self.rpc.settimeout(60)
        with self.rpc.accept()[0] as peer:
            assert handover.receive(peer)[0] == handover.HELLO
            for name, kind in ROUNDS.items():
                with contextlib.suppress(BrokenPipeError):
                    handover.send(peer, kind, self.rounds[name], version or self.version)
                answer, record = handover.receive(peer)
                if answer != handover.READY:
                    break
        return answer, dict(record)


@pytest.fixture
def predecessor(build):
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(build / "bin/pollux_tgt"))
        yield lambda *args: Predecessor(stack, daemon, *args)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_sample_is_taken_over_and_served(predecessor, path):
    old = predecessor(path)
    old.ram.data[:512] = noise(512, 1)
    assert old.hand_over() == (handover.COMMITTED, {}), old.daemon.log
    assert old.verdict.data[:] == struct.pack("<I", 1)
    daemon, (admin, queue) = old.daemon, old.queues

    queue.send(queue.capsule(HALF_WRITE, WRITE_CID)[1][CUT:])
    assert queue.wait(WRITE_CID).status == 0
    assert old.ram.data[4096:4608] == HALF_WRITE.data
    assert queue.check(nvme.read(0, 1)).data == noise(512, 1)
    assert daemon.bdev_get_iostat(name="ram")["bdevs"][0]["bytes_written"] == 1024 + 512
    admin.capsule(nvme.async_event(), EVENT_CID)
    daemon.nvmf_subsystem_remove_ns(nqn=NQN, nsid=1)
    assert admin.wait(EVENT_CID).result & 0xFFFFFF == 0x040002

    disk = blk.Disk(old.ring)
    disk.write(3, b"v" * 512)
    assert disk.read(3, 512) == b"v" * 512
    assert daemon.bdev_get_bdevs(name="file")[0]["assigned_rate_limits"]["rw_ios_per_sec"]
    with FrontEnd(daemon.dir / "scsi") as vm:
        host = scsi.Host(vm)
        host.ready()
        assert host.run(READ_KEYS, into=[16]).data == struct.pack(">IIQ", 1, 8, SCSI_KEY)


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ('["bdev", "number", 1]', '["bdev", "number", 99]', "writes version 99 of 'bdev'"),
        ('["csts",', '["novelty",', "controller/novelty' has no place in the new daemon"),
        ('["stage", "number", 3]', '["stage", "number", 9]', "transport/input' makes no sense"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(predecessor, before, after, complaint):
    old = predecessor(SAMPLES[0], lambda line: line.replace(before, after))
    answer, record = old.hand_over()
    assert answer == handover.FAILURE and complaint in record["hint"].decode()
    assert old.daemon.wait() == 1
    assert old.verdict.data[:] == bytes(4)
    assert not any(queue.has_input() for queue in old.queues)
    assert {"rpc.sock", "blk", "scsi"} <= set(os.listdir(old.daemon.dir))


def test_a_later_format_is_refused(predecessor):
    old = predecessor(SAMPLES[0])
    assert b"writes handover format 1000" in old.hand_over(1000)[1]["hint"]
    assert old.daemon.wait() == 1


def test_the_newest_sample_is_of_the_present_format_and_a_bad_peer_does_no_harm(pollux_tgt):
    hello = [("prepare_ms", 9000), ("pause_ms", 9000)]
    with pollux_tgt.no_leaks():
        with pollux_tgt.connect() as peer:
            handover.send(peer, handover.HELLO, hello, 99)
            version = handover.HEADER.unpack(peer.recv(handover.HEADER.size))[1]
            assert ROOT / f"test/data/handover-{version}.txt" in SAMPLES
        for kind, body in [(handover.HELLO, b"\x04unfinished"), (handover.READY, b"\0")]:
            with pollux_tgt.connect() as peer:
                handover.send_bytes(peer, kind, body, [])
                assert handover.receive(peer)[0] == handover.FAILURE
        with pollux_tgt.connect() as peer:
            handover.send(peer, handover.HELLO, hello)
            for answer in (handover.READY, handover.READY, handover.COMMITTED):
                handover.receive(peer)
                handover.send(peer, answer, [])
            assert b"without committing" in dict(handover.receive(peer)[1])["hint"]


if __name__ == "__main__":
    with Daemon(ROOT / "build/bin/pollux_tgt").start() as recorded:
        print(*handover.to_lines(record_sample(recorded)), sep="\n")
