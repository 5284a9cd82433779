"""The NVM command set, on a disk that finishes in the call and on one that finishes later."""

import random

import pytest

from harness import nvme_command as nvme
from harness import nvmf_rig as rig
from harness.nvme_command import Command, field
from harness.nvmf_rig import Subsystem, refusal
from harness.tcp_target import DELAYED, DISK_BLOCKS, RAM, TcpTarget, noise, two_cores

COMPARE_FAILURE = 0x285

on_both_disks = pytest.mark.parametrize("nsid", [RAM, DELAYED])


@pytest.fixture(scope="module")
def target(start_module_daemon):
    return TcpTarget(start_module_daemon("nvmf_tgt", *two_cores()))


@pytest.fixture
def queue(target):
    with target.daemon.no_leaks(), target.connect() as host:
        yield host.io_queue()


@on_both_disks
def test_random_commands_agree_with_a_model(queue, nsid, size):
    blocks, chance = 256, random.Random(nsid)
    model = bytearray(noise(blocks * 512))
    queue.check(nvme.write(0, bytes(model), nsid))

    def some_range():
        first = chance.randrange(blocks)
        count = chance.randint(1, min(40, blocks - first))
        return first, count, slice(512 * first, 512 * (first + count))

    for step in range(size(200, 20000)):
        first, count, part = some_range()
        kind = chance.choice(["write", "write", "zero", "deallocate", "compare", "flush"])
        if kind == "write":
            model[part] = data = noise(512 * count, step)
            queue.check(nvme.write(first, data, nsid, fua=step % 2))
        elif kind == "zero":
            model[part] = bytes(512 * count)
            queue.check(nvme.write_zeroes(first, count, nsid))
        elif kind == "deallocate":
            other_first, other_count, other_part = some_range()
            model[part], model[other_part] = bytes(512 * count), bytes(512 * other_count)
            queue.check(nvme.deallocate([(first, count), (0, 0), (other_first, other_count)], nsid))
        elif kind == "compare":
            data = model[part]
            queue.check(nvme.compare(first, bytes(data), nsid))
            data[chance.randrange(len(data))] ^= 1
            assert refusal(queue, nvme.compare(first, bytes(data), nsid)) == COMPARE_FAILURE
        else:
            queue.check(nvme.flush(chance.choice([nsid, rig.ALL_NAMESPACES])))
        first, count, part = some_range()
        assert queue.check(nvme.read(first, count, nsid)).data == model[part], step
    assert queue.check(nvme.read(0, blocks, nsid)).data == model


@on_both_disks
def test_a_range_past_the_end_changes_nothing(queue, nsid):
    last, data = DISK_BLOCKS - 1, noise(512)
    queue.check(nvme.write(last, data, nsid))
    for first in (last, 2**64 - 1):
        for command in (
            nvme.read(first, 2, nsid),
            nvme.write(first, bytes(1024), nsid),
            nvme.compare(first, bytes(1024), nsid),
            nvme.write_zeroes(first, 2, nsid),
            nvme.deallocate([(last, 1), (first, 2)], nsid),
        ):
            assert refusal(queue, command) == rig.OUT_OF_RANGE
    assert queue.check(nvme.read(last, 1, nsid)).data == data


@on_both_disks
def test_dataset_management(queue, nsid):
    data = noise(256 * 512)
    queue.check(nvme.write(0, data, nsid))
    command = nvme.deallocate([(lba, 1) for lba in range(256)], nsid)
    command.cdw11 = 3  # hints alone
    queue.check(command)
    assert queue.check(nvme.read(0, 256, nsid)).data == data
    command.cdw11 = 4
    queue.check(command)
    assert queue.check(nvme.read(0, 256, nsid)).data == bytes(len(data))


def test_bad_commands(queue):
    for nsid in (0, 3, 33, 0xFFFFFFFE):
        for command in (nvme.read(0, 1, nsid), nvme.flush(nsid), nvme.deallocate([(0, 1)], nsid)):
            assert refusal(queue, command) == rig.INVALID_NAMESPACE
    assert refusal(queue, nvme.write_zeroes(0, 1, rig.ALL_NAMESPACES)) == rig.INVALID_NAMESPACE
    assert refusal(queue, nvme.read(0, 257)) == rig.INVALID_FIELD
    assert refusal(queue, Command(0x02, RAM, length=512, flags=0x41)) == rig.INVALID_FIELD


def test_a_read_only_disk(target, tmp_path):
    data = noise(4096)
    (tmp_path / "disk").write_bytes(data)
    file = {"filename": str(tmp_path / "disk"), "block_size": 4096, "readonly": True}
    subsystem = Subsystem(target.daemon)
    subsystem.add(target.daemon.bdev_aio_create(name="read_only", **file))
    with subsystem.connect() as host:
        queue = host.io_queue()
        assert host.identify(0, 1)[99] == 1
        for command in (nvme.write(0, data, block_size=4096), nvme.write_zeroes(0, 1)):
            assert refusal(queue, command) == rig.WRITE_PROTECTED
        assert refusal(queue, nvme.deallocate([(0, 1)])) == rig.WRITE_PROTECTED
        queue.check(nvme.flush())
        assert queue.check(nvme.read(0, 1, block_size=4096)).data == data


def test_retry_delays_and_masked_commands(start_daemon):
    daemon = start_daemon("nvmf_tgt", "--wait-for-rpc")
    daemon.nvmf_set_crdt(crdt1=3, crdt3=5)
    daemon.framework_start_init()
    daemon.nvmf_create_transport(trtype="TCP", masked_oncs=["nvmcmps", "nvmwzsv"])
    subsystem = Subsystem(daemon)
    disk = subsystem.add_faulty()
    daemon.bdev_error_inject_error(name=disk, io_type="read", error_type="failure", num=2)
    with subsystem.connect() as host:
        queue, identity = host.io_queue(), host.identify(1)
        assert [field(identity, at, 2) for at in (128, 130, 132, 520)] == [3, 0, 5, 0x134]
        for delay in (0, 1):
            host.admin.check(nvme.set_feature(0x16, 0, data=bytes([delay]).ljust(512, b"\0")))
            failed = queue.execute(nvme.read(0, 1))
            assert (failed.status, failed.dnr, failed.crd) == (rig.INTERNAL_ERROR, False, delay)
        for command in (nvme.compare(0, bytes(512)), nvme.write_zeroes(0, 1)):
            assert refusal(queue, command) == rig.INVALID_OPCODE
