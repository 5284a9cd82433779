"""NVMe commands and completions, sharing nothing with include/pollux/spec."""

import struct
from dataclasses import dataclass

FABRICS = 0x7F
DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
HOST_NQN = "nqn.2016-06.org.example:host"
HOST_ID = bytes(range(1, 17))


@dataclass
class Command:
    """`data` goes to the controller; `length` bytes are expected from it.

    A fabrics command has its type in `nsid`. `in_capsule` overrides the choice by size, and `sgl`
    the 16-byte descriptor.
    """

    opcode: int
    nsid: int = 0
    cdw10: int = 0
    cdw11: int = 0
    cdw12: int = 0
    cdw13: int = 0
    cdw14: int = 0
    cdw15: int = 0
    data: bytes = b""
    length: int = 0
    flags: int = 0x40
    in_capsule: bool | None = None
    sgl: bytes | None = None

    def encode(self, cid: int, in_capsule: bool) -> bytes:
        sgl = self.sgl or descriptor(len(self.data) or self.length, 0x01 if in_capsule else 0x5A)
        dwords = (self.cdw10, self.cdw11, self.cdw12, self.cdw13, self.cdw14, self.cdw15)
        return struct.pack("<BBHI16x16s6I", self.opcode, self.flags, cid, self.nsid, sgl, *dwords)


@dataclass
class Completion:
    """`status` is SCT << 8 | SC. `sq_head` is None if a data PDU's SUCCESS flag stood for this."""

    cid: int
    status: int = 0
    result: int = 0
    dnr: bool = False
    more: bool = False
    crd: int = 0
    sq_head: int | None = None
    sq_id: int | None = None
    data: bytes = b""

    @staticmethod
    def decode(entry: bytes) -> "Completion":
        result, sq_head, sq_id, cid, word = struct.unpack("<QHHHH", entry)
        dnr, more, crd = bool(word >> 15), bool(word >> 14 & 1), word >> 12 & 3
        return Completion(cid, word >> 1 & 0x7FF, result, dnr, more, crd, sq_head, sq_id)


class CommandError(Exception):
    def __init__(self, command: Command, completion: Completion) -> None:
        self.completion = completion
        self.status = completion.status
        super().__init__(f"opcode {command.opcode:#x} failed with status {self.status:#x}")


def field(data: bytes, offset: int, size: int) -> int:
    """A little-endian number in a structure."""
    return int.from_bytes(data[offset : offset + size], "little")


def descriptor(length: int, kind: int, address: int = 0) -> bytes:
    return struct.pack("<QI3xB", address, length, kind)


def connect(
    nqn: str,
    qid: int = 0,
    entries: int = 32,
    *,
    cntlid: int = 0xFFFF,
    kato_ms: int = 0,
    hostnqn: str = HOST_NQN,
    hostid: bytes = HOST_ID,
    flow_control: bool = True,
) -> Command:
    data = struct.pack("<16sH238x256s256s256x", hostid, cntlid, nqn.encode(), hostnqn.encode())
    attributes = 0 if flow_control else 4
    return Command(FABRICS, 1, qid << 16, entries - 1 | attributes << 16, kato_ms, data=data)


def get_property(offset: int, size: int = 4) -> Command:
    return Command(FABRICS, 4, int(size == 8), offset)


def set_property(offset: int, value: int, size: int = 4) -> Command:
    return Command(FABRICS, 0, int(size == 8), offset, value & 0xFFFFFFFF, value >> 32)


def identify(cns: int, nsid: int = 0, cntid: int = 0, csi: int = 0) -> Command:
    return Command(0x06, nsid, cns | cntid << 16, csi << 24, length=4096)


def get_log(
    lid: int, length: int, offset: int = 0, nsid: int = 0xFFFFFFFF, retain: bool = False
) -> Command:
    dwords = length // 4 - 1
    cdw10 = lid | retain << 15 | (dwords & 0xFFFF) << 16
    return Command(0x02, nsid, cdw10, dwords >> 16, *_halves(offset), length=length)


def get_feature(fid: int, select: int = 0, cdw11: int = 0, length: int = 0) -> Command:
    return Command(0x0A, 0, fid | select << 8, cdw11, length=length)


def set_feature(fid: int, value: int, save: bool = False, data: bytes = b"") -> Command:
    return Command(0x09, 0, fid | save << 31, value, data=data)


def abort(qid: int, cid: int) -> Command:
    return Command(0x08, 0, qid | cid << 16)


def async_event() -> Command:
    return Command(0x0C)


def keep_alive() -> Command:
    return Command(0x18)


def flush(nsid: int = 1) -> Command:
    return Command(0x00, nsid)


def read(lba: int, blocks: int, nsid: int = 1, block_size: int = 512) -> Command:
    return Command(0x02, nsid, *_halves(lba), blocks - 1, length=blocks * block_size)


def write(
    lba: int, data: bytes, nsid: int = 1, block_size: int = 512, fua: bool = False
) -> Command:
    return Command(0x01, nsid, *_halves(lba), len(data) // block_size - 1 | fua << 30, data=data)


def compare(lba: int, data: bytes, nsid: int = 1, block_size: int = 512) -> Command:
    return Command(0x05, nsid, *_halves(lba), len(data) // block_size - 1, data=data)


def write_zeroes(lba: int, blocks: int, nsid: int = 1) -> Command:
    return Command(0x08, nsid, *_halves(lba), blocks - 1)


def deallocate(ranges: list[tuple[int, int]], nsid: int = 1) -> Command:
    """Each range is a first block and a count."""
    data = b"".join(struct.pack("<4xIQ", blocks, lba) for lba, blocks in ranges)
    return Command(0x09, nsid, len(ranges) - 1, 4, data=data)


def _halves(value: int) -> tuple[int, int]:
    return value & 0xFFFFFFFF, value >> 32
