"""The messages of a takeover, so that a test can stand in for either daemon.

A record is a list of (key, value), where a value is a number, bytes, a Descriptor or a record.
"""

import json
import os
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

MAGIC, HEADER = b"\x89Pollux\n", struct.Struct("<8sIII")
FAILURE, HELLO, PLAN, SESSIONS, STATE, READY, COMMITTED = range(7)
END, NUMBER, BYTES, FD, RECORD = range(5)


@dataclass
class Descriptor:
    fd: int = -1


Record: TypeAlias = list[tuple[str, "int | bytes | Descriptor | Record"]]


def _number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _number(value >> 7)


def encode(record: Record, fds: list[int]) -> bytes:
    data = b""
    for key, value in record:
        if isinstance(value, int):
            kind, rest = NUMBER, _number(value)
        elif isinstance(value, bytes):
            kind, rest = BYTES, _number(len(value)) + value + b"\0"
        elif isinstance(value, Descriptor):
            kind, rest = FD, _number(len(fds))
            fds.append(value.fd)
        else:
            kind, rest = RECORD, encode(value, fds)
        data += bytes([kind]) + key.encode() + b"\0" + rest
    return data + bytes([END])


def _read_number(data: Iterator[int]) -> int:
    byte = next(data)
    return byte if byte < 0x80 else byte & 0x7F | _read_number(data) << 7


def decode(data: Iterator[int]) -> Record:
    record: Record = []
    while kind := next(data):
        key = bytes(iter(data.__next__, 0)).decode()
        if kind == RECORD:
            record.append((key, decode(data)))
        elif kind == BYTES:
            record.append((key, bytes(next(data) for _ in range(_read_number(data) + 1))[:-1]))
        else:
            number = _read_number(data)
            record.append((key, Descriptor() if kind == FD else number))
    return record


def send_bytes(
    peer: socket.socket, kind: int, body: bytes, fds: list[int], version: int = 1
) -> None:
    with os.fdopen(os.memfd_create("body"), "wb", buffering=0) as file:
        file.write(body)
        socket.send_fds(peer, [HEADER.pack(MAGIC, version, kind, len(fds))], [file.fileno()])
    if fds:
        socket.send_fds(peer, [b"\0"], fds)


def send(peer: socket.socket, kind: int, record: Record, version: int = 1) -> None:
    fds: list[int] = []
    send_bytes(peer, kind, encode(record, fds), fds, version)


def receive(peer: socket.socket) -> tuple[int, Record]:
    """Returns the message's type and record, and closes its descriptors: at most 253."""
    header, files, _, _ = socket.recv_fds(peer, HEADER.size, 1)
    magic, _, kind, fd_count = HEADER.unpack(header)
    assert magic == MAGIC
    with os.fdopen(files[0], "rb") as file:
        file.seek(0)
        body = file.read()
    for fd in socket.recv_fds(peer, 1, fd_count)[1] if fd_count else []:
        os.close(fd)
    return kind, decode(iter(body))


def to_lines(record: Record, depth: int = 0) -> Iterator[str]:
    """A line for each entry, indented by its depth: a key, a kind and a value, in JSON."""
    for key, value in record:
        fields: list[object]
        if isinstance(value, int):
            fields = ["number", value]
        elif isinstance(value, bytes):
            is_text = value.isascii() and value.decode().isprintable()
            fields = ["text", value.decode()] if is_text else ["hex", value.hex()]
        else:
            fields = ["descriptor" if isinstance(value, Descriptor) else "record"]
        yield "\t" * depth + json.dumps([key, *fields])
        if isinstance(value, list):
            yield from to_lines(value, depth + 1)


def from_lines(lines: list[str]) -> Record:
    open_records: list[Record] = [[]]
    for line in lines:
        del open_records[len(line) - len(line.lstrip("\t")) + 1 :]
        parent = open_records[-1]
        key, kind, *value = json.loads(line)
        if kind == "record":
            open_records.append([])
            parent.append((key, open_records[-1]))
        elif kind == "descriptor":
            parent.append((key, Descriptor()))
        elif kind == "number":
            parent.append((key, value[0]))
        else:
            parent.append((key, value[0].encode() if kind == "text" else bytes.fromhex(value[0])))
    return open_records[0]


def descriptors(record: Record, path: str = "") -> Iterator[tuple[str, Descriptor]]:
    for key, value in record:
        if isinstance(value, Descriptor):
            yield f"{path}/{key}", value
        elif isinstance(value, list):
            yield from descriptors(value, f"{path}/{key}")
