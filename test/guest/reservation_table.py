"""Runs in the guest. As three of Linux's controllers, tries each command under each reservation.

Usage: reservation_table.py HOLDER REGISTRANT STRANGER. The first two have the keys 1 and 2.
Prints, for each type and each host, the status of each command.
"""

import ctypes
import fcntl
import json
import struct
import sys
from typing import Any

NVME_IOCTL_IO_CMD = 0xC0484E43
ACQUIRE, RELEASE = 0x11, 0x15

# An opcode, its data, and dwords 10 and 11. Every one is about block 0, which stays zero.
COMMANDS: dict[str, tuple[Any, ...]] = {
    "read": (0x02, bytes(512)),
    "compare": (0x05, bytes(512)),
    "write": (0x01, bytes(512)),
    "flush": (0x00, b""),
    "write_zeroes": (0x08, b""),
    "deallocate": (0x09, struct.pack("<4xIQ", 1, 0), 0, 4),
    "copy": (0x19, struct.pack("<8xQ16x", 1)),
    "report": (0x0E, bytes(64), 15, 1),
}


def send(device: str, opcode: int, data: bytes, cdw10: int = 0, cdw11: int = 0) -> int:
    buffer = ctypes.create_string_buffer(data, len(data))
    address = ctypes.addressof(buffer) if data else 0
    command = struct.pack("<B3xI16xQ4x3I24x", opcode, 1, address, len(data), cdw10, cdw11)
    with open(device, "r+b", buffering=0) as file:
        status: Any = fcntl.ioctl(file, NVME_IOCTL_IO_CMD, bytearray(command))
    return int(status) & 0x7FF


def main() -> None:
    holder, table = sys.argv[1], {}
    for kind in range(1, 7):
        assert send(holder, ACQUIRE, struct.pack("<2Q", 1, 0), kind << 8) == 0
        table[kind] = [
            {name: send(device, *command) for name, command in COMMANDS.items()}
            for device in sys.argv[1:]
        ]
        assert send(holder, RELEASE, struct.pack("<Q", 1), kind << 8) == 0
    print(json.dumps(table))


if __name__ == "__main__":
    main()
