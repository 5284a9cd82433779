"""What the seeds share with fuzz.h."""

import struct
from collections.abc import Callable, Iterator

NQN = "nqn.2016-06.io.spdk:fuzz"
UUID = "11111111-2222-4333-8444-555555555555"
SECRET = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"
BLOCK, BLOCKS = 512, 256

Seeds = Iterator[bytes]
Targets = dict[str, Callable[[], Seeds]]


def step(kind: int, body: bytes = b"") -> bytes:
    return struct.pack("<BH", kind, len(body)) + body
