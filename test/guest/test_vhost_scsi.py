"""Linux, fio and sg3-utils on vhost-scsi disks, in one boot. vhost_scsi.sh is the guest's part."""

import re
from pathlib import Path

import pytest

MIB = 1 << 20
# The exit statuses of sg3-utils.
ILLEGAL_REQUEST, MISCOMPARE, OUT_OF_RANGE, CONFLICT = 5, 14, 22, 24


@pytest.fixture(scope="module")
def allocated():
    """The bytes that the disk's file occupied, at the moments that the guest chose."""
    return {}


@pytest.fixture(scope="module")
def seen(start_module_daemon, guest, size, allocated):
    daemon = start_module_daemon("vhost")
    image = daemon.dir / "image"
    with image.open("wb") as file:
        file.truncate(128 * MIB)
    daemon.bdev_malloc_create(name="ram", num_blocks=128 * MIB // 512, block_size=512)
    daemon.bdev_aio_create(name="file", filename=str(image), block_size=4096, fallocate=True)
    daemon.bdev_null_create(name="plugged", num_blocks=8 * MIB // 512, block_size=512)

    def add(controller, number, disk):
        daemon.vhost_scsi_controller_add_target(
            ctrlr=controller, scsi_target_num=number, bdev_name=disk, ptpl_file=f"{disk}.json"
        )

    qemu = []
    for name, slot, options in (("a", 10, "num_queues=2"), ("b", 11, "packed=on")):
        daemon.vhost_create_scsi_controller(ctrlr=name)
        add(name, 0, "ram")
        qemu.append(f"-chardev socket,id={name},path={daemon.dir / name}")
        qemu.append(f"-device vhost-user-scsi-pci,chardev={name},addr={slot}.0,{options}")
    add("a", 1, "file")
    hooks = {
        "before_trim": lambda: allocated.update(before=image.stat().st_blocks * 512),
        "after_trim": lambda: allocated.update(after=image.stat().st_blocks * 512),
        "plug": lambda: add("a", 7, "plugged"),
        "resize": lambda: daemon.bdev_null_resize(name="plugged", new_size=24),
        "unplug": lambda: daemon.vhost_scsi_controller_remove_target(ctrlr="a", scsi_target_num=7),
        "delete_disk": lambda: daemon.bdev_null_delete(name="plugged"),
    }
    script = Path(__file__).with_name("vhost_scsi.sh").read_text()
    environment = {"FIO_SIZE": size("16m", "256m")}
    with daemon.no_leaks():
        return guest.run(script, "--memfd", "--cpus=2", qemu=qemu, hooks=hooks, env=environment)


@pytest.mark.parametrize(
    ("step", "phrases"),
    [
        ("inquiry", ["Vendor identification: Pollux", "serial number: ram", "SPC-4", "SBC-3"]),
        ("pages", ["designator type: NAA", "Non-rotating", "(LBPU): 1", "descriptor count: 255"]),
        ("luns", ["Lun list length = 8", "0000000000000000"]),
        ("capacity_10", ["Last LBA=262143", "length=512 bytes"]),
        ("capacity_16", ["Last LBA=32767", "length=4096 bytes", "lbpme=1"]),
        ("modes_6", ["DpoFua=1", "Caching", "Control"]),
        ("modes_10", ["longlba=1", "Informational exceptions"]),
        ("opcodes", ["Write same(16)", "Persistent reserve out, preempt and abort"]),
        ("sense", ["No Sense"]),
        ("linux_view", ["fua:1", "rotational:0", "write back", "provisioning_mode:unmap"]),
        (
            "capabilities",
            ["(CRH): 1", "(PTPL_C): 1", "(PTPL_A): 1", "Exclusive Access, all registrants: 1"],
        ),
        ("full_status", ["Key=0xa", "Key=0xb", "Reservation holder", "SAS address: 0x3"]),
        ("preempted", ["Registrations preempted"]),
        ("reservation", ["Key=0xb", "type: Exclusive Access"]),
        ("keys", ["NO registered reservation keys"]),
        ("after_reset", ["Bus device reset function occurred"]),
    ],
)
def test_tools_decode_our_answers(seen, step, phrases):
    for phrase in phrases:
        assert phrase in seen[step]


@pytest.mark.parametrize(
    ("step", "status"),
    [
        ("transfers", 0),
        ("fills", 0),
        ("missing_page", ILLEGAL_REQUEST),
        ("miscompare", MISCOMPARE),
        ("past_end", OUT_OF_RANGE),
        ("reserve", 0),
        ("read_reserved", CONFLICT),
        ("release", 0),
        ("read_released", 0),
        ("write_excluded", CONFLICT),
        ("preempt", 0),
        ("clear", 0),
        ("reset", 0),
        ("hot_plug", 0),
    ],
)
def test_steps_end_as_they_should(seen, step, status):
    got, output = seen.recorded(step)
    assert got == status, output


def test_fio_verifies_what_it_wrote(seen):
    (job,) = seen.json("fio")["jobs"]
    assert job["error"] == 0
    assert job["read"]["io_bytes"] == job["write"]["io_bytes"] > 8 * MIB


def test_ext4_is_clean_and_fstrim_frees_the_file(seen, allocated):
    assert "Pass 5" in seen["ext4"]
    assert allocated["before"] - allocated["after"] >= 15 * MIB


def test_the_kernel_has_no_complaint(seen):
    assert not re.search(r"I/O error|abort|WARNING|not found|Unknown response", seen["kernel_log"])
