"""A VM on an NVMe/TCP disk with digests."""

import contextlib
import os
import threading

import pytest

from harness import wait_for
from harness.initiator import Initiator
from harness.scripted_target import CONNECT, NQN, ScriptedTarget
from harness.tcp_target import noise, two_cores
from harness.vhost_user import FrontEnd
from harness.virtio_blk import OUT, Disk
from harness.virtqueue import Buffer


@pytest.fixture
def target():
    with ScriptedTarget() as scripted:
        yield scripted


@pytest.fixture
def initiator(target, start_daemon):
    return Initiator(start_daemon("vhost", *two_cores()))


def attach(initiator, target, **params):
    initiator.attach(target.port, subnqn=NQN, hdgst=True, ddgst=True, **params)


@contextlib.contextmanager
def vm_disk(daemon, **params):
    daemon.vhost_create_blk_controller(ctrlr="disk", dev_name="Nvme0n1", **params)
    with FrontEnd(daemon.dir / "disk") as vm:
        yield Disk(vm.start_queue(0, 256))
    wait_for(lambda: not daemon.vhost_get_controllers()[0]["sessions"])
    daemon.vhost_delete_controller(ctrlr="disk")


@pytest.mark.parametrize("pages", [3, 32], ids=["arrives whole", "arrives in parts"])
def test_a_read_names_the_same_page_twice(initiator, target, pages):
    data = noise(4096 * pages)
    target.disk[: len(data)] = data
    attach(initiator, target)
    with vm_disk(initiator.daemon) as disk:
        page = Buffer(disk.queue.memory.allocate(4096), 4096)
        got = disk.read(0, 4096, *[page] * (pages - 1))
    assert got == data[:4096] + data[-4096:] * (pages - 1)
    assert "digest" not in initiator.daemon.log


def test_the_vm_changes_a_page_while_it_is_being_written(initiator, target):
    size, release = 1 << 17, threading.Event()
    target.identify_fields = [(1792, 4, (64 + size) // 16)]
    attach(initiator, target)
    with vm_disk(initiator.daemon) as disk:
        memory = disk.queue.memory
        buffer = Buffer(memory.allocate(size), size)
        target.script = lambda _link, request: request.is_write and not release.wait(60)
        # More than the sockets hold, so that some have their digest but are still unsent.
        requests = [disk.submit(OUT, 0, [buffer]) for _ in range(80)]
        wait_for(lambda: any(request.is_write for request in target.requests))
        initiator.daemon.bdev_nvme_get_io_paths()
        memory.write(buffer.address, noise(size))
        release.set()
        disk.finish(*requests)
    assert not target.complaints


def test_a_controller_with_one_queue_lends_it_to_each_core_in_turn(initiator, target):
    cores = sorted(os.sched_getaffinity(0))[:2]
    attach(initiator, target, num_io_queues=1)
    for seed, core in enumerate(cores * 2):
        with vm_disk(initiator.daemon, cpumask=hex(1 << core)) as disk:
            disk.write(0, noise(4096, seed))
            assert target.disk[:4096] == noise(4096, seed)
    queue_ids = [r.cdw10 >> 16 for r in target.requests if (r.opcode, r.nsid) == (0x7F, CONNECT)]
    assert queue_ids.count(0) == 1 and set(queue_ids) == {0, 1}
