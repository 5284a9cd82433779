"""Seeds for text and stored formats."""

import json
import struct
import uuid
from typing import Any

from steps import BLOCK, BLOCKS, NQN, SECRET, UUID, Seeds, Targets

from harness import ROOT

INI = [
    "[Global]\nReactorMask 0x3\nNoPci Yes\nPciWhitelist 0:0.0\n[Rpc]\nEnable Yes\nListen /a",
    "[Malloc]\nNumberOfLuns 2\nLunSizeInMB 4\nBlockSize 4096\n[Split]\nSplit Malloc0 2 1",
    "[Null]\nDev Null0 8 512 # a\n[BdevError]\nBdevError Null0\n[QoS]\nLimit_IOPS Null0 20000",
    '[AIO]\nAIO "a b" File \\\n512\n[Uring]\nURING a b\n[Ceph]\nCeph pool image 512',
    "[Nvme]\nTransportID 'trtype:PCIe traddr:0:0.0' a\nTimeoutUsec 3\nActionOnTimeout Reset\n"
    f"HostNQN {NQN}\nHotplugEnable Yes\n[Gpt]\nDisable Yes\n[Bdev]\nBdevIoPoolSize 9",
    "[Nvmf]\nMaxSubsystems 9\n[Transport]\nType TCP\nMaxQueueDepth 32\n[Subsystem1]\n"
    f"NQN {NQN}\nListen TCP [::1]:4420\nHost {NQN}\nSN a\nMode Virtual\nNamespace a 1 {UUID}",
    "[VhostScsi0]\nName a\nTarget 0 b\nCpumask 1\n[VhostBlk0]\nName b\nDev c\nReadOnly no\n"
    "[VhostNvme0]\nName c\nNumberOfQueues 2\nNamespace d\n[Pmem]\nBlk a\n[Ioat]\nEnable Yes",
]
VALUES = {"bool": True, "string": "a", "uuid": UUID, "strings": ["a"], "map": {"a": "b"}}


def ini() -> Seeds:
    yield from (text.encode() for text in INI)
    yield INI[1].encode("utf-16")


def names() -> Seeds:
    yield f"trtype:TCP adrfam:IPv6 traddr:::1 trsvcid:4420 subnqn:{NQN} ns:1 priority:1".encode()
    yield f"trtype=RDMA traddr=127.0.0.1 hostnqn={NQN} hostaddr=a hostsvcid=1 alt_traddr=b".encode()
    yield from (b"trtype:PCIe traddr:0000.60.00.0", b"trtype:VFIOUSER traddr:/a")
    yield from (SECRET.encode(), SECRET.replace("DHHC-1:00", "NVMeTLSkey-1:01").encode())
    yield from (f"NVMe0R01 {NQN} {NQN}".encode(), f"NVMe1R01 {NQN} {NQN} {'A' * 43}=".encode())


def example(param: dict[str, Any]) -> object:
    if "params" in param:
        members = {name: example(each) for name, each in param["params"].items()}
        return members if param.get("type", "object") == "object" else [members]
    return param.get("default", VALUES.get(param.get("type", ""), param.get("min", 1)))


def rpc() -> Seeds:
    for path in sorted([*ROOT.glob("lib/*/rpc*.json"), *ROOT.glob("module/*/*/rpc*.json")]):
        for name, method in json.loads(path.read_text()).get("methods", {}).items():
            if "params" in method:
                yield json.dumps({"id": 1, "method": name, "params": example(method)}).encode()


def state() -> Seeds:
    config = json.loads((ROOT / "examples/nvmf_tcp.json").read_text())
    pending = [{"method": "bdev_null_delete", "params": {"name": "a"}, "seed": UUID}]
    yield json.dumps(config).encode()
    yield json.dumps(
        {"pollux_format": 1, "subsystems": [], "pending": pending, "replays": 1}
    ).encode()


def reservation_files() -> Seeds:
    key = f"{1:016x}"
    common = {"version": 1, "uuid": UUID, "type": 1}
    ours = {"format": "pollux-nvme-reservations", "persists": True, "generation": 2}
    spdk = {"ptpl": True, "rtype": 1, "crkey": 1, "bdev_uuid": UUID, "holder_uuid": UUID}
    for root in (
        {**common, **ours, "holder": UUID, "registrants": [{"host": UUID, "key": key}]},
        {**common, "holder": key, "registrants": [{"initiator": key, "key": key}]},
        {**spdk, "registrants": [{"rkey": 1, "host_uuid": UUID}]},
    ):
        yield json.dumps(root).encode()


def handover() -> Seeds:
    record = b"\1number\0\x81\1" + b"\2text\0\3abc\0" + b"\3fd\0\0"
    for way in range(9):
        yield bytes([way]) + record + (b"\4nested\0" + record + b"\0") * 2 + b"\0"


def gpt() -> Seeds:
    mbr = bytes(450) + b"\xee" + bytes(59) + b"\x55\xaa"
    places = (1, BLOCKS - 1, 4, BLOCKS - 4)
    header = struct.pack("<8sII8x4Q16xQII4x", b"EFI PART", 0x10000, 92, *places, 2, 2, 128)
    kinds = ("6527994e-2c5a-4eec-9613-8f5944074e8b", "7c5222bd-8f5d-4087-9c00-bf9843c7b58c")
    entries = b""
    for first, kind in zip((8, 32), kinds, strict=True):
        guids = uuid.UUID(kind).bytes_le + bytes([first]) * 16
        entries += guids + struct.pack("<QQ8x72s", first, first + 9, "dä😀".encode("utf-16-le"))
    yield mbr + header.ljust(BLOCK, b"\0") + entries


TARGETS: Targets = {
    each.__name__: each for each in (ini, names, rpc, state, reservation_files, handover, gpt)
}
