"""Data crosses NVMe/TCP intact, however a correct host frames it."""

import contextlib
import dataclasses
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import nvme_command as nvme
from harness import unavailable
from harness.nvme_pdu import SUCCESS, TRANSFER, Type, icreq
from harness.nvme_tcp import Controller, Queue
from harness.tcp_target import DELAYED, NQN, RAM, TcpTarget, check_round_trip, noise

KIB = 1024
DIGESTS = {
    "plain": {},
    "header": {"hdgst": True},
    "data": {"ddgst": True},
    "both": {"hdgst": True, "ddgst": True},
}
each_digest = pytest.mark.parametrize("digests", DIGESTS.values(), ids=DIGESTS)
each_disk = pytest.mark.parametrize("nsid", [RAM, DELAYED], ids=["ram", "delayed"])


def pdus_answering(queue, command):
    cid, pdus = queue.submit(command), []
    while cid not in queue.completed:
        pdus.append(queue.receive())
        queue.handle(pdus[-1])
    assert queue.wait(cid).status == 0
    return pdus


@each_digest
@each_disk
def test_every_size_comes_back(tcp_target, digests, nsid):
    with tcp_target.connect(**digests) as controller:
        queue = controller.io_queue()
        for length in (512, 3584, 4096, 4608, 32 * KIB - 512, 32 * KIB, 128 * KIB):
            check_round_trip(queue, length, nsid, lba=3)


def test_only_data_outside_the_capsule_is_asked_for(tcp_target):
    with tcp_target.connect() as controller:
        queue = controller.io_queue()
        assert queue.in_capsule_bytes == 4096
        write = nvme.write(0, noise(4096))
        assert [pdu.type for pdu in pdus_answering(queue, write)] == [Type.RESPONSE]
        r2t, _ = pdus_answering(queue, dataclasses.replace(write, in_capsule=False))
        assert (r2t.type, TRANSFER.unpack(r2t.specific)[2:]) == (Type.R2T, (0, 4096))


@each_disk
def test_data_may_start_anywhere_in_the_capsule(tcp_target, nsid):
    data = noise(1024, nsid)
    write = nvme.write(0, data, nsid)
    write.data, write.sgl = noise(48) + data + noise(16), nvme.descriptor(1024, 0x01, 48)
    with tcp_target.connect() as controller:
        queue = controller.io_queue()
        queue.check(write)
        assert queue.check(nvme.read(0, 2, nsid)).data == data


@each_digest
@pytest.mark.parametrize("piece_bytes", [516, 4096, 40 * KIB])
def test_a_write_may_come_in_many_pdus(tcp_target, digests, piece_bytes):
    with tcp_target.connect(**digests) as controller:
        queue = controller.io_queue()
        queue.h2c_piece_bytes = piece_bytes
        check_round_trip(queue, 128 * KIB)


def test_the_data_of_several_writes_may_be_interleaved(tcp_target):
    payloads = [noise(64 * KIB, seed) for seed in range(4)]
    with tcp_target.connect() as controller:
        queue = controller.io_queue()
        cids = queue.submit_all(nvme.write(128 * i, data) for i, data in enumerate(payloads))
        tags = dict(TRANSFER.unpack(queue.receive().specific)[:2] for _ in cids)
        for start, stop in ((0, 512), (512, 48 * KIB), (48 * KIB, 64 * KIB)):
            for cid, data in reversed(list(zip(cids, payloads, strict=True))):
                queue.send(
                    queue.h2c_data(cid, tags[cid], start, data[start:stop], stop == len(data))
                )
        assert [queue.wait(cid).status for cid in cids] == [0] * 4
        assert [queue.check(nvme.read(128 * i, 128)).data for i in range(4)] == payloads


@each_digest
@pytest.mark.parametrize("hpda", [1, 6, 31])
def test_data_is_aligned_as_the_host_asks(tcp_target, digests, hpda):
    """The harness checks the offset and the padding of each PDU."""
    with tcp_target.connect(hpda=hpda, **digests) as controller:
        check_round_trip(controller.io_queue())


@each_digest
def test_a_host_may_pad_before_its_data(tcp_target, digests):
    with tcp_target.connect(**digests) as controller:
        queue = controller.io_queue()
        queue.controller_alignment = 128
        check_round_trip(queue, 4 * KIB)
        check_round_trip(queue, 64 * KIB)


@pytest.mark.parametrize(
    ("c2h_success", "flow_control", "expected"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_success_flag_needs_both_sides_consent(nvmf_tgt, c2h_success, flow_control, expected):
    with TcpTarget(nvmf_tgt, c2h_success=c2h_success).connect(flow_control=flow_control) as host:
        data, *rest = pdus_answering(host.io_queue(), nvme.read(0, 8))
        assert (bool(data.flags & SUCCESS), len(rest)) == (expected, 0 if expected else 1)


def test_the_queue_head_follows_the_commands_round(tcp_target):
    with tcp_target.connect() as controller:
        queue = controller.io_queue(entries=8)
        heads = [queue.check(nvme.read(0, 1)).sq_head for _ in range(20)]
        # Connect took the first entry.
        assert heads == [(2 + i) % 8 for i in range(20)]


def test_any_command_id_will_do(tcp_target):
    with tcp_target.connect() as controller:
        queue = controller.io_queue()
        for cid in (0, 0x8000, 0xFFFE):
            queue.send(queue.capsule(nvme.write(0, noise(8192, cid)), cid)[1])
            assert queue.wait(cid).status == 0
            assert queue.check(nvme.read(0, 16)).data == noise(8192, cid)


def cut_up_sends(queue, next_length):
    """The pause lets each piece be received alone; the test is right even when it is not."""
    send_whole = queue.send

    def send(data):
        while data:
            length = next_length()
            send_whole(data[:length])
            data = data[length:]
            time.sleep(1e-5)

    queue.send = send


@pytest.mark.parametrize("digests", [False, True])
def test_a_session_may_arrive_a_byte_at_a_time(tcp_target, digests):
    with tcp_target.connect() as controller, Queue(tcp_target.port) as queue:
        cut_up_sends(queue, lambda: 1)
        queue.initialize(digests, digests)
        queue.check(nvme.connect(NQN, 1, cntlid=controller.cntlid))
        check_round_trip(queue, 512)
        queue.in_capsule_bytes = 0
        check_round_trip(queue, 512)


@each_digest
@each_disk
def test_pdus_may_be_joined_and_cut_anywhere(tcp_target, digests, nsid, size):
    chance = random.Random(1)
    with tcp_target.connect(**digests) as controller:
        queue = controller.io_queue(entries=128)
        cut_up_sends(queue, lambda: chance.choice((3, 70, 600, 5000, 50000)))
        for _ in range(size(1, 100)):
            lengths = chance.choices((512, 4096, 8192, 64 * KIB), k=40)
            payloads = {128 * i: chance.randbytes(length) for i, length in enumerate(lengths)}
            cids = queue.submit_all(nvme.write(lba, data, nsid) for lba, data in payloads.items())
            assert not any(queue.wait(cid).status for cid in cids)
            cids = queue.submit_all(nvme.read(i, len(d) // 512, nsid) for i, d in payloads.items())
            assert [queue.wait(cid).data for cid in cids] == list(payloads.values())


def test_connect_may_follow_icreq_in_one_segment(tcp_target):
    with Queue(tcp_target.port) as queue:
        cid, connect = queue.capsule(nvme.connect(NQN))
        queue.send(icreq() + connect)
        assert queue.receive().type == Type.ICRESP
        assert queue.wait(cid).status == 0


@pytest.mark.parametrize(
    "transport",
    [
        {"in_capsule_data_size": 0, "max_queue_depth": 32, "max_io_size": 8 * KIB},
        {"in_capsule_data_size": 128 * KIB, "max_queue_depth": 1024, "max_io_size": 2048 * KIB},
    ],
    ids=["small", "large"],
)
def test_the_transports_limits_can_be_used_in_full(nvmf_tgt, transport):
    target, depth = TcpTarget(nvmf_tgt, **transport), transport["max_queue_depth"]
    with target.unharmed(), target.connect() as controller:
        queue = controller.io_queue(entries=depth)
        assert queue.in_capsule_bytes == transport["in_capsule_data_size"]
        for nsid in (RAM, DELAYED):
            check_round_trip(queue, queue.in_capsule_bytes or 512, nsid)
            check_round_trip(queue, transport["max_io_size"], nsid)
            cids = queue.submit_all(nvme.write(i, noise(512, i), nsid) for i in range(depth - 1))
            assert not any(queue.wait(cid).status for cid in cids)
            assert queue.check(nvme.read(depth - 2, 1, nsid)).data == noise(512, depth - 2)


def test_ipv6_and_ipv4_share_a_port_number(nvmf_tgt):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        unavailable("an IPv6 loopback address")
    target = TcpTarget(nvmf_tgt)
    nvmf_tgt.listen_tcp(NQN, "::1", target.port)
    with target.unharmed(), Controller(target.port, NQN, address="::1") as controller:
        check_round_trip(controller.io_queue())
        peers = [queue["peer_address"] for queue in nvmf_tgt.nvmf_subsystem_get_qpairs(nqn=NQN)]
        assert [peer["adrfam"] for peer in peers if peer["traddr"] == "::1"] == ["IPv6"] * 2


class ModelledHost:
    """Keeps a queue full of random commands on its own blocks, and knows what they must hold."""

    BLOCKS = 4096

    def __init__(self, queue, nsid, first_block, seed):
        self.queue, self.nsid, self.first_block = queue, nsid, first_block
        self.chance = random.Random(seed)
        self.model = bytearray(self.BLOCKS * 512)
        self.in_flight = {}  # command id: its blocks, and the data that it must return

    def run(self, commands):
        self.queue.check(nvme.write_zeroes(self.first_block, self.BLOCKS, self.nsid))
        for _ in range(commands):
            count = self.chance.randint(1, self.chance.choice((8, 8, 32, 256)))
            start = self.chance.randrange(self.BLOCKS - count + 1)
            while len(self.in_flight) == self.queue.entries - 1 or self.is_busy(start, count):
                self.reap()
            self.submit(start, count)
        while self.in_flight:
            self.reap()
        reads = (
            nvme.read(self.first_block + i, 256, self.nsid) for i in range(0, self.BLOCKS, 256)
        )
        assert b"".join(done.data for done in self.queue.execute_all(reads)) == self.model

    def is_busy(self, start, count):
        return any(b.start < start + count and start < b.stop for b, _ in self.in_flight.values())

    def submit(self, start, count):
        lba, span = self.first_block + start, slice(start * 512, (start + count) * 512)
        expected = b""
        match self.chance.choices(("read", "write", "zero", "compare", "flush"), (8, 8, 1, 1, 1))[
            0
        ]:
            case "read":
                command, expected = nvme.read(lba, count, self.nsid), bytes(self.model[span])
            case "write":
                self.model[span] = self.chance.randbytes(count * 512)
                command = nvme.write(lba, bytes(self.model[span]), self.nsid)
                command.in_capsule = self.chance.choice((None, None, False))
            case "zero":
                self.model[span] = bytes(count * 512)
                command = nvme.write_zeroes(lba, count, self.nsid)
            case "compare":
                command = nvme.compare(lba, bytes(self.model[span]), self.nsid)
            case _:
                command = nvme.flush(self.nsid)
        self.in_flight[self.queue.submit(command)] = (range(start, start + count), expected)

    def reap(self):
        done = self.queue.wait_any()
        blocks, expected = self.in_flight.pop(done.cid)
        assert done.status == 0 and done.data == expected, f"{blocks}: status {done.status:#x}"


@each_disk
def test_random_io_from_several_hosts_matches_a_model(tcp_target, nsid, size):
    with contextlib.ExitStack() as stack:
        hosts = []
        for index, digests in enumerate(DIGESTS.values()):
            controller = tcp_target.connect(flow_control=index in (0, 3), **digests)
            queue = stack.enter_context(controller).io_queue(entries=64)
            hosts.append(ModelledHost(queue, nsid, index * ModelledHost.BLOCKS, seed=index))
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda host: host.run(size(600, 100_000)), hosts))
