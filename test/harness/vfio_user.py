"""A vfio-user client that can send any bytes, sharing nothing with include/pollux/spec."""

import errno
import json
import os
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from harness.daemon import Daemon
from harness.guest_memory import Region

VERSION, DMA_MAP, DMA_UNMAP, GET_INFO, GET_REGION_INFO, GET_REGION_IO_FDS = range(1, 7)
GET_IRQ_INFO, SET_IRQS, REGION_READ, REGION_WRITE = range(7, 11)
RESET = 13
REPLY, NO_REPLY, ERROR = 1, 1 << 4, 1 << 5
REGISTERS, MSIX_TABLE, CONFIG = 0, 4, 7
INTX, MSIX = 0, 2
DATA_NONE, DATA_BOOL, DATA_EVENTFD, MASK, UNMASK, TRIGGER = (1 << bit for bit in range(6))
HEADER = struct.Struct("<HHIII")
PATIENCE_S = 60


def export_vfio_user(daemon: Daemon, nqn: str, *bdevs: str, **subsystem: Any) -> Path:
    """Serves bdevs as a new subsystem, in a folder named for the NQN's end; returns the socket."""
    folder = daemon.dir / nqn.rpartition(":")[2]
    folder.mkdir(exist_ok=True)
    daemon.call("nvmf_create_subsystem", nqn=nqn, **{"allow_any_host": True, **subsystem})
    for bdev in bdevs:
        daemon.call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": bdev})
    where = {"trtype": "VFIOUSER", "traddr": str(folder), "trsvcid": "0"}
    daemon.call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=where)
    return folder / "cntrl"


def qemu_device(path: Path) -> list[str]:
    device = {"driver": "vfio-user-pci", "socket": {"type": "unix", "path": str(path)}}
    return ["-device", json.dumps(device)]


class RefusedError(Exception):
    def __init__(self, number: int) -> None:
        self.name = errno.errorcode[number]
        super().__init__(self.name)


@dataclass
class Reply:
    payload: bytes
    fds: list[int]


class Client:
    """One connection. Nothing is sent until `negotiate`."""

    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE_S)
        self.socket.connect(str(path))
        self.last_id = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def encode(self, command: int, payload: bytes = b"", flags: int = 0) -> bytes:
        self.last_id = self.last_id + 1 & 0xFFFF
        return HEADER.pack(self.last_id, command, HEADER.size + len(payload), flags, 0) + payload

    def send(
        self, command: int, payload: bytes = b"", fds: Sequence[int] = (), flags: int = 0
    ) -> None:
        socket.send_fds(self.socket, [self.encode(command, payload, flags)], fds)

    def receive(self, command: int) -> Reply:
        """The reply to the last message. An error is raised, and so is a hang-up."""
        header, fds, _, _ = socket.recv_fds(self.socket, HEADER.size, 4)
        if not header:
            raise ConnectionResetError
        number, echoed, size, flags, error = HEADER.unpack(header)
        assert (number, echoed, flags & ~ERROR) == (self.last_id, command, REPLY)
        if flags & ERROR:
            assert size == HEADER.size
            raise RefusedError(error)
        return Reply(self.socket.recv(size - HEADER.size) if size > HEADER.size else b"", fds)

    def call(self, command: int, payload: bytes = b"", fds: Sequence[int] = ()) -> Reply:
        self.send(command, payload, fds)
        return self.receive(command)

    def refusal(self, command: int, payload: bytes = b"", fds: Sequence[int] = ()) -> str:
        """The name of the errno with which a message must be refused."""
        try:
            self.call(command, payload, fds)
        except RefusedError as error:
            return error.name
        raise AssertionError(f"command {command} was not refused")

    def await_hang_up(self) -> None:
        try:
            assert self.socket.recv(1) == b""
        except ConnectionResetError:
            return

    def negotiate(self, **capabilities: object) -> dict[str, Any]:
        text = json.dumps({"capabilities": capabilities}).encode() + b"\0"
        payload = self.call(VERSION, struct.pack("<HH", 0, 1) + text).payload
        assert (payload[:4], payload[-1]) == (struct.pack("<HH", 0, 1), 0)
        return dict(json.loads(payload[4:-1])["capabilities"])

    def map(self, region: Region, writable: bool = True) -> None:
        size, flags = region.end - region.address, 3 if writable else 1
        self.call(DMA_MAP, dma_map(region.address, size, region.offset, flags), [region.fd])

    def unmap(self, region: Region) -> None:
        payload = dma_unmap(region.address, region.end - region.address)
        assert self.call(DMA_UNMAP, payload).payload == payload

    def read(self, region: int, offset: int, size: int = 4) -> int:
        request = access(region, offset, size)
        payload = self.call(REGION_READ, request).payload
        assert (payload[:16], len(payload)) == (request, 16 + size)
        return int.from_bytes(payload[16:], "little")

    def write(self, region: int, offset: int, value: int, size: int = 4) -> None:
        request = access(region, offset, size)
        assert self.call(REGION_WRITE, request + value.to_bytes(size, "little")).payload == request

    def set_irqs(
        self, kind: int, flags: int, start: int = 0, count: int = 1, fds: Sequence[int] = ()
    ) -> None:
        self.call(SET_IRQS, irq_set(kind, flags, start, count), fds)


def access(region: int, offset: int, size: int) -> bytes:
    return struct.pack("<QII", offset, region, size)


def dma_map(address: int, size: int, offset: int = 0, flags: int = 3) -> bytes:
    return struct.pack("<IIQQQ", 32, flags, offset, address, size)


def dma_unmap(address: int, size: int, flags: int = 0) -> bytes:
    return struct.pack("<IIQQ", 24, flags, address, size)


def irq_set(kind: int, flags: int, start: int = 0, count: int = 1) -> bytes:
    return struct.pack("<5I", 20, flags, kind, start, count)


def take_events(fd: int) -> int:
    """How often a non-blocking eventfd was signalled since the last look."""
    try:
        return os.eventfd_read(fd)
    except BlockingIOError:
        return 0
