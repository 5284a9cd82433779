"""Real VMs use NVMe drives over vfio-user, in Debian 13's QEMU."""

import os
import re
import shlex
import signal
import struct
import subprocess

import pytest

from harness import ROOT, wait_for
from harness import nvme_command as nvme
from harness.nvme_pci import Host
from harness.util import DIE_WITH_PARENT
from harness.vfio_user import export_vfio_user, qemu_device

MIB = 1 << 20
NQN = "nqn.2016-06.io.spdk:file"


@pytest.fixture(scope="module")
def new_qemu():
    argv = [ROOT / "test/tools/newer", "qemu-system-x86_64"]
    return subprocess.check_output(argv, text=True).strip()


@pytest.fixture(scope="module")
def daemon(start_module_daemon, guest):
    path = guest.folder / "disk"
    path.touch()
    os.truncate(path, 64 * MIB)
    daemon = start_module_daemon("pollux_tgt", "--lcores", "0@0,1@0")
    daemon.bdev_malloc_create(name="memory", num_blocks=262144, block_size=512)
    latencies = {f"{rank}_{io}_latency": 0 for rank in ("avg", "p99") for io in ("read", "write")}
    daemon.bdev_delay_create(base_bdev_name="memory", name="ram", **latencies)
    daemon.bdev_aio_create(name="file", filename=str(path), block_size=4096)
    daemon.bdev_null_create(name="added", num_blocks=2048, block_size=512)
    daemon.vhost_create_nvme_controller(ctrlr="ram", io_queues=4)
    daemon.vhost_nvme_controller_add_ns(ctrlr="ram", bdev_name="ram")
    # As for a driver that has no shadow doorbells.
    daemon.nvmf_create_transport(
        trtype="VFIOUSER", mapped_doorbells=True, disable_shadow_doorbells=True
    )
    export_vfio_user(daemon, NQN, "file", serial_number="file")
    return daemon


def session(daemon):
    return daemon.vhost_get_controllers(name="ram")[0]["sessions"][0]


def boot_sector():
    """Reads the second sector through the BIOS, prints it on port E9h, and starts over."""
    code = bytes.fromhex(
        "31c0 8ed8"  # xor ax, ax; mov ds, ax
        "be007d b280 b442 cd13"  # mov si, 7d00h; mov dl, 80h; mov ah, 42h; int 13h
        "be0080 b90002 bae900"  # mov si, 8000h; mov cx, 512; mov dx, 0e9h
        "fc f36e ebe5"  # cld; rep outsb; jmp to the start
    )
    packet = struct.pack("<HHHHQ", 16, 1, 0x8000, 0, 1)
    return (code.ljust(0x100, b"\0") + packet).ljust(510, b"\0") + b"\x55\xaa"


def boot_and_kill(daemon, qemu):
    """Has SeaBIOS boot from the drive, and kills QEMU as it reads."""
    second_sector, printed = os.urandom(512), daemon.dir / "printed"
    printed.write_bytes(b"")
    with Host(daemon.dir / "ram") as host:
        host.io_queue().check(nvme.write(0, boot_sector() + second_sector))
    argv = [*DIE_WITH_PARENT, qemu, "-nodefaults", "-display", "none", "-accel", "tcg", "-m", "64M"]
    argv += ["-machine", "q35,memory-backend=ram", "-debugcon", f"file:{printed}"]
    argv += ["-object", "memory-backend-memfd,id=ram,size=64M,share=on"]
    with subprocess.Popen([*argv, *qemu_device(daemon.dir / "ram")]) as process:
        try:
            wait_for(lambda: printed.stat().st_size >= 1024, "the boot sector to run", timeout=120)
        finally:
            process.kill()
    assert printed.read_bytes()[:1024] == 2 * second_sector


@pytest.fixture(scope="module")
def seen():
    """What the daemon said of its clients before and after fio."""
    return []


@pytest.fixture(scope="module")
def result(daemon, guest, size, new_qemu, seen):
    def delay_writes(us):
        daemon.bdev_delay_update_latency(
            delay_bdev_name="ram", latency_type="avg_write", latency_us=us
        )

    def await_io():
        wait_for(lambda: session(daemon)["inflight_task_cnt"] > 4, timeout=60)

    def slow_down():
        delay_writes(100_000)
        await_io()

    def look():
        seen.append((session(daemon), daemon.nvmf_subsystem_get_controllers(nqn=NQN)[0]))

    def take_over():
        for _ in range(size(2, 20)):
            await_io()
            daemon.take_over()

    def kill():
        slow_down()
        os.kill(int(pid_file.read_text()), signal.SIGKILL)

    pid_file = guest.folder / "qemu.pid"
    hooks = {
        "kill": kill,
        "look": look,
        "take_over": take_over,
        "add_namespace": lambda: daemon.vhost_nvme_controller_add_ns(
            ctrlr="ram", bdev_name="added"
        ),
        "grow": lambda: daemon.bdev_null_resize(name="added", new_size=128),
        "slow_down": slow_down,
        "await_io": await_io,
        "speed_up": lambda: delay_writes(0),
    }
    sockets = (daemon.dir / "ram", daemon.dir / "file/cntrl")
    with daemon.no_leaks():
        boot_and_kill(daemon, new_qemu)
        return guest.run(
            "source test/guest/vhost_nvme.sh",
            *("--qemu", new_qemu, "--memfd", "--cpus", "2"),
            qemu=[f"-pidfile {pid_file}", *(shlex.join(qemu_device(path)) for path in sockets)],
            check=False,
            env={"FIO_MIB": size(4, 64)},
            hooks=hooks,
        )


def test_nvme_cli_reads_identify_data_and_logs(result):
    controller, namespace = result.json("controller"), result.json("namespace")
    assert (controller["sn"].strip(), controller["mn"].strip()) == ("ram", "Pollux vhost-nvme")
    assert (controller["vid"], controller["oacs"], controller["kas"]) == (0x4E58, 0x100, 0)
    assert (namespace["nsze"], namespace["lbafs"][0]["ds"]) == (262144, 9)
    assert int(result.json("health")["data_units_written"]) >= 8 * MIB // 512_000
    assert controller["fr"].strip() in result["firmware"]
    assert len(result.json("errors")["errors"]) == 1


@pytest.mark.parametrize("name", ["fio", "reset", "takeover"])
def test_fio_verifies(result, name):
    for job in result.json(name)["jobs"]:
        assert job["error"] == 0
        assert job["read"]["io_bytes"] == job["write"]["io_bytes"] >= 4 * MIB


def test_a_takeover_causes_no_reset(result):
    assert result["log_before_takeover"] == result["log_after_takeover"]


def test_each_cpu_has_a_queue_with_a_vector_of_its_own(result):
    lines = [line.split() for line in result["interrupts"].splitlines()]
    assert [line[-1][-2:] for line in lines] == ["q0", "q1", "q2"]
    assert all("MSI" in line[3] and int(line[1]) + int(line[2]) for line in lines)


@pytest.mark.usefixtures("result")
def test_doorbells_are_shadowed_or_mapped(seen):
    (_, mapped_before), (shadowed, mapped) = seen
    assert (shadowed["shadow_doorbells"], shadowed["max_queues"]) == (True, 2)
    assert not mapped["shadow_doorbells"]
    assert mapped["interrupts"] > mapped_before["interrupts"]
    assert mapped["doorbell_writes"] == mapped_before["doorbell_writes"]


@pytest.mark.parametrize("name", ["file_system", "add_and_resize"])
def test_it_works(result, name):
    assert result.recorded(name)[0] == 0, result.recorded(name)[1]


def test_the_pin_serves_a_guest_without_msi(result):
    assert "IO-APIC" in result["pin"]


def test_the_kernel_reports_no_trouble(result):
    assert not re.findall(r".*nvme.*(?:timeout|error|fail|abort).*", result["log"])
    # Without KVM, QEMU can leave the pin raised: see docs/vhost-nvme.md.
    assert "nobody cared" not in result["log_before_pin"]


def test_qemu_is_killed_under_load_and_started_again(result, daemon, new_qemu):
    assert "QEMU ended before the command did" in result.stderr, result
    with daemon.no_leaks():
        boot_and_kill(daemon, new_qemu)
    assert "WARNING" not in daemon.log
    assert "vfio" not in result.stderr
