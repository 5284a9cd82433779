"""NVMe/TCP's TLS keys, sharing nothing with lib/auth; and libssl's TLS 1.3 with such a key.

Python's own ssl module has no pre-shared keys before 3.13.
"""

import base64
import ctypes
import hmac
import socket
import struct
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_long, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from harness.dhchap import Secret

PREFIX = "NVMeTLSkey-1"


@dataclass(frozen=True)
class Psk:
    identity: str
    key: bytes


def _expand_label(key: bytes, label: str, context: str, compat: bool) -> bytes:
    name, strings = f"sha{len(key) * 8}", (f"tls13 {label}".encode(), context.encode())
    if compat:
        info = struct.pack("<H", len(key)) + b"".join(strings)
    else:
        info = struct.pack(">H", len(key)) + b"".join(bytes([len(s)]) + s for s in strings)
    return hmac.digest(hmac.digest(bytes(len(key)), key, name), info + b"\1", name)


def derive(
    configured: Secret, hostnqn: str, subnqn: str, version: int = 1, compat: bool = False
) -> Psk:
    """With `compat`, as nvme-cli 2.13 does it."""
    key = configured.raw
    if configured.hash_id:
        key = _expand_label(key, "HostNQN", hostnqn, compat)
    hash_id = f"{len(key) // 16 - 1:02}"
    identity = context = f"NVMe{version}R{hash_id} {hostnqn} {subnqn}"
    if version:
        text = f"{hostnqn} {subnqn} NVMe-over-Fabrics".encode()
        digest = base64.b64encode(hmac.digest(key, text, f"sha{len(key) * 8}")).decode()
        identity, context = f"{identity} {digest}", f"{hash_id} {digest}"
    return Psk(identity, _expand_label(key, "nvme-tls-psk", context, compat))


_libssl = ctypes.CDLL("libssl.so.3")
_TLS_1_3, _WANT_READ, _ZERO_RETURN = 0x304, 2, 6
_REASON_MASK, _FIRST_ALERT_REASON = 0x7FFFFF, 1000
_USE = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_void_p, POINTER(c_char_p), POINTER(c_size_t), POINTER(c_void_p)
)
_FIND = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, POINTER(c_void_p))


def _function(name: str, result: Any = c_int) -> Callable[..., Any]:
    function = _libssl[name]
    function.restype = result
    return function


def _new(name: str, *args: Any) -> c_void_p:
    return c_void_p(_function(name, c_void_p)(*args))


class HandshakeError(ConnectionError):
    pass


class TlsSocket:
    """Stands in for a connected socket. Tests may change what `seal` gives and send it on `raw`."""

    def __init__(
        self, raw: socket.socket, psk: Psk, server: bool = False, groups: str = ""
    ) -> None:
        self.raw, self.psk = raw, psk
        self.saw_close_notify = False
        self.fatal_alert = 0
        self._identity = psk.identity.encode()
        self._buffer = ctypes.create_string_buffer(1 << 19)
        context = _new("SSL_CTX_new", _new("TLS_method"))
        self._ssl = _new("SSL_new", context)
        _libssl.SSL_CTX_free(context)
        self._in, self._out = (_new("BIO_new", _new("BIO_s_mem")) for _ in range(2))
        _libssl.SSL_set_bio(self._ssl, self._in, self._out)
        if groups:
            assert _libssl.SSL_ctrl(self._ssl, 92, c_long(0), groups.encode()), "set1_groups_list"
        self._callback: Any = _FIND(self._find) if server else _USE(self._use)
        if server:
            suite = "TLS_AES_128_GCM_SHA256" if len(psk.key) == 32 else "TLS_AES_256_GCM_SHA384"
            _libssl.SSL_set_ciphersuites(self._ssl, suite.encode())
            _libssl.SSL_set_psk_find_session_callback(self._ssl, self._callback)
            _libssl.SSL_set_accept_state(self._ssl)
        else:
            _libssl.SSL_set_psk_use_session_callback(self._ssl, self._callback)
            _libssl.SSL_set_connect_state(self._ssl)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw, name)

    def _session(self) -> int | None:
        session = _new("SSL_SESSION_new")
        suite = bytes([0x13, len(self.psk.key) // 16 - 1])
        _libssl.SSL_SESSION_set1_master_key(session, self.psk.key, c_size_t(len(self.psk.key)))
        _libssl.SSL_SESSION_set_cipher(session, _new("SSL_CIPHER_find", self._ssl, suite))
        _libssl.SSL_SESSION_set_protocol_version(session, _TLS_1_3)
        return session.value

    def _use(self, _ssl: Any, _hash: Any, identity: Any, length: Any, session: Any) -> int:
        identity[0], length[0], session[0] = self._identity, len(self._identity), self._session()
        return 1

    def _find(self, _ssl: Any, identity: int, length: int, session: Any) -> int:
        is_known = ctypes.string_at(identity, length) == self._identity
        session[0] = self._session() if is_known else None
        return 1

    def output(self) -> bytes:
        """Takes the records that wait to be sent."""
        records = b""
        while (count := _libssl.BIO_read(self._out, self._buffer, len(self._buffer))) > 0:
            records += ctypes.string_at(self._buffer, count)
        return records

    def _fill(self) -> bool:
        records = self.raw.recv(1 << 18)
        _libssl.BIO_write(self._in, records, len(records))
        return bool(records)

    def step(self) -> bool:
        """Takes the handshake as far as it goes without more input; true once it is done."""
        _libssl.ERR_clear_error()
        result = _libssl.SSL_do_handshake(self._ssl)
        if result != 1 and _libssl.SSL_get_error(self._ssl, result) != _WANT_READ:
            raise HandshakeError("the handshake was refused")
        return bool(result == 1)

    def handshake(self) -> "TlsSocket":
        while not self.step():
            self.raw.sendall(self.output())
            if not self._fill():
                raise HandshakeError("the peer closed the connection")
        self.raw.sendall(self.output())
        assert _libssl.SSL_session_reused(self._ssl), "the key was not used"
        return self

    def update_keys(self) -> None:
        """The next send changes our keys, and asks the peer to change its own."""
        assert _libssl.SSL_key_update(self._ssl, 1)

    def pad_to(self, block_bytes: int) -> None:
        assert _libssl.SSL_set_block_padding(self._ssl, c_size_t(block_bytes))

    def seal(self, data: bytes) -> bytes:
        assert _libssl.SSL_write(self._ssl, data, len(data)) == len(data)
        return self.output()

    def send(self, data: bytes | memoryview) -> int:
        self.raw.sendall(self.seal(bytes(data)))
        return len(data)

    def read_available(self) -> bytes | None:
        """Receives once. Gives the data of the records that this completes, or None at the end."""
        return self.read_buffered() if self._fill() else None

    def read_buffered(self) -> bytes:
        pieces = []
        _libssl.ERR_clear_error()
        while (count := _libssl.SSL_read(self._ssl, self._buffer, len(self._buffer))) > 0:
            pieces.append(ctypes.string_at(self._buffer, count))
        error = _libssl.SSL_get_error(self._ssl, count)
        if error not in (_WANT_READ, _ZERO_RETURN):
            reason = _function("ERR_peek_error", c_long)() & _REASON_MASK
            assert reason > _FIRST_ALERT_REASON, "libssl refused a record"
            self.fatal_alert = reason - _FIRST_ALERT_REASON
        self.saw_close_notify = error == _ZERO_RETURN
        return b"".join(pieces)

    def recv(self, _: int) -> bytes:
        while (data := self.read_available()) == b"":
            pass
        return data or b""

    def close(self) -> None:
        self.raw.close()
        _libssl.SSL_free(self._ssl)
        self._ssl = c_void_p()
