"""Linux uses virtio-blk disks, in Debian 12's QEMU. One boot serves every test."""

import json
import os
import socket

import pytest

from harness import wait_for
from harness.qmp import Monitor

MIB = 1 << 20

SCRIPT = r"""
modprobe -a virtio_blk ext4 crc32c_generic
await test -b /dev/vdc

verify() {
    fio --output-format=json --ioengine=libaio --direct=1 --iodepth=32 --rw=randwrite \
        --bsrange=4k-256k --verify=crc32c --verify_state_save=0 --size="$FIO_MIB"m "$@"
}
file_system() {
    mkfs.ext4 -q /dev/vdb
    mkdir /tmp/mnt
    mount /dev/vdb /tmp/mnt
    cp /usr/bin/bash /tmp/mnt/kept
    dd if=/dev/zero of=/tmp/mnt/gone bs=1M count=16 conv=fsync status=none
    rm /tmp/mnt/gone
    sync
    host before_trim
    fstrim /tmp/mnt
    host after_trim
    umount /tmp/mnt
    fsck.ext4 -fn /dev/vdb
    mount -o ro /dev/vdb /tmp/mnt
    cmp /usr/bin/bash /tmp/mnt/kept
    umount /tmp/mnt
}
zeroes() {
    blkdiscard --force --zeroout --offset 4096 --length 1m /dev/vda
    cmp -i 4096:0 -n 1048576 /dev/vda /dev/zero
}
resize() {
    host grow
    await grep -qx $((128 * 2048)) /sys/block/vdb/size
    dd if=/dev/vdb of=/dev/null bs=1M skip=127 iflag=direct
}
hot_plug() {
    host plug
    await test -b /dev/vdd
    cmp -n 1048576 /dev/vda /dev/vdd
    host unplug
    await test ! -e /dev/vdd
}
# Programs get movable memory first, so fio's buffers lie in what was added.
add_memory() {
    echo online_movable >/sys/devices/system/memory/auto_online_blocks
    until [[ -e added ]]; do
        dd if=/dev/vda of=/dev/null bs=1M count=8 iflag=direct status=none
    done &
    host add_memory
    await grep -q Movable /proc/buddyinfo
    touch added
    wait $!
    verify --name=after --filename=/dev/vda --size=4m
}
restart() {
    verify --name=restart --filename=/dev/vdb --size=4m &
    host kill_under_io
    wait $!
}

cd /sys/block
record ram cat vda/{serial,size,ro,queue/{logical,physical}_block_size}
record queues ls vda/mq
record features cat vd{a,b}/device/features
record read_only cat vdc/ro
cd /tmp
record fio verify --name=split --filename=/dev/vda --name=packed --filename=/dev/vdb
record zeroes zeroes
record file_system file_system
record hot_plug hot_plug
record add_memory add_memory
record resize resize
record restart restart
record log dmesg --level=err,crit,alert,emerg
"""


@pytest.fixture(scope="module")
def allocated():
    """How many bytes the file takes up, at each of the moments that the script names."""
    return {}


@pytest.fixture(scope="module")
def result(start_module_daemon, guest, size, allocated):
    path, config = guest.folder / "disk", guest.folder / "config.json"
    path.touch()
    os.truncate(path, 64 * MIB)
    config.write_text('{"subsystems": []}')
    daemon = start_module_daemon("vhost", "--lcores", "0@0,1@0", "-c", config)
    daemon.bdev_malloc_create(name="ram", num_blocks=16384, block_size=4096)
    daemon.bdev_aio_create(name="file", filename=str(path), block_size=512)
    daemon.vhost_create_blk_controller(ctrlr="a", dev_name="ram")
    daemon.vhost_create_blk_controller(ctrlr="b", dev_name="file")
    daemon.vhost_create_blk_controller(ctrlr="c", dev_name="ram", readonly=True)
    saved = [
        {"subsystem": name, "config": daemon.framework_get_config(name=name)}
        for name in ("bdev", "vhost_blk")
    ]
    config.write_text(json.dumps({"subsystems": saved}))

    def measure(moment):
        return lambda: allocated.update({moment: path.stat().st_blocks * 512})

    def grow():
        os.truncate(path, 128 * MIB)
        daemon.bdev_aio_rescan(name="file")
        daemon.bdev_set_qos_limit(name="file", rw_mbytes_per_sec=1)

    def kill_under_io():
        def in_flight():
            return daemon.vhost_get_controllers(name="b")[0]["sessions"][0]["inflight_task_cnt"]

        wait_for(lambda: in_flight() > 4, timeout=60)
        daemon.kill()
        daemon.start().wait_for_log("b: queue . resumes")

    def tell_qemu(command, /, **arguments):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(daemon.dir / "qmp"))
            with connection.makefile("rw") as stream:
                Monitor(stream).execute(command, **arguments)

    def plug():
        daemon.vhost_create_blk_controller(ctrlr="d", dev_name="ram")
        address = {"type": "unix", "data": {"path": str(daemon.dir / "d")}}
        backend = {"type": "socket", "data": {"addr": address, "server": False}}
        tell_qemu("chardev-add", id="d", backend=backend)
        tell_qemu("device_add", driver="vhost-user-blk-pci", id="disk", chardev="d", bus="bay")

    def add_memory():
        memfd = {"qom-type": "memory-backend-memfd", "size": 128 * MIB, "share": True}
        tell_qemu("object-add", id="more", **memfd)
        tell_qemu("device_add", driver="pc-dimm", memdev="more")

    hooks = {moment: measure(moment) for moment in ("before_trim", "after_trim")}
    hooks |= {"grow": grow, "kill_under_io": kill_under_io}
    hooks |= {"plug": plug, "unplug": lambda: tell_qemu("device_del", id="disk")}
    hooks |= {"add_memory": add_memory}
    devices = [
        f"-chardev socket,id={name},path={daemon.dir / name},reconnect=1 "
        f"-device vhost-user-blk-pci,chardev={name},{options}"
        for name, options in {"a": "num-queues=2", "b": "packed=on", "c": "num-queues=1"}.items()
    ]
    devices.append("-device pcie-root-port,id=bay,chassis=1,addr=10.0 -m 1024M,slots=1,maxmem=2G")
    devices.append(f"-qmp unix:{daemon.dir}/qmp,server=on,wait=off")
    env = {"FIO_MIB": size(8, 64)}
    return guest.run(SCRIPT, "--memfd", "--cpus", "2", qemu=devices, env=env, hooks=hooks)


def test_linux_sees_the_disks_as_they_are(result):
    # The serial has no newline of its own.
    assert result["ram"].split() == ["ram131072", "0", "4096", "4096"]
    assert result["queues"].split() == ["0", "1"]
    assert result["read_only"].strip() == "1"
    indirect_event_packed = [bits[28] + bits[29] + bits[34] for bits in result["features"].split()]
    assert indirect_event_packed == ["110", "111"]


@pytest.mark.parametrize("name", ["fio", "add_memory", "restart"])
def test_fio_verifies(result, name):
    for job in result.json(name)["jobs"]:
        assert job["error"] == 0
        assert job["read"]["io_bytes"] == job["write"]["io_bytes"] >= 4 * MIB


@pytest.mark.parametrize("name", ["zeroes", "hot_plug", "resize", "file_system"])
def test_it_works(result, name):
    assert result.recorded(name)[0] == 0, result.recorded(name)[1]


@pytest.mark.usefixtures("result")
def test_fstrim_gives_space_back(allocated):
    assert allocated["before_trim"] - allocated["after_trim"] >= 15 * MIB


def test_the_kernel_reports_no_trouble_with_a_disk(result):
    assert not [line for line in result["log"].splitlines() if "vd" in line or "virtio" in line]
