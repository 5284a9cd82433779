"""Linux verifies its disks while their daemon is taken over, again and again."""

import json
import os
import re

import pytest

from harness import wait_for
from harness.daemon import TAKEOVER_STEPS
from harness.tcp_target import NQN

TAKEOVERS, MIB = 20, 1 << 20
HOST_ID = "3d1f6c0e-7a52-4b6e-9d41-2f8a5c7b9e10"

CONNECT = r"""
connect() {
    nvme connect -t tcp -n "$NQN" --hostid "$HOST_ID" \
        --hostnqn "nqn.2014-08.org.nvmexpress:uuid:$HOST_ID" "$@"
}
# Writes and reads back until $SHARE/enough exists. Each pass writes other data than the last.
verify() {
    local jobs=() disk pass=0
    for disk; do
        jobs+=("--name=${disk##*/}" "--filename=$disk")
    done
    until [[ -e $SHARE/enough ]]; do
        fio --ioengine=libaio --direct=1 --iodepth=16 --rw=randwrite --bsrange=4k-128k --size=8m \
            --verify=crc32c --verify_fatal=1 --verify_state_save=0 --verify_backlog=64 --loops=3 \
            --randseed=$((++pass)) --thread "${jobs[@]}"
    done
}
"""

CLIENTS = r"""
modprobe -a nvme-tcp virtio_blk virtio_scsi sd_mod
connect -a 10.0.2.2 -s "$PORT" --hdr-digest --data-digest
for disk in /dev/nvme0n{1,2} /dev/vd{a,b} /dev/sda; do await test -b $disk; done
dmesg --clear
record fio verify /dev/nvme0n{1,2} /dev/vd{a,b} /dev/sda &
host take_over
touch "$SHARE/enough"
wait
record log dmesg
"""

DRIVE = r"""
modprobe -a vfio-pci nvme-tcp
echo vfio-pci >/sys/bus/pci/devices/0000:00:10.0/driver_override
echo 0000:00:10.0 >/sys/bus/pci/drivers_probe
cd /tmp
serve() { "$BUILD/bin/nvmf_tgt" -r rpc -m 0x2 -s 64 -c "$SHARE/config" --background "$@" 2>>log; }
writes() { awk '{ print $5 }' /sys/block/nvme0n1/stat; }
has_written() { (($(writes) > $1 + 50)); }
serve
connect -a 127.0.0.1 -s 4420 --nr-io-queues 1
await test -b /dev/nvme0n1
dmesg --clear
record fio verify /dev/nvme0n1 >fio &
await has_written 0
record forbidden serve --takeover --no-pci
for _ in 1 2; do
    serve --takeover --takeover-pause 30
    await has_written "$(writes)"
done
touch "$SHARE/enough"
wait
cat fio
record daemon cat log
record log dmesg
"""


def complaints(log):
    return re.findall(r".*(?:reset|connect|timeout|error|abort|fail).*", log, re.I)


@pytest.fixture(autouse=True)
def not_enough_yet(guest):
    (guest.share / "enough").unlink(missing_ok=True)


def test_a_host_and_a_vm_notice_neither_takeovers_nor_failed_ones(start_daemon, guest):
    daemon = start_daemon("pollux_tgt", "--lcores", "0@0,1@0")
    for name in ("host_ram", "vm_ram", "scsi_ram"):
        daemon.bdev_malloc_create(name=name, num_blocks=16384, block_size=512)
    for name in ("host_file", "vm_file"):
        (guest.folder / name).write_bytes(bytes(8 * MIB))
        daemon.bdev_aio_create(name=name, filename=str(guest.folder / name), block_size=512)
    port = daemon.export_tcp(NQN, "host_ram", "host_file")
    daemon.vhost_create_blk_controller(ctrlr="a", dev_name="vm_ram")
    daemon.vhost_create_blk_controller(ctrlr="b", dev_name="vm_file")
    daemon.vhost_create_scsi_controller(ctrlr="c")
    daemon.vhost_scsi_controller_add_target(ctrlr="c", scsi_target_num=0, bdev_name="scsi_ram")
    devices = {"a": "blk-pci", "b": "blk-pci,packed=on", "c": "scsi-pci"}

    def counts():
        return [disk["num_write_ops"] for disk in daemon.bdev_get_iostat()["bdevs"]]

    def await_writes(on):
        before = counts()
        wait_for(lambda: on(map(int.__gt__, counts(), before)), "fio to write", timeout=120)

    def take_over():
        await_writes(all)
        for _ in range(TAKEOVERS):
            daemon.take_over()
            await_writes(any)
        for step in TAKEOVER_STEPS:
            daemon.kill_successor_at(step)
            await_writes(any)
        await_writes(all)

    result = guest.run(
        CONNECT + CLIENTS,
        *("--memfd", "-m", "1024"),
        ports=[port],
        qemu=[
            f"-chardev socket,id={name},path={daemon.dir / name} "
            f"-device vhost-user-{device},chardev={name}"
            for name, device in devices.items()
        ],
        env={"PORT": port, "NQN": NQN, "HOST_ID": HOST_ID},
        hooks={"take_over": take_over},
    )
    assert set(re.findall(r"err= *(\d+)", result["fio"])) == {"0"}
    assert not complaints(result["log"])
    assert daemon.log.count("serves, after a pause") == TAKEOVERS


@pytest.mark.full
def test_a_pcie_drive_is_attached_again_while_its_io_waits(guest):
    image = guest.folder / "drive"
    image.touch()
    os.truncate(image, 8 * MIB)
    listener = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": "4420"}
    drive = {"name": "Drive", "trtype": "PCIe", "traddr": "0000:00:10.0"}
    calls = [
        ("bdev_nvme_attach_controller", drive),
        ("bdev_nvme_set_hotplug", {"enable": True}),
        ("nvmf_create_transport", {"trtype": "TCP"}),
        ("nvmf_create_subsystem", {"nqn": NQN, "allow_any_host": True}),
        ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": "Driven1"}}),
        ("nvmf_subsystem_add_listener", {"nqn": NQN, "listen_address": listener}),
    ]
    config = [{"method": method, "params": params} for method, params in calls]
    saved = {"subsystems": [{"subsystem": "bdev", "config": config}]}
    (guest.share / "config").write_text(json.dumps(saved))
    result = guest.run(
        CONNECT + DRIVE,
        *("--iommu", "-m", "1536", "-c", "2"),
        qemu=[
            f"-drive file={image},if=none,id=d,format=raw -device nvme,drive=d,serial=1,addr=10.0"
        ],
        env={"NQN": NQN, "HOST_ID": HOST_ID},
    )
    assert set(re.findall(r"err= *(\d+)", result["fio"])) == {"0"}
    assert not complaints(result["log"])
    assert result.recorded("forbidden")[0] == 1
    log = result["daemon"]
    assert "'Drive' at 0000:00:10.0 will be shut down and attached again" in log
    assert log.count("is connected again") == log.count("serves, after a pause") == 2
    assert "HotInNvme" not in log
