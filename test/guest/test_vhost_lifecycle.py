"""Real VMs boot from both types of disk, outlive the daemon, and migrate."""

import contextlib
import itertools
import json
import os
import re
import socket
import struct
import subprocess

import pytest

from harness import ROOT, wait_for
from harness.qmp import Monitor
from harness.util import DIE_WITH_PARENT
from linux_guest.initramfs import cpio
from linux_guest.kernel import Kernel

PATIENCE_S = 120
# Each is named for its type and its rings.
CONTROLLERS = ["blk-split", "blk-packed", "scsi-split", "scsi-packed"]


@pytest.fixture(scope="module")
def new_qemu():
    """Debian 12's own does not reconnect vhost-scsi."""
    argv = [ROOT / "test/tools/newer", "qemu-system-x86_64"]
    return subprocess.check_output(argv, text=True).strip()


def machine(qemu, mib):
    argv = [*DIE_WITH_PARENT, qemu, "-nodefaults", "-no-reboot", "-display", "none"]
    argv += ["-accel", "tcg", "-machine", "q35,memory-backend=ram", "-m", f"{mib}M"]
    return [*argv, "-object", f"memory-backend-memfd,id=ram,size={mib}M,share=on"]


def device(daemon, name, chardev_options=""):
    kind, layout = name.split("-")
    packed = "on" if layout == "packed" else "off"
    chardev = f"socket,id={name},path={daemon.dir / name}{chardev_options}"
    return ["-chardev", chardev, "-device", f"vhost-user-{kind}-pci,chardev={name},packed={packed}"]


def start_serving(start_daemon, folder, names):
    """Starts a daemon that serves the files of those names, and does so again when restarted."""
    calls = []
    for name in names:
        disk = {"name": name, "filename": str(folder / name), "block_size": 512}
        calls.append(("bdev_aio_create", disk))
        if name.startswith("blk"):
            calls.append(("vhost_create_blk_controller", {"ctrlr": name, "dev_name": name}))
        else:
            target = {"ctrlr": name, "scsi_target_num": 0, "bdev_name": name}
            calls.append(("vhost_create_scsi_controller", {"ctrlr": name, "delay": True}))
            calls.append(("vhost_scsi_controller_add_target", target))
            calls.append(("vhost_start_scsi_controller", {"ctrlr": name}))
    config = [{"method": method, "params": params} for method, params in calls]
    (folder / "config").write_text(
        json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]})
    )
    return start_daemon("vhost", "-c", folder / "config")


def boot_sector():
    """Reads the second sector through the BIOS, prints it on port E9h, and ends QEMU."""
    code = bytes.fromhex(
        "31c0 8ed8"  # xor ax, ax; mov ds, ax
        "be007d b442 cd13"  # mov si, 7d00h; mov ah, 42h; int 13h
        "be0080 b90002 bae900"  # mov si, 8000h; mov cx, 512; mov dx, 0e9h
        "fc f36e"  # cld; rep outsb
        "b000 e6f4 f4"  # mov al, 0; out 0f4h, al; hlt
    )
    packet = struct.pack("<HHHHQ", 16, 1, 0x8000, 0, 1)
    return (code.ljust(0x100, b"\0") + packet).ljust(510, b"\0") + b"\x55\xaa"


@pytest.mark.parametrize("name", ["blk-split", "scsi-split"])
def test_seabios_boots_from_it(start_daemon, tmp_path, name):
    second_sector = bytes(range(256)) * 2
    (tmp_path / name).write_bytes((boot_sector() + second_sector).ljust(1 << 20, b"\0"))
    daemon = start_serving(start_daemon, tmp_path, [name])
    argv = [*machine("qemu-system-x86_64", 64), *device(daemon, name)]
    argv += ["-debugcon", f"file:{tmp_path}/printed", "-device", "isa-debug-exit,iobase=0xf4"]
    assert subprocess.run(argv, timeout=PATIENCE_S, check=False).returncode == 1
    assert (tmp_path / "printed").read_bytes() == second_sector


@pytest.mark.full
def test_the_demo_boots_a_guest_on_both_types(build, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("d")
    env = {"BUILD": os.path.relpath(build, ROOT), "TMPDIR": str(scratch)}
    argv = [ROOT / "scripts/demo.sh", "vm", "--once"]
    output = subprocess.check_output(argv, env=os.environ | env, text=True)
    assert re.findall(r"made ext4 on (\S+),", output) == ["/dev/vda", "/dev/sda"]
    assert not list(scratch.iterdir())


class Vm:
    """A QEMU that runs verifier.c, and its monitor."""

    numbers = itertools.count()

    def __init__(self, stack, argv, daemon):
        self.daemon = daemon
        self.console = daemon.dir / f"console{next(self.numbers)}"
        ours, theirs = map(stack.enter_context, socket.socketpair())
        argv = [*argv, "-serial", f"file:{self.console}", "-mon", "monitor,mode=control"]
        argv += ["-chardev", f"socket,id=monitor,fd={theirs.fileno()}"]
        for name in CONTROLLERS:
            argv += device(daemon, name, ",reconnect-ms=100")
        self.process = stack.enter_context(subprocess.Popen(argv, pass_fds=[theirs.fileno()]))
        stack.callback(self.process.kill)
        theirs.close()
        ours.settimeout(PATIENCE_S)
        self.execute = Monitor(stack.enter_context(ours.makefile("rw"))).execute

    def reports(self):
        text = self.console.read_text(errors="replace")
        assert self.process.poll() is None, text
        assert not re.search(r"FAILED|I/O error|is not a head|timing out|abort|panic", text), text
        return text.count("laps")

    def check_progress(self):
        """Waits until all that has been read so far has been checked."""
        goal = self.reports() + 3
        wait_for(lambda: self.reports() >= goal, "the verifier to go on", PATIENCE_S)

    def has_migrated(self):
        status = self.execute("query-migrate")
        assert status["status"] != "failed", status
        return status["status"] == "completed"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vm")
    for name in CONTROLLERS:
        (folder / name).write_bytes(bytes(4 << 20))
    return folder


@pytest.fixture(scope="module")
def command(new_qemu, folder):
    source, kernel = ROOT / "test/guest/verifier.c", Kernel()
    subprocess.run(
        ["cc", "-O2", "-D_GNU_SOURCE", "-static", "-o", folder / "init", source], check=True
    )
    modules = kernel.read_modules(["virtio_pci", "virtio_blk", "virtio_scsi", "sd_mod"])
    files = {"dev": None, "modules": None, "init": (folder / "init").read_bytes()}
    files |= {f"modules/{number}.ko": module for number, module in enumerate(modules)}
    (folder / "initramfs").write_bytes(cpio(files))
    append = "console=ttyS0 loglevel=5 panic=-1 mitigations=off no_timer_check"
    append += " -- /dev/vda /dev/vdb /dev/sda /dev/sdb"
    boot = ["-kernel", kernel.image, "-initrd", folder / "initramfs", "-append", append]
    return [*machine(new_qemu, 192), *boot]


@pytest.fixture(scope="module")
def vms(start_module_daemon, command, folder):
    """Every QEMU that has run the guest; the last still does."""
    daemon = start_serving(start_module_daemon, folder, CONTROLLERS)
    with contextlib.ExitStack() as stack:
        first = Vm(stack, command, daemon)
        first.check_progress()
        yield [first]


def test_the_daemon_is_killed_under_verified_io(vms, size):
    vm, kills = vms[-1], 0

    def all_have_resumed_requests():
        return all(re.search(f"{name}: queue . resumes", vm.daemon.log) for name in CONTROLLERS)

    while kills < size(2, 30) or not all_have_resumed_requests():
        assert kills < 100, "no kill found requests in flight on each controller"
        # A limit holds requests in the daemon, where the disk alone would be too quick.
        for name in CONTROLLERS * (kills % 2):
            vm.daemon.bdev_set_qos_limit(name=name, rw_mbytes_per_sec=1)
        if kills % 2:
            wait_for(lambda: all(map(is_busy, vm.daemon.vhost_get_controllers())))
        vm.daemon.kill()
        vm.daemon.start()
        vm.check_progress()
        kills += 1


def is_busy(controller):
    return sum(session["inflight_task_cnt"] for session in controller["sessions"]) > 1


def test_live_migration_under_verified_io(start_daemon, vms, command, folder, size):
    """There and back, between two daemons that share the files."""
    daemons = [start_serving(start_daemon, folder, CONTROLLERS), vms[-1].daemon]
    with contextlib.ExitStack() as stack:
        for turn in range(size(2, 20)):
            source, daemon = vms[-1], daemons[turn % 2]
            uri = f"unix:{daemon.dir}/migration"
            vms.append(Vm(stack, [*command, "-incoming", "defer"], daemon))
            vms[-1].execute("migrate-incoming", uri=uri)
            source.execute("migrate-set-parameters", **{"max-bandwidth": 1 << 28})
            source.execute("migrate", uri=uri)
            wait_for(source.has_migrated, "the migration", PATIENCE_S)
            source.reports()
            source.process.kill()
            vms[-1].check_progress()
