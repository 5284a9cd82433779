"""A virtio-scsi driver on the vhost-user front end."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from harness.vhost_user import FrontEnd
from harness.virtqueue import Buffer, Request

CONTROL_QUEUE, EVENT_QUEUE, REQUEST_QUEUE = 0, 1, 2
F_HOTPLUG, F_CHANGE = 1 << 1, 1 << 2
OK, OVERRUN, ABORTED, BAD_TARGET, RESET, FAILURE = 0, 1, 2, 3, 4, 9
FUNCTION_SUCCEEDED, FUNCTION_REJECTED, INCORRECT_LUN = 10, 11, 12
ABORT_TASK, ABORT_TASK_SET, CLEAR_ACA, CLEAR_TASK_SET = 0, 1, 2, 3
RESET_NEXUS, RESET_UNIT, QUERY_TASK, QUERY_TASK_SET = 4, 5, 6, 7
RESPONSE_BYTES, EVENT_BYTES = 108, 16
TEST_UNIT_READY = bytes(6)


def address(target: int, lun: int = 0) -> bytes:
    return struct.pack(">BBH4x", 1, target, 0x4000 | lun)


def header(cdb: bytes, target: int = 0, lun: int = 0, tag: int = 0) -> bytes:
    return struct.pack("<8sQ3x32s", address(target, lun), tag, cdb)


def read_cdb(block: int, count: int) -> bytes:
    return struct.pack(">BxQI2x", 0x88, block, count)


def write_cdb(block: int, count: int) -> bytes:
    return b"\x8a" + read_cdb(block, count)[1:]


class Reply(NamedTuple):
    """`outcome` is "good", "conflict", sense data as "key/code/qualifier", or a response code."""

    outcome: str | int
    residue: int
    data: bytes


def reply_of(request: Request) -> Reply:
    raw = request.data
    sense_bytes, residue, status, response = struct.unpack_from("<II2xBB", raw)
    sense = raw[12 : 12 + sense_bytes]
    assert bool(sense) == (status == 2)
    if sense:
        outcome = f"{sense[2]:x}/{sense[12]:02x}/{sense[13]:02x}"
    else:
        outcome = {0: "good", 0x18: "conflict"}[status]
    return Reply(response or outcome, residue, raw[RESPONSE_BYTES:])


class Host:
    """Starts the three queues. Call `ready` to take a target's unit attention."""

    def __init__(self, vm: FrontEnd) -> None:
        self.vm = vm
        self.control, self.events, self.queue = (vm.start_queue(index) for index in range(3))

    def submit(
        self,
        cdb: bytes,
        out: Sequence[bytes | Buffer] = (),
        into: Sequence[int | Buffer] = (),
        **where: int,
    ) -> Request:
        indirect = len(out) + len(into) > 2
        return self.queue.submit([header(cdb, **where), *out], [RESPONSE_BYTES, *into], indirect)

    def finish(self, request: Request) -> Reply:
        self.queue.wait(request)
        return reply_of(request)

    def run(
        self,
        cdb: bytes,
        out: Sequence[bytes | Buffer] = (),
        into: Sequence[int | Buffer] = (),
        **where: int,
    ) -> Reply:
        return self.finish(self.submit(cdb, out, into, **where))

    def probe(self, target: int = 0) -> str | int:
        return self.run(TEST_UNIT_READY, target=target).outcome

    def ready(self, target: int = 0) -> None:
        self.probe(target)
        assert self.probe(target) == "good"

    def start_function(self, function: int, target: int = 0, lun: int = 0, tag: int = 0) -> Request:
        message = struct.pack("<II8sQ", 0, function, address(target, lun), tag)
        return self.control.submit([message], [1])

    def manage(self, function: int, **where: int) -> int:
        request = self.start_function(function, **where)
        self.control.wait(request)
        return request.data[0]

    def next_event(self) -> tuple[int, int, int]:
        """Offers one buffer. Returns the event's type, target and reason."""
        raw = self.events.run([], [EVENT_BYTES]).data
        kind, first, target, reason = struct.unpack("<IBB6xI", raw)
        assert first == 1
        return kind, target, reason
