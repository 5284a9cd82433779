"""A host's side of DH-HMAC-CHAP, sharing nothing with lib/auth."""

import base64
import functools
import hashlib
import hmac
import itertools
import random
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from harness import nvme_command as nvme
from harness.nvme_command import Command
from harness.nvme_tcp import Queue

HASHES = {1: "sha256", 2: "sha384", 3: "sha512"}
GROUPS = ("null", "ffdhe2048", "ffdhe3072", "ffdhe4096", "ffdhe6144", "ffdhe8192")
# A message's type and identifier.
NEGOTIATE, CHALLENGE, REPLY, SUCCESS1, SUCCESS2 = b"\0\0", b"\1\1", b"\1\2", b"\1\3", b"\1\4"
FAILURE1, FAILURE2 = b"\0\xf1", b"\0\xf0"
# Explanations of a failure.
FAILED, NO_PROTOCOL, CONCATENATION, NO_HASH, NO_GROUP, BAD_PAYLOAD, BAD_MESSAGE = range(1, 8)
AUTH_REQUIRED, ASKS_FOR_AUTH = 0x191, 1 << 17
PROTOCOL = 0xE9010100

_transactions = itertools.count(1)


@functools.cache
def prime(group: int) -> int:
    """RFC 7919 builds each from the digits of e."""
    bits = int(GROUPS[group].removeprefix("ffdhe"))
    offset = (560316, 2625351, 5736041, 15705020, 10965728)[group - 1]
    e, term, n = 0, 1 << (bits - 130 + 64), 0
    while term:
        e, n = e + term, n + 1
        term //= n
    return (1 << bits) - (1 << (bits - 64)) + ((e >> 64) + offset << 64) - 1


@dataclass(frozen=True)
class Secret:
    raw: bytes
    hash_id: int = 0

    @staticmethod
    def seeded(seed: object, length: int = 32, hash_id: int = 0) -> "Secret":
        return Secret(random.Random(str(seed)).randbytes(length), hash_id)

    def text(self, prefix: str = "DHHC-1") -> str:
        encoded = base64.b64encode(self.raw + struct.pack("<I", zlib.crc32(self.raw))).decode()
        return f"{prefix}:{self.hash_id:02}:{encoded}:"

    def transformed(self, nqn: str) -> bytes:
        if not self.hash_id:
            return self.raw
        return hmac.digest(self.raw, nqn.encode() + b"NVMe-over-Fabrics", HASHES[self.hash_id])


class RefusedError(Exception):
    """The controller sent AUTH_Failure1."""

    def __init__(self, explanation: int) -> None:
        self.explanation = explanation
        super().__init__(f"authentication failed with explanation {explanation}")


def send_command(message: bytes) -> Command:
    return Command(nvme.FABRICS, 5, PROTOCOL, len(message), data=message)


def receive_command(length: int = 4096) -> Command:
    return Command(nvme.FABRICS, 6, PROTOCOL, length, length=length)


@dataclass
class Host:
    """What a host knows and offers."""

    secret: Secret
    controller_secret: Secret | None = None
    hashes: Sequence[int] = (1, 2, 3)
    groups: Sequence[int] = (0,)


class Transaction:
    """`run` does it all; a test of faults takes the steps itself."""

    def __init__(self, queue: Queue, host: Host, subnqn: str, hostnqn: str = nvme.HOST_NQN) -> None:
        self.queue, self.host, self.subnqn, self.hostnqn = queue, host, subnqn, hostnqn
        self.id = next(_transactions) & 0xFFFF
        self.hash_id = self.group = 0
        self.challenge = b""
        self._awaited = b""

    def send(self, message: bytes) -> None:
        self.queue.check(send_command(message))

    def receive(self, kind: bytes) -> bytes:
        message = self.queue.check(receive_command()).data
        if message[:2] == FAILURE1:
            assert message[6] == 1
            raise RefusedError(message[7])
        assert message[:6] == self.header(kind), message[:16]
        return message

    def header(self, kind: bytes) -> bytes:
        return kind + struct.pack("<2xH", self.id)

    def negotiate(self) -> bytes:
        hashes, groups = bytes(self.host.hashes), bytes(self.host.groups)
        offer = struct.pack("<BxBB30s30s", 1, len(hashes), len(groups), hashes, groups)
        return self.header(NEGOTIATE) + b"\0\1" + offer

    def reply(self, message: bytes, own_challenge: bytes | None = None) -> bytes:
        """The answer to a DH-HMAC-CHAP_Challenge."""
        size, self.hash_id, self.group, dh_size, sequence = struct.unpack_from(
            "<BxBBHI", message, 6
        )
        assert self.hash_id in self.host.hashes and self.group in self.host.groups and sequence
        self.challenge, theirs = message[16 : 16 + size], message[16 + size :][:dh_size]
        value, session = self._agree(theirs)
        secret, mutual = self.host.secret, self.host.controller_secret
        response = self._prove(secret, b"HostHost", session, self.challenge, sequence)
        own = own_challenge or (random.Random(self.id).randbytes(size) if mutual else bytes(size))
        if mutual:
            self._awaited = self._prove(mutual, b"Controller", session, own, 77)
        fields = struct.pack("<BxBxHI", size, bool(mutual), dh_size, 77)
        return self.header(REPLY) + fields + response + own + value

    def success2(self) -> bytes:
        return self.header(SUCCESS2) + bytes(10)

    def run(self) -> "Transaction":
        self.send(self.negotiate())
        self.send(self.reply(self.receive(CHALLENGE)))
        success = self.receive(SUCCESS1)
        assert success[8] == bool(self._awaited)
        if self._awaited:
            assert success[16 : 16 + success[6]] == self._awaited, "the controller's response"
            self.send(self.success2())
        return self

    def _agree(self, theirs: bytes) -> tuple[bytes, bytes]:
        if not self.group:
            assert not theirs
            return b"", b""
        modulus, private = prime(self.group), random.Random(self.id).getrandbits(64) | 2
        assert len(theirs) * 8 == modulus.bit_length()
        shared = pow(int.from_bytes(theirs), private, modulus).to_bytes(len(theirs))
        session = hashlib.new(HASHES[self.hash_id], shared).digest()
        return pow(2, private, modulus).to_bytes(len(theirs)), session

    def _prove(
        self, secret: Secret, role: bytes, session: bytes, challenge: bytes, sequence: int
    ) -> bytes:
        own, other = (self.hostnqn, self.subnqn)[:: 1 if role == b"HostHost" else -1]
        if session:
            challenge = hmac.digest(session, challenge, HASHES[self.hash_id])
        text = challenge + struct.pack("<IHx", sequence, self.id) + role
        text += f"{own}\0{other}".encode()
        return hmac.digest(secret.transformed(own), text, HASHES[self.hash_id])
