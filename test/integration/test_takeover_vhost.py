"""VMs stay attached to vhost-blk and vhost-scsi through a takeover."""

import os
import socket
import struct

import pytest

from harness import virtio_blk as blk
from harness import virtio_scsi as scsi
from harness import wait_for
from harness.tcp_target import noise, two_cores
from harness.vhost_user import HEADER, VERSION, FrontEnd, Message
from harness.virtqueue import Descriptor

RESCAN = (1, 1, 1)
REGISTER, RESERVE, WRITE_EXCLUSIVE, READ_KEYS = 0, 1, 1, 0


@pytest.fixture(scope="module")
def shared_daemon(start_module_daemon):
    daemon = start_module_daemon("vhost", *two_cores())
    for name in ("ram", "base", "shared", "late"):
        daemon.bdev_malloc_create(name=name, num_blocks=8192, block_size=512)
    blk.add_slow_disk(daemon, "slow", "base", read_us=400_000)
    for name in ("ram", "slow"):
        daemon.vhost_create_blk_controller(ctrlr=name, dev_name=name)
    for name in ("a", "b"):
        daemon.vhost_create_scsi_controller(ctrlr=name)
        daemon.vhost_scsi_controller_add_target(ctrlr=name, scsi_target_num=0, bdev_name="shared")
    return daemon


@pytest.fixture
def daemon(shared_daemon):
    with shared_daemon.no_leaks():
        yield shared_daemon


def test_rings_go_on_where_they_were_and_requests_in_flight_end_once(daemon):
    with (
        FrontEnd(daemon.dir / "slow") as split,
        FrontEnd(daemon.dir / "slow", True, True) as packed,
    ):
        disks, reads = [], []
        for sector, vm in enumerate((split, packed)):
            vm.track_inflight(2, 16)
            disks += [blk.Disk(vm.start_queue(index, 16)) for index in range(2)]
            for _ in range(7):
                disks[-1].write(sector, noise(512, sector))
            reads.append(disks[-1].submit(blk.IN, sector, writable=[512]))
        listed = [c["sessions"] for c in daemon.vhost_get_controllers(name="slow")]
        daemon.take_over()
        for sector, (disk, read) in enumerate(zip(disks[1::2], reads, strict=True)):
            disk.finish(read)
            assert read.data[:-1] == noise(512, sector)
        for disk in disks * 20:
            disk.write(9, bytes(512))
        now = [c["sessions"] for c in daemon.vhost_get_controllers(name="slow")]
        assert [s["name"] for s in now[0]] == [s["name"] for s in listed[0]]
        assert split.stop_queue(disks[1].queue) == 7 + 1 + 20


def test_a_session_goes_on_from_any_point_of_its_setup(daemon):
    path = daemon.dir / "ram"
    with FrontEnd(path) as stopped, FrontEnd(path) as halfway, FrontEnd(path) as migrating:
        idle = blk.Disk(stopped.start_queue())
        idle.write(0, b"s" * 512)
        base = stopped.stop_queue(idle.queue)
        waiting = idle.submit(blk.IN, 0, writable=[512])
        broken = stopped.start_queue(1)
        broken.offer([Descriptor(0, 17, 4)])
        broken.wait_until_broken()

        call_fd = os.eventfd(0)
        message = HEADER.pack(Message.SET_VRING_CALL, VERSION, 8) + bytes(8)
        socket.send_fds(halfway.socket, [message[:15]], [call_fd])
        os.close(call_fd)

        logged = blk.Disk(migrating.start_queue())
        log = migrating.start_logging()
        daemon.take_over()

        assert not idle.queue.reap()
        stopped.resume_queue(idle.queue, base)
        idle.finish(waiting)
        assert waiting.data[:-1] == b"s" * 512
        halfway.socket.sendall(message[15:])
        assert blk.Disk(halfway.start_queue()).read(0, 512) == b"s" * 512
        read = logged.submit(blk.IN, 0, writable=[4096])
        logged.finish(read)
        page = read.writable[0].address // 4096
        assert log.data[page // 8] >> page % 8 & 1


def test_a_controller_that_has_lost_its_disk_keeps_its_vm(daemon):
    daemon.bdev_null_create(name="doomed", num_blocks=64, block_size=512)
    daemon.vhost_create_blk_controller(ctrlr="orphan", dev_name="doomed")
    with FrontEnd(daemon.dir / "orphan") as vm:
        disk = blk.Disk(vm.start_queue())
        daemon.bdev_null_delete(name="doomed")
        daemon.take_over()
        assert disk.run(blk.IN, 0, writable=[512]) == blk.IOERR
        assert vm.ask_u64(Message.GET_FEATURES) == vm.offered
    daemon.vhost_delete_controller(ctrlr="orphan")


def reserve_out(host, action, key=0, new_key=0):
    cdb = struct.pack(">BBB2xIx", 0x5F, action, WRITE_EXCLUSIVE, 24)
    return host.run(cdb, [struct.pack(">QQ8x", key, new_key)]).outcome


def test_scsi_reservations_attentions_and_events_carry_over(daemon):
    read_keys = struct.pack(">BB5xHx", 0x5E, READ_KEYS, 16)
    with FrontEnd(daemon.dir / "a") as first, FrontEnd(daemon.dir / "b") as second:
        holder, other = scsi.Host(first), scsi.Host(second)
        holder.ready()
        assert reserve_out(holder, REGISTER, new_key=7) == reserve_out(holder, RESERVE, 7) == "good"
        keys = holder.run(read_keys, into=[16]).data
        daemon.vhost_scsi_controller_add_target(ctrlr="a", scsi_target_num=1, bdev_name="late")
        daemon.take_over()

        assert holder.run(scsi.write_cdb(0, 1), [b"h" * 512]).outcome == "good"
        assert holder.run(read_keys, into=[16]).data == keys
        assert other.probe() == "6/29/00"
        assert other.run(scsi.write_cdb(0, 1), [bytes(512)]).outcome == "conflict"
        assert other.run(scsi.read_cdb(0, 1), into=[512]).data == b"h" * 512
        assert holder.next_event() == RESCAN
    daemon.vhost_scsi_controller_remove_target(ctrlr="a", scsi_target_num=1)


def test_another_socket_folder_is_refused(daemon, tmp_path):
    assert "Give the same -S" in daemon.refused_takeover("-S", tmp_path)
    with FrontEnd(daemon.dir / "ram") as vm:
        blk.Disk(vm.start_queue()).write(0, bytes(512))
    wait_for(lambda: not daemon.resources()["sessions"])
