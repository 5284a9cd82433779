"""The memory of a pretended VM: files that a back end maps, and an allocator."""

import mmap
import os
from collections.abc import Iterator

PAGE = 4096


class SharedFile:
    """A memfd, or a file received from the back end, mapped whole."""

    def __init__(self, size: int, fd: int | None = None) -> None:
        if fd is None:
            fd = os.memfd_create("guest")
            os.ftruncate(fd, size)
        self.fd, self.size = fd, size
        self.data = mmap.mmap(fd, size)

    def close(self) -> None:
        self.data.close()
        os.close(self.fd)


class Region(SharedFile):
    """`size` bytes at a guest address, which begin `offset` bytes into their file."""

    # The monitor's own addresses are only names, and differ from the guest's to show any mix-up.
    MONITOR_BASE = 0x7000_0000_0000

    def __init__(self, address: int, size: int, offset: int = 0) -> None:
        super().__init__(offset + size)
        self.address, self.end, self.offset = address, address + size, offset
        self.next_free = address

    def allocate(self, size: int, align: int = 16) -> int:
        """Returns a guest address. Nothing is ever freed."""
        address = -(-self.next_free // align) * align
        self.next_free = address + size
        assert self.next_free <= self.end, "the region is full"
        return address

    def describe(self) -> tuple[int, int, int, int]:
        """Its guest address, size, monitor address and file offset."""
        return self.address, self.end - self.address, self.MONITOR_BASE + self.address, self.offset


class GuestMemory:
    """Reads and writes by guest address, across regions."""

    def __init__(self, regions: list[Region]) -> None:
        self.regions = regions

    def allocate(self, size: int, align: int = 16) -> int:
        return self.regions[0].allocate(size, align)

    def _pieces(self, address: int, size: int) -> Iterator[tuple[mmap.mmap, int, int]]:
        while size:
            region = next(r for r in self.regions if r.address <= address < r.end)
            start, count = region.offset + address - region.address, min(size, region.end - address)
            yield region.data, start, start + count
            address, size = address + count, size - count

    def read(self, address: int, size: int) -> bytes:
        return b"".join(data[start:end] for data, start, end in self._pieces(address, size))

    def write(self, address: int, content: bytes) -> None:
        for data, start, end in self._pieces(address, len(content)):
            data[start:end], content = content[: end - start], content[end - start :]

    def load16(self, address: int) -> int:
        """Reads in one access, as the other side may be writing."""
        data, start, end = next(self._pieces(address, 2))
        return int(memoryview(data)[start:end].cast("H")[0])

    def store16(self, address: int, value: int) -> None:
        data, start, end = next(self._pieces(address, 2))
        memoryview(data)[start:end].cast("H")[0] = value & 0xFFFF
