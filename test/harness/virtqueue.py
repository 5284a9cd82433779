"""The driver's side of split and packed virtqueues.

It kicks only when the device asks, and looks for completions only after an interrupt, so a lost
notification in either direction shows as a timeout.
"""

import os
import select
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.guest_memory import PAGE, GuestMemory

NEXT, WRITE, INDIRECT = 1, 2, 4
AVAILABLE, USED, WRAP = 1 << 7, 1 << 15, 1 << 15
# What a buffer holds before the device writes to it.
UNTOUCHED = 0xEE
TIMEOUT_S = 20


class Buffer(NamedTuple):
    address: int
    size: int


class Descriptor(NamedTuple):
    address: int
    size: int
    flags: int


@dataclass(eq=False)
class Request:
    memory: GuestMemory
    writable: list[Buffer]
    written: int | None = None  # the used length, once it has completed

    @property
    def data(self) -> bytes:
        """The contents of its writable buffers."""
        return b"".join(self.memory.read(*buffer) for buffer in self.writable)


def fence() -> None:
    """Taking a lock orders earlier stores before later loads."""
    threading.Lock().acquire()


def drain(eventfd: int, timeout: float = 0) -> int:
    """Returns how often it has been signalled, after waiting up to `timeout` for the first."""
    poller = select.poll()
    poller.register(eventfd, select.POLLIN)
    return os.eventfd_read(eventfd) if poller.poll(timeout * 1000) else 0


class Virtqueue(ABC):
    def __init__(self, memory: GuestMemory, index: int, size: int, event_index: bool) -> None:
        self.memory, self.index, self.size, self.event_index = memory, index, size, event_index
        self.descriptors = memory.allocate(16 * size, PAGE)
        self.driver_area = memory.allocate(6 + 2 * size, PAGE)
        self.device_area = memory.allocate(6 + 8 * size, PAGE)
        self.kick_fd, self.call_fd, self.error_fd = (os.eventfd(0) for _ in range(3))
        self.in_flight: dict[int, Request] = {}
        self.kicks = self.interrupts = 0

    def close(self) -> None:
        for fd in self.kick_fd, self.call_fd, self.error_fd:
            os.close(fd)

    def _place(self, part: bytes | int | Buffer) -> Buffer:
        if isinstance(part, Buffer):
            return part
        content = bytes([UNTOUCHED]) * part if isinstance(part, int) else part
        buffer = Buffer(self.memory.allocate(len(content)), len(content))
        self.memory.write(buffer.address, content)
        return buffer

    def submit(
        self,
        readable: Sequence[bytes | Buffer] = (),
        writable: Sequence[int | Buffer] = (),
        indirect: bool = False,
    ) -> Request:
        """Offers a descriptor for each part: bytes to send, a size to receive, or a Buffer."""
        request = Request(self.memory, [self._place(part) for part in writable])
        chain = [Descriptor(*self._place(part), 0) for part in readable]
        chain += [Descriptor(*buffer, WRITE) for buffer in request.writable]
        if indirect:
            chain = [Descriptor(*self._place(self.table(chain)), INDIRECT)]
        return self.offer(chain, request)

    def offer(self, chain: Sequence[Descriptor], request: Request | None = None) -> Request:
        """Links and offers descriptors, whatever they say, and kicks if the device wants that."""
        request = request or Request(self.memory, [])
        self.in_flight[self._add(chain)] = request
        fence()
        if self.wants_kick():
            self.kick()
        return request

    def kick(self) -> None:
        self.kicks += 1
        os.eventfd_write(self.kick_fd, 1)

    def reap(self) -> list[Request]:
        """Takes what has completed, and asks for an interrupt at the next completion."""
        done: list[Request] = []
        while True:
            self.ask_for_interrupt()
            fence()
            if not (used := self._take_used()):
                return done
            assert used[0] in self.in_flight, f"request {used[0]} completed, but is not in flight"
            done.append(self.in_flight.pop(used[0]))
            done[-1].written = used[1]

    def wait(self, *requests: Request) -> None:
        while any(request.written is None for request in requests):
            count = drain(self.call_fd, TIMEOUT_S)
            assert count, f"no interrupt from queue {self.index}"
            self.interrupts += count
            self.reap()

    def run(
        self,
        readable: Sequence[bytes | Buffer] = (),
        writable: Sequence[int | Buffer] = (),
        indirect: bool = False,
    ) -> Request:
        request = self.submit(readable, writable, indirect)
        self.wait(request)
        return request

    def wait_until_broken(self) -> None:
        assert drain(self.error_fd, TIMEOUT_S), f"queue {self.index} has reported no error"

    @abstractmethod
    def table(self, chain: Sequence[Descriptor]) -> bytes:
        """The indirect table for a chain."""

    @abstractmethod
    def guess_base(self) -> int:
        """Where QEMU would start the ring without a word from the back end."""

    @abstractmethod
    def wants_kick(self) -> bool:
        """Whether the device asks to hear of the chain that was added last."""

    @abstractmethod
    def ask_for_interrupt(self, skip: int | None = 0) -> None:
        """Asks for one after `skip` more used entries (which takes EVENT_IDX), or for none."""

    @abstractmethod
    def _add(self, chain: Sequence[Descriptor]) -> int:
        """Returns the chain's id."""

    @abstractmethod
    def _take_used(self) -> tuple[int, int] | None:
        """The next used id and length."""


class SplitQueue(Virtqueue):
    def __init__(self, memory: GuestMemory, index: int, size: int, event_index: bool) -> None:
        super().__init__(memory, index, size, event_index)
        self.free = list(range(size))
        self.chains: dict[int, list[int]] = {}
        self.next_available = self.next_used = 0

    @staticmethod
    def _encode(descriptor: Descriptor, following: int | None) -> bytes:
        flags = descriptor.flags | (0 if following is None else NEXT)
        return struct.pack("<QIHH", descriptor.address, descriptor.size, flags, following or 0)

    def table(self, chain: Sequence[Descriptor]) -> bytes:
        return b"".join(map(self._encode, chain, [*range(1, len(chain)), None]))

    def guess_base(self) -> int:
        return self.memory.load16(self.device_area + 2)

    def publish(self, head: int) -> None:
        self.memory.store16(self.driver_area + 4 + 2 * (self.next_available % self.size), head)
        self.next_available += 1
        self.memory.store16(self.driver_area + 2, self.next_available)

    def _add(self, chain: Sequence[Descriptor]) -> int:
        assert len(chain) <= len(self.free), "the ring is full"
        slots, self.free = self.free[: len(chain)], self.free[len(chain) :]
        for slot, encoded in zip(slots, map(self._encode, chain, [*slots[1:], None]), strict=True):
            self.memory.write(self.descriptors + 16 * slot, encoded)
        self.chains[slots[0]] = slots
        self.publish(slots[0])
        return slots[0]

    def wants_kick(self) -> bool:
        if not self.event_index:
            return not self.memory.load16(self.device_area) & 1
        wanted = self.memory.load16(self.device_area + 4 + 8 * self.size)
        return wanted == (self.next_available - 1) & 0xFFFF

    def ask_for_interrupt(self, skip: int | None = 0) -> None:
        if self.event_index:
            wanted = self.next_used + (-1 if skip is None else skip)
            self.memory.store16(self.driver_area + 4 + 2 * self.size, wanted)
        else:
            self.memory.store16(self.driver_area, skip is None)

    def _take_used(self) -> tuple[int, int] | None:
        if self.guess_base() == self.next_used & 0xFFFF:
            return None
        entry = self.device_area + 4 + 8 * (self.next_used % self.size)
        head, written = struct.unpack("<II", self.memory.read(entry, 8))
        self.next_used += 1
        self.free += self.chains.pop(head, [])
        return head, written


class PackedQueue(Virtqueue):
    """Its positions count descriptors from the start, without wrapping."""

    def __init__(self, memory: GuestMemory, index: int, size: int, event_index: bool) -> None:
        super().__init__(memory, index, size, event_index)
        self.lengths: dict[int, int] = {}
        self.next_available = self.next_used = 0

    def _is_first_lap(self, position: int) -> bool:
        return position // self.size % 2 == 0

    def _slot(self, position: int) -> int:
        return self.descriptors + 16 * (position % self.size)

    def table(self, chain: Sequence[Descriptor]) -> bytes:
        return b"".join(struct.pack("<QIHH", d.address, d.size, 0, d.flags) for d in chain)

    def guess_base(self) -> int:
        return WRAP << 16 | WRAP

    def _add(self, chain: Sequence[Descriptor]) -> int:
        first = self.next_available
        self.next_available += len(chain)
        assert self.next_available - self.next_used <= self.size, "the ring is full"
        buffer_id = next(i for i in range(self.size) if i not in self.lengths)
        self.lengths[buffer_id] = len(chain)
        for position, (address, size, flags) in reversed(list(enumerate(chain, first))):
            is_last = position + 1 == self.next_available
            lap = AVAILABLE if self._is_first_lap(position) else USED
            # Only the last descriptor's id counts.
            fields = struct.pack("<QIH", address, size, buffer_id if is_last else 0xDEAD)
            self.memory.write(self._slot(position), fields)
            self.memory.store16(self._slot(position) + 14, flags | lap | (0 if is_last else NEXT))
        return buffer_id

    def wants_kick(self) -> bool:
        return self.memory.load16(self.device_area + 2) != 1

    def ask_for_interrupt(self, skip: int | None = 0) -> None:
        wanted = self.next_used + (skip or 0)
        lap = WRAP if self._is_first_lap(wanted) else 0
        self.memory.store16(self.driver_area, wanted % self.size | lap)
        self.memory.store16(self.driver_area + 2, 1 if skip is None else 2 * self.event_index)

    def _take_used(self) -> tuple[int, int] | None:
        slot = self._slot(self.next_used)
        flags = self.memory.load16(slot + 14) & (AVAILABLE | USED)
        if flags != (AVAILABLE | USED if self._is_first_lap(self.next_used) else 0):
            return None
        written, buffer_id = struct.unpack("<IH", self.memory.read(slot + 8, 6))
        self.next_used += self.lengths.pop(buffer_id, 1)
        return buffer_id, written
