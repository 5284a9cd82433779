"""NVMe/TCP PDUs and a connection that carries them, sharing nothing with lib/pdu."""

import ctypes
import select
import socket
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Self


class Type(IntEnum):
    ICREQ = 0
    ICRESP = 1
    H2C_TERM = 2
    C2H_TERM = 3
    COMMAND = 4
    RESPONSE = 5
    H2C_DATA = 6
    C2H_DATA = 7
    R2T = 9


class Fatal(IntEnum):
    """The status in a termination PDU."""

    INVALID_FIELD = 1
    SEQUENCE = 2
    HEADER_DIGEST = 3
    OUT_OF_RANGE = 4
    LIMIT_EXCEEDED = 5
    UNSUPPORTED = 6


HDGSTF, DDGSTF, LAST_PDU, SUCCESS = 1, 2, 4, 8
COMMON = struct.Struct("<BBBBI")  # type, flags, hlen, pdo, plen
TRANSFER = struct.Struct("<HHII4x")  # command id, transfer tag, offset, length
CONTROLLER_HLEN = {
    Type.ICRESP: 128,
    **dict.fromkeys((Type.C2H_TERM, Type.RESPONSE, Type.C2H_DATA, Type.R2T), 24),
}

_crc32_iscsi = ctypes.CDLL("libisal.so.2").crc32_iscsi
_crc32_iscsi.argtypes = (ctypes.c_char_p, ctypes.c_int, ctypes.c_uint32)
_crc32_iscsi.restype = ctypes.c_uint32


def digest(data: bytes) -> bytes:
    """CRC-32C, as it goes on the wire."""
    return struct.pack("<I", _crc32_iscsi(data, len(data), 0xFFFFFFFF) ^ 0xFFFFFFFF)


assert digest(bytes(32)) == bytes.fromhex("aa36918a"), "the example in RFC 3720, B.4"


def encode(
    kind: int,
    specific: bytes,
    data: bytes = b"",
    *,
    flags: int = 0,
    hdgst: bool = False,
    ddgst: bool = False,
    alignment: int = 4,
) -> bytes:
    """Builds a PDU whose header has `specific` after its first eight bytes."""
    hlen = COMMON.size + len(specific)
    header_end = hlen + 4 * hdgst
    pdo = header_end + -header_end % alignment if data else 0
    tail = bytes(pdo - header_end) + data + (digest(data) if ddgst else b"") if data else b""
    flags |= HDGSTF * hdgst | DDGSTF * (ddgst and bool(data))
    header = COMMON.pack(kind, flags, hlen, pdo, header_end + len(tail)) + specific
    return header + (digest(header) if hdgst else b"") + tail


def icreq(hdgst: bool = False, ddgst: bool = False, hpda: int = 0, maxr2t: int = 0) -> bytes:
    return encode(Type.ICREQ, struct.pack("<HBBI112x", 0, hpda, hdgst | ddgst << 1, maxr2t))


@dataclass
class Pdu:
    type: Type
    flags: int
    specific: bytes
    data: bytes


class Closed(ConnectionError):
    """The controller ended the connection."""


class Terminated(Closed):
    """It did so with a termination PDU, which quotes the `header` at fault."""

    def __init__(self, pdu: Pdu) -> None:
        self.status: int
        self.info: int
        self.status, self.info = struct.unpack_from("<HI", pdu.specific)
        self.header = pdu.data
        super().__init__(f"terminated with status {self.status}, information {self.info}")


class Connection:
    """A TCP connection. Every PDU that it receives is checked against the specification."""

    def __init__(
        self, port: int, address: str = "127.0.0.1", timeout: float = 30, receive_buffer: int = 0
    ) -> None:
        self.socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.settimeout(timeout)
        self.timeout = timeout
        self.hdgst = self.ddgst = False
        self.host_alignment = self.controller_alignment = 4
        self.max_h2c_bytes = 0
        self._received = bytearray()
        try:
            self.socket.connect((address, port))
        except OSError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def abort(self) -> None:
        """Closes with a TCP reset."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def initialize(self, hdgst: bool = False, ddgst: bool = False, hpda: int = 0) -> Self:
        """Exchanges ICReq and ICResp."""
        self.send(icreq(hdgst, ddgst, hpda))
        reply = self.receive()
        assert reply.type == Type.ICRESP, reply
        version, cpda, digests, self.max_h2c_bytes = struct.unpack_from("<HBBI", reply.specific)
        assert version == 0 and cpda < 32 and digests == hdgst | ddgst << 1, reply
        assert self.max_h2c_bytes >= 4096 and self.max_h2c_bytes % 4 == 0, reply
        self.hdgst, self.ddgst = hdgst, ddgst
        self.host_alignment, self.controller_alignment = 4 * (hpda + 1), 4 * (cpda + 1)
        return self

    def encode(self, kind: int, specific: bytes, data: bytes = b"", flags: int = 0) -> bytes:
        """Builds a PDU with the digests and alignment agreed on this connection."""
        return encode(
            kind,
            specific,
            data,
            flags=flags,
            hdgst=self.hdgst,
            ddgst=self.ddgst,
            alignment=self.controller_alignment,
        )

    def send(self, data: bytes) -> None:
        """Sends it all. Input is set aside only while the controller will take no more."""
        rest = memoryview(data)
        while rest:
            if self._poll(select.POLLOUT | select.POLLIN, self.timeout) == select.POLLIN:
                self._read_some()
            else:
                rest = rest[self.socket.send(rest) :]

    def has_input(self, timeout: float = 0) -> bool:
        """Whether bytes, or the end of the stream, arrive within that time."""
        return bool(self._received or self._poll(select.POLLIN, timeout))

    def receive(self) -> Pdu:
        """Returns the next PDU, or raises Terminated or Closed."""
        kind, flags, hlen, pdo, plen = COMMON.unpack(self._peek(COMMON.size))
        assert hlen == CONTROLLER_HLEN.get(kind) and hlen <= plen, (kind, hlen, plen)
        raw = self._peek(plen)
        del self._received[:plen]
        pdu = Pdu(Type(kind), flags, raw[COMMON.size : hlen], b"")
        if kind == Type.C2H_TERM:
            assert flags == 0 and plen <= 152, raw
            pdu.data = raw[hlen:]
            raise Terminated(pdu)
        has_data, header_end = kind == Type.C2H_DATA, hlen + 4 * self.hdgst
        digests = HDGSTF * self.hdgst | DDGSTF * (self.ddgst and has_data)
        assert flags & ~((LAST_PDU | SUCCESS) * has_data) == digests, pdu
        assert not self.hdgst or raw[hlen:header_end] == digest(raw[:hlen]), "header digest"
        if not has_data:
            assert (pdo, plen) == (0, header_end), (kind, pdo, plen)
            return pdu
        assert pdo >= header_end and pdo % self.host_alignment == 0, pdo
        assert not any(raw[header_end:pdo]), "padding must be zero"
        pdu.data = raw[pdo : plen - 4 * self.ddgst]
        assert not self.ddgst or raw[-4:] == digest(pdu.data), "data digest"
        return pdu

    def wait_closed(self) -> Terminated | None:
        """Discards PDUs until the controller closes; returns its termination PDU, if any."""
        try:
            while True:
                self.receive()
        except Terminated as termination:
            # The controller may wait for the host to close first, but must send no more.
            self._expect_end()
            return termination
        except Closed:
            return None

    def _expect_end(self) -> None:
        try:
            self.socket.shutdown(socket.SHUT_WR)
            self._peek(1)
        except TimeoutError:
            raise
        except OSError:
            return
        raise AssertionError("bytes followed a termination PDU")

    def _poll(self, events: int, timeout: float) -> int:
        poller = select.poll()
        poller.register(self.socket, events)
        return sum(ready for _, ready in poller.poll(timeout * 1000))

    def _read_some(self) -> None:
        try:
            chunk = self.socket.recv(1 << 18)
        except ConnectionResetError:
            chunk = b""
        if not chunk:
            raise Closed("the controller closed the connection")
        self._received += chunk

    def _peek(self, count: int) -> bytes:
        while len(self._received) < count:
            self._read_some()
        return bytes(self._received[:count])
