"""An NVMe/TCP host for tests.

with Controller(port, nqn) as controller:
    queue = controller.io_queue()
    queue.check(nvme_command.write(0, data))
    assert queue.check(nvme_command.read(0, 8)).data == data
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from harness import nvme_command as nvme
from harness.nvme_command import Command, CommandError, Completion, field
from harness.nvme_pdu import LAST_PDU, SUCCESS, TRANSFER, Connection, Pdu, Type
from harness.util import wait_for

CAP, VS, CC, CSTS = 0x00, 0x08, 0x14, 0x1C
CC_ENABLED = 0x460001  # with 64-byte commands and 16-byte completions


@dataclass
class _InFlight:
    command: Command
    sent_bytes: int
    received: bytes = b""


class Queue(Connection):
    """A queue pair. It sends whatever it is given: keeping within its size is up to the caller."""

    def __init__(self, port: int, address: str = "127.0.0.1", **options: Any) -> None:
        super().__init__(port, address, **options)
        self.qid = 0
        self.entries = 32
        self.in_capsule_bytes = 8192
        self.h2c_piece_bytes = 0  # if set, answers an R2T with PDUs of this size
        self.in_flight: dict[int, _InFlight] = {}
        self.completed: dict[int, Completion] = {}
        self._last_cid = 0

    def capsule(self, command: Command, cid: int | None = None) -> tuple[int, bytes]:
        """Counts a command as in flight; returns its id, and its PDU for the caller to send."""
        cid = self._free_cid() if cid is None else cid
        in_capsule = command.in_capsule
        if in_capsule is None:
            # A host may always put Connect's data in the capsule.
            limit = 8192 if command.opcode == nvme.FABRICS else self.in_capsule_bytes
            in_capsule = 0 < len(command.data) <= limit
        data = command.data if in_capsule else b""
        self.in_flight[cid] = _InFlight(command, len(data))
        return cid, self.encode(Type.COMMAND, command.encode(cid, in_capsule), data)

    def h2c_data(self, cid: int, tag: int, offset: int, data: bytes, last: bool = True) -> bytes:
        specific = TRANSFER.pack(cid, tag, offset, len(data))
        return self.encode(Type.H2C_DATA, specific, data, LAST_PDU * last)

    def submit(self, command: Command) -> int:
        return self.submit_all([command])[0]

    def submit_all(self, commands: Iterable[Command]) -> list[int]:
        """Sends the commands in one write, and returns their ids."""
        capsules = [self.capsule(command) for command in commands]
        self.send(b"".join(pdu for _, pdu in capsules))
        return [cid for cid, _ in capsules]

    def wait(self, cid: int) -> Completion:
        while cid not in self.completed:
            self.step()
        return self.completed.pop(cid)

    def wait_any(self) -> Completion:
        while not self.completed:
            self.step()
        return self.completed.pop(next(iter(self.completed)))

    def execute(self, command: Command) -> Completion:
        return self.wait(self.submit(command))

    def check(self, command: Command) -> Completion:
        """Like `execute`, but raises CommandError unless it succeeds."""
        completion = self.execute(command)
        if completion.status:
            raise CommandError(command, completion)
        return completion

    def execute_all(self, commands: Iterable[Command]) -> list[Completion]:
        """Keeps the queue full until all are done; returns the completions in the same order."""
        waiting: list[int] = []
        done = []
        for command in commands:
            if len(waiting) == self.entries - 1:
                done.append(self.wait(waiting.pop(0)))
            waiting.append(self.submit(command))
        return done + [self.wait(cid) for cid in waiting]

    def step(self) -> None:
        """Receives one PDU and acts on it."""
        self.handle(self.receive())

    def handle(self, pdu: Pdu) -> None:
        if pdu.type == Type.RESPONSE:
            self._complete(Completion.decode(pdu.specific))
        elif pdu.type == Type.R2T:
            self._answer_r2t(*TRANSFER.unpack(pdu.specific))
        else:
            assert pdu.type == Type.C2H_DATA, pdu
            self._take_data(pdu)

    def _free_cid(self) -> int:
        while True:
            self._last_cid = (self._last_cid + 1) % 0xFFFF
            if self._last_cid not in self.in_flight and self._last_cid not in self.completed:
                return self._last_cid

    def _complete(self, completion: Completion) -> None:
        assert completion.cid in self.in_flight, f"not in flight: {completion}"
        entry = self.in_flight.pop(completion.cid)
        assert completion.status or len(entry.received) == entry.command.length, "data is missing"
        completion.data = entry.received
        self.completed[completion.cid] = completion

    def _answer_r2t(self, cid: int, tag: int, offset: int, length: int) -> None:
        entry, end = self.in_flight[cid], offset + length
        assert offset == entry.sent_bytes < end <= len(entry.command.data), (offset, length)
        entry.sent_bytes = end
        piece = self.h2c_piece_bytes or self.max_h2c_bytes
        for start in range(offset, end, piece):
            stop = min(start + piece, end)
            self.send(self.h2c_data(cid, tag, start, entry.command.data[start:stop], stop == end))

    def _take_data(self, pdu: Pdu) -> None:
        cid, _, offset, length = TRANSFER.unpack(pdu.specific)
        entry = self.in_flight[cid]
        assert offset == len(entry.received) and length == len(pdu.data) > 0, (offset, length)
        assert offset + length <= entry.command.length, "more data than was asked for"
        entry.received += pdu.data
        last = offset + length == entry.command.length
        assert bool(pdu.flags & LAST_PDU) == last and (last or not pdu.flags & SUCCESS), pdu.flags
        if pdu.flags & SUCCESS:
            self._complete(Completion(cid))


class Controller:
    """An association: a connected admin queue, and the I/O queues made from it.

    `identity` goes to `nvme_command.connect`: hostnqn, hostid, flow_control.
    """

    def __init__(
        self,
        port: int,
        nqn: str = nvme.DISCOVERY_NQN,
        *,
        address: str = "127.0.0.1",
        hdgst: bool = False,
        ddgst: bool = False,
        hpda: int = 0,
        kato_ms: int = 0,
        enable: bool = True,
        **identity: Any,
    ) -> None:
        self.port, self.nqn, self.address, self.identity = port, nqn, address, identity
        self.negotiation = (hdgst, ddgst, hpda)
        self.queues: list[Queue] = []
        self._last_qid = 0
        self._in_capsule_bytes: int | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.admin = self.open_queue()
            connect = nvme.connect(nqn, kato_ms=kato_ms, **identity)
            self.cntlid = self.admin.check(connect).result & 0xFFFF
            if enable:
                self.enable()
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for queue in reversed(self.queues):
            queue.close()

    def open_queue(self, **options: Any) -> Queue:
        """A connection that has exchanged ICReq and ICResp, but sent no Connect."""
        self.queues.append(Queue(self.port, self.address, **options))
        return self.queues[-1].initialize(*self.negotiation)

    def io_queue(self, entries: int = 32, qid: int | None = None, **options: Any) -> Queue:
        """Connects an I/O queue, by default with an id not used before."""
        if self._in_capsule_bytes is None:
            self._in_capsule_bytes = field(self.identify(1), 1792, 4) * 16 - 64
        qid = self._last_qid + 1 if qid is None else qid
        queue = self.open_queue(**options)
        queue.qid, queue.entries, queue.in_capsule_bytes = qid, entries, self._in_capsule_bytes
        queue.check(nvme.connect(self.nqn, qid, entries, cntlid=self.cntlid, **self.identity))
        self._last_qid = max(self._last_qid, qid)
        return queue

    def enable(self) -> None:
        self.set_property(CC, CC_ENABLED)
        wait_for(lambda: self.get_property(CSTS) & 1, "the controller to be ready")

    def get_property(self, offset: int, size: int = 4) -> int:
        return self.admin.check(nvme.get_property(offset, size)).result

    def set_property(self, offset: int, value: int, size: int = 4) -> None:
        self.admin.check(nvme.set_property(offset, value, size))

    def identify(self, cns: int, nsid: int = 0) -> bytes:
        return self.admin.check(nvme.identify(cns, nsid)).data

    def get_log(self, lid: int, length: int, offset: int = 0) -> bytes:
        return self.admin.check(nvme.get_log(lid, length, offset)).data

    def get_feature(self, fid: int, select: int = 0) -> int:
        return self.admin.check(nvme.get_feature(fid, select)).result & 0xFFFFFFFF

    def set_feature(self, fid: int, value: int) -> int:
        return self.admin.check(nvme.set_feature(fid, value)).result & 0xFFFFFFFF

    def namespaces(self) -> list[int]:
        listed = self.identify(2)
        return [nsid for at in range(0, 4096, 4) if (nsid := field(listed, at, 4))]

    def discover(self, piece_bytes: int = 4096) -> list[dict[str, Any]]:
        """Reads the discovery log in pieces of that size, and returns its entries."""
        size = 1024 * (1 + field(self.get_log(0x70, 16), 8, 8))
        pieces = range(0, size, piece_bytes)
        log = b"".join(self.get_log(0x70, min(piece_bytes, size - at), at) for at in pieces)
        return [_discovery_entry(log[at : at + 1024]) for at in range(1024, size, 1024)]


def _discovery_entry(entry: bytes) -> dict[str, Any]:
    numbers = {"trtype": (0, 1), "adrfam": (1, 1), "subtype": (2, 1), "treq": (3, 1)}
    numbers |= {"portid": (4, 2), "cntlid": (6, 2), "asqsz": (8, 2), "eflags": (10, 2)}
    texts = {"trsvcid": entry[32:64], "subnqn": entry[256:512], "traddr": entry[512:768]}
    return {name: field(entry, *place) for name, place in numbers.items()} | {
        name: text.rstrip(b"\0 ").decode() for name, text in texts.items()
    }
