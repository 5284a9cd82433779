"""A real guest on each daemon's disks, QEMU's own and the kernel's vhost-scsi."""

import contextlib
import re
import shlex
import shutil

from . import loads
from .configfs import kernel_vhost_scsi, memory_file
from .guest import boot
from .results import Plot, Results
from .setup import BenchError, CannotRunError, Setup
from .target import running

FIRST_SLOT = 0x10
WORKLOADS = {
    "read": loads.READ._replace(depth=32),
    "write": loads.WRITE._replace(depth=32),
    "read, depth 1": loads.READ._replace(depth=1),
}
DB_BENCHMARKS = ("fillrandom", "readrandom", "readwhilewriting")


def qemu_devices(stack: contextlib.ExitStack) -> dict[str, str]:
    """QEMU's flags for each back end, with ADDRESS and ID to fill in."""
    drive = "-object iothread,id=tID -drive if=none,id=dID,format=raw,file="
    front_ends = {
        "virtio-blk": "virtio-blk-pci,addr=ADDRESS,iothread=tID,drive=dID",
        "virtio-scsi": "virtio-scsi-pci,addr=ADDRESS,iothread=tID,id=sID "
        "-device scsi-hd,bus=sID.0,drive=dID",
        "NVMe": "nvme,addr=ADDRESS,serial=ID,drive=dID",
    }
    return {
        f"QEMU {name}": f"{drive}{stack.enter_context(memory_file(name))} -device {device}"
        for name, device in front_ends.items()
    }


def daemon_devices(stack: contextlib.ExitStack, setup: Setup) -> dict[str, str]:
    devices = {}
    for label, folder in setup.daemons.items():
        target = stack.enter_context(running(setup, folder / "vhost", setup.target_cores))
        for protocol in ("blk", "scsi"):
            path = target.serve_vhost(protocol, target.create("malloc", protocol))
            devices[f"{label} vhost-{protocol}"] = (
                f"-chardev socket,id=cID,path={shlex.quote(path)} "
                f"-device vhost-user-{protocol}-pci,addr=ADDRESS,chardev=cID"
            )
    return devices


def kernel_devices(stack: contextlib.ExitStack, setup: Setup, results: Results) -> dict[str, str]:
    try:
        if not setup.use_host_kernel:
            raise CannotRunError("--host-kernel was not given")
        wwpn = stack.enter_context(kernel_vhost_scsi())
    except CannotRunError as error:
        results.leave_out("the kernel's vhost-scsi", error)
        return {}
    return {"kernel vhost-scsi": f"-device vhost-scsi-pci,addr=ADDRESS,wwpn={wwpn}"}


def script_for(setup: Setup, slot: int, has_db_bench: bool) -> str:
    """Each line of its output is a slot, a name and a figure."""
    lines = [f"disk=/dev/$(find_disk {slot:x})"]
    for name, work in WORKLOADS.items():
        flags = shlex.join(loads.fio_flags(max(setup.seconds, 1), work))
        job = "--name=job --ioengine=libaio --filename=$disk --output-format=terse"
        # In terse output, the IOPS of reads and of writes are fields 8 and 49.
        figure = f"""awk -F';' '{{ print "{slot}:{name}:" $8 + $49 }}'"""
        lines.append(f"fio {flags.replace('--output-format=json', '')} {job} | {figure}")
    if has_db_bench:
        keys = round(max(setup.seconds, 1) * (100_000 if setup.use_kvm else 2_000))
        lines += [
            "mkfs.ext4 -qF $disk && mount $disk /tmp/db",
            f"db_bench --db=/tmp/db/db --benchmarks={','.join(DB_BENCHMARKS)} "
            f"--num={min(keys, 400_000)} --write_buffer_size=262144 --cache_size=65536 "
            "--use_direct_reads --use_direct_io_for_flush_and_compaction 2>/dev/null |"
            f"""awk '$6 == "ops/sec" {{ print "{slot}:" $1 ":" $5 }}'""",
            "umount /tmp/db",
        ]
    return "\n".join(lines)


PRELUDE = """
    set -o pipefail
    modprobe -a virtio_blk virtio_scsi sd_mod nvme crc32c_generic ext4
    mkdir /tmp/db
    find_disk() {
        for _ in {1..600}; do
            ls -l /sys/block | awk "/0000:00:$1.0/ { print \\$9 }" | grep . && return
            sleep 0.1
        done
        return 1
    }
"""


def vm(setup: Setup, results: Results) -> None:
    """fio (4 KiB, depth 32) and RocksDB's db_bench in a QEMU guest. All back ends serve memory."""
    has_db_bench = bool(shutil.which("db_bench"))
    if not has_db_bench:
        results.leave_out("RocksDB", "db_bench is missing: install rocksdb-tools")
    with contextlib.ExitStack() as stack:
        devices = daemon_devices(stack, setup) | qemu_devices(stack)
        devices |= kernel_devices(stack, setup, results)
        labels = dict(enumerate(devices, FIRST_SLOT))
        flags = ["--memfd", f"--accel={'kvm' if setup.use_kvm else 'tcg'}"]
        for slot, label in labels.items():
            words = re.sub(r"\b([a-z]?)ID\b", rf"\g<1>{slot}", devices[label])
            flags.append("--qemu-args=" + words.replace("=ADDRESS", f"={slot:x}.0"))
        scripts = [script_for(setup, slot, has_db_bench) for slot in labels] * setup.rounds
        results.progress(f"booting a guest with {len(labels)} disks")
        output = boot(setup, "\n".join([PRELUDE, *scripts]), *flags)
    figures = re.findall(r"^(\d+):([\w, ]+):(\d+)$", output, re.M)
    if len(figures) != len(scripts) * (len(WORKLOADS) + has_db_bench * len(DB_BENCHMARKS)):
        raise BenchError(f"the guest left figures out:\n{output[-1000:]}")
    for slot_text, name, figure in figures:
        is_fio = name in WORKLOADS
        plot = Plot("fio", "workload", "IOPS") if is_fio else Plot("db_bench", "benchmark", "ops/s")
        results.add(plot, labels[int(slot_text)], name, float(figure), emulated=not setup.use_kvm)
