"""The slow-request record, rpc.py slow, top and status, and the log."""

import fcntl
import json
import os
import pty
import re
import select
import socket
import struct
import subprocess
import termios
import time

import pytest

from harness import ROOT, wait_for
from harness import nvme_command as nvme
from harness import virtio_blk as blk
from harness.clients import RPC_PY, run_client
from harness.initiator import Initiator
from harness.metrics import metrics_of
from harness.nvme_pdu import Connection
from harness.tcp_target import DELAYED, NQN, RAM, TcpTarget
from harness.util import DIE_WITH_PARENT
from harness.vhost_user import FrontEnd
from harness.virtio_scsi import Host, read_cdb
from pollux_rpc.samples import Sample
from pollux_rpc.text import width
from pollux_rpc.top_tables import KINDS, Table

DELAY_US = 12_000
HOSTILE = 'ev"il\n\x1b]0;x\x07\x9b'
SHOWN = r'ev"il\n\x1b]0;x\x07\x9b'
HOST = "nqn.2016-06.org.example:" + HOSTILE


@pytest.fixture(scope="module")
def shared_target(start_module_daemon):
    target = TcpTarget(start_module_daemon("pollux_tgt", "--mem-size=32"), delay_us=DELAY_US)
    daemon = target.daemon
    daemon.bdev_null_create(name=HOSTILE, num_blocks=2048, block_size=512)
    daemon.bdev_null_create(name="null", num_blocks=2048, block_size=512)
    blk.add_slow_disk(daemon, "hdd", "null", DELAY_US)
    daemon.vhost_create_blk_controller(ctrlr="vm", dev_name="hdd")
    daemon.vhost_create_scsi_controller(ctrlr="scsi")
    daemon.vhost_scsi_controller_add_target(ctrlr="scsi", scsi_target_num=0, bdev_name="hdd")
    return target


@pytest.fixture
def target(shared_target):
    shared_target.daemon.metrics_set_slow_threshold(threshold_us=10_000)
    shared_target.daemon.metrics_get_slow_requests(clear=True)
    return shared_target


def slow(daemon):
    return daemon.metrics_get_slow_requests()["requests"]


def longest(daemon, stage):
    return max((request["stages_us"][stage] for request in slow(daemon)), default=0)


def let_time_pass(daemon):
    """At least DELAY_US, by the daemon's own clock."""
    with FrontEnd(daemon.dir / "vm") as vm:
        blk.Disk(vm.start_queue()).read(0, 512)


def output_of(daemon, *words):
    done = run_client(daemon, *words)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.replace("\n", "").isprintable()
    return done.stdout


# ---- Slow requests ----


def test_a_slow_disk_is_blamed_for_a_host_and_for_each_kind_of_vm(target):
    daemon = target.daemon
    with target.connect(hostnqn=HOST) as controller:
        queue = controller.io_queue()
        queue.check(nvme.read(0, 1, RAM))
        queue.check(nvme.read(7, 3, DELAYED))
    with FrontEnd(daemon.dir / "vm") as vm:
        blk.Disk(vm.start_queue()).read(7, 3 * 512)
    with FrontEnd(daemon.dir / "scsi") as vm:
        host = Host(vm)
        host.ready()
        host.run(read_cdb(7, 3), into=[3 * 512])
    requests = slow(daemon)
    clients = [(request["protocol"], request["client"], request["bdev"]) for request in requests]
    assert clients == [("TCP", HOST, "delayed"), ("block", "vm", "hdd"), ("scsi", "scsi", "hdd")]
    common = {"op": "read", "offset_blocks": 7, "num_blocks": 3, "status": 0}
    for request in requests:
        assert request.items() >= common.items()
        assert request["total_us"] == request["stages_us"]["device"] >= 0.9 * DELAY_US
        assert 0 < time.time() - request["ended_unix_us"] / 1e6 < 600
    shown = output_of(daemon, "slow")
    assert re.search(rf" read +7\+3 +ok +0  delayed +TCP nqn.*:{re.escape(SHOWN)}\n", shown)
    assert "3 of 3 recorded requests. 100% of their time was spent in the device." in shown
    assert json.loads(output_of(daemon, "slow", "--json", "-c", "-f", "vm"))[0]["client"] == "vm"
    assert "No request of 10ms or more" in output_of(daemon, "slow")


def test_a_host_that_is_late_with_its_data_is_the_networks_fault(target):
    with target.connect() as controller:
        queue = controller.io_queue()
        cid = queue.submit(nvme.write(0, bytes(65536), RAM))
        assert queue.has_input(30)
        let_time_pass(target.daemon)
        assert queue.wait(cid).status == 0
    [write] = [request for request in slow(target.daemon) if request["op"] == "write"]
    assert write["total_us"] == write["stages_us"]["network"] >= 0.9 * DELAY_US


def test_a_host_that_does_not_read_shows_as_network_and_then_as_buffer_waits(target):
    daemon = target.daemon
    with target.connect() as controller:
        queue = controller.io_queue(128, receive_buffer=65536)
        cids = queue.submit_all([nvme.read(0, 256, RAM)] * 127)
        wait_for(lambda: metrics_of(daemon)("buffer_waiting"))
        let_time_pass(daemon)
        assert not any(queue.wait(cid).status for cid in cids)
    assert min(longest(daemon, "network"), longest(daemon, "buffer")) >= 0.9 * DELAY_US
    metrics = metrics_of(daemon)
    assert metrics("buffer_waits_total") and not metrics("buffer_waiting")
    assert metrics("buffer_wait_seconds_total") >= 0.9 * DELAY_US / 1e6


def test_a_rate_limit_is_a_stage_and_the_record_keeps_the_last_128(target):
    daemon = target.daemon
    daemon.metrics_set_slow_threshold(threshold_us=1)
    daemon.bdev_set_qos_limit(name="ram", rw_ios_per_sec=2000)
    with target.connect() as controller:
        queue = controller.io_queue(128)
        for first in (0, 100):
            for cid in queue.submit_all(nvme.read(first + i, 1, RAM) for i in range(100)):
                queue.wait(cid)
    daemon.bdev_set_qos_limit(name="ram", rw_ios_per_sec=0)
    requests = slow(daemon)
    assert len(requests) == 128 and requests[-1]["offset_blocks"] == 199
    assert all(request["total_us"] == request["stages_us"]["qos"] for request in requests)


def test_the_record_can_be_turned_off(target):
    target.daemon.metrics_set_slow_threshold(threshold_us=0)
    let_time_pass(target.daemon)
    assert slow(target.daemon) == []


def test_the_program_has_the_probes_that_the_manual_lists(build):
    notes = subprocess.check_output(["readelf", "-n", build / "bin/pollux_tgt"], text=True)
    manual = (ROOT / "docs/diagnosis.md").read_text().split("## Probes")[1].split("\n## ")[0]
    documented = set(re.findall(r"^\| `(\w+)` \|", manual, re.M))
    assert documented and set(re.findall(r"Provider: pollux\s+Name: (\w+)", notes)) == documented


# ---- status ----


def test_status_is_one_tree_from_drive_to_host(target):
    daemon, nqn = target.daemon, NQN + ".back"
    port = daemon.export_tcp(nqn, HOSTILE)
    Initiator(daemon).attach(port, subnqn=nqn, hostnqn=HOST)
    daemon.bdev_split_create(base_bdev="Nvme0n1", split_count=2)
    daemon.vhost_create_blk_controller(ctrlr="part", dev_name="Nvme0n1p1")
    daemon.vhost_create_nvme_controller(ctrlr="nvme", io_queues=1)
    daemon.vhost_nvme_controller_add_ns(ctrlr="nvme", bdev_name="Nvme0n1p0")
    with FrontEnd(daemon.dir / "part") as vm:
        blk.Disk(vm.start_queue()).read(0, 512)
        shown = re.sub(r"VM part\w+", "...", output_of(daemon, "status"))
        filtered = output_of(daemon, "status", "vhost-scsi")
    for name in ("part", "nvme"):
        daemon.vhost_delete_controller(ctrlr=name)
    Initiator(daemon).detach()
    assert (
        f"drive Nvme0 (TCP 127.0.0.1:{port} enabled)\n"
        "└─ bdev Nvme0n1 (NVMe disk, 1MiB, 512-byte blocks)\n"
        "   ├─ bdev Nvme0n1p0 (Split Disk, 512KiB, 512-byte blocks)\n"
        "   │  └─ vhost-nvme nvme namespace 1 (nvme)\n"
        "   └─ bdev Nvme0n1p1 (Split Disk, 512KiB, 512-byte blocks)\n"
        "      └─ vhost-blk part (part)\n"
        "         └─ ... (1 queue)\n"
    ) in shown
    assert (
        f"├─ bdev {SHOWN} (Null disk, 1MiB, 512-byte blocks)\n"
        f"│  └─ subsystem {nqn} namespace 1 (TCP 127.0.0.1:{port})\n"
        f"│     └─ host nqn.2016-06.org.example:{SHOWN} (from TCP 127.0.0.1, controller 1, "
    ) in shown
    assert [line.split()[1:3] for line in filtered.splitlines()[2:]] == [
        ["bdev", "null"],
        ["bdev", "hdd"],
        ["vhost-scsi", "scsi"],
    ]


# ---- top ----


def disk_page(**reads):
    lines = []
    for name, (fast, slow_ones) in reads.items():
        labels = f'bdev="{name}",op="read"'
        lines += [
            f"pollux_bdev_requests_total{{{labels}}} {fast + slow_ones}",
            f"pollux_bdev_bytes_total{{{labels}}} {4096 * (fast + slow_ones)}",
            f'pollux_bdev_latency_seconds_bucket{{{labels},le="0.0001"}} {fast}',
            f'pollux_bdev_latency_seconds_bucket{{{labels},le="0.01"}} {fast + slow_ones}',
            f'pollux_bdev_latency_seconds_bucket{{{labels},le="+Inf"}} {fast + slow_ones}',
            f"pollux_bdev_latency_seconds_sum{{{labels}}} {slow_ones * 0.005}",
            f"pollux_bdev_latency_seconds_count{{{labels}}} {fast + slow_ones}",
        ]
    return "\n".join(lines)


def test_top_works_out_rates_and_sorts_by_any_column():
    table = Table(KINDS["disks"], None, False)
    before = Sample(disk_page(a=(100, 0), b=(0, 0), idle=(5, 5), anew=(9000, 0)), 10)
    after = Sample(disk_page(a=(4090, 10), b=(180, 20), idle=(5, 5), anew=(20, 0)), 12)
    table.update(before, after)
    assert [line.split()[:6] for line in table.plain_lines(table.sorted_rows(""))] == [
        ["DISK", "IOPS", "READ/S", "WRITE/S", "MEAN", "P99"],
        ["a", "2k", "7.8MiB", "0B", "12.5us", "<100us"],
        ["b", "100", "400KiB", "0B", "500us", "<10ms"],
        ["anew", "10", "40KiB", "0B", "0us", "<100us"],
        ["idle", "0", "0B", "0B", "-", "-"],
    ]
    table.move_sort(3)
    assert [row.name for row in table.sorted_rows("")] == ["b", "a", "anew", "idle"]
    table.update(after, Sample(disk_page(a=(6090, 10), **{"盘" * 60: (1, 0)}), 14))
    lines = table.screen_lines(table.sorted_rows(""), 100)
    assert lines[1].endswith("█▄") and max(map(width, lines)) <= 100


def test_top_once_is_plain_text(target):
    with target.connect(hostnqn=HOST):
        shown = output_of(target.daemon, "top", "--once", "-d", "0.05", "--sort", "name")
    tables = {block.split()[0]: block.splitlines()[1:] for block in shown.split("\n\n")}
    assert list(tables) == ["CORE", "DISK", "HOST", "VM"]
    names = [line.split()[0] for line in tables["DISK"]]
    assert names == ["base", "delayed", r'ev"il\n\x1b]0;x\x07\xc2\x9b', "hdd", "null", "ram"]


def test_top_runs_live_in_a_terminal(target):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 120, 0, 0))
    argv = [*DIE_WITH_PARENT, *RPC_PY, "-s", target.daemon.socket_path, "top", "-d", "0.05"]
    env = os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "COLUMNS": "120", "LINES": "30"}
    seen = bytearray()

    def shows(text):
        queue.check(nvme.read(0, 1, RAM))
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text.encode() in seen

    with (
        target.connect() as controller,
        subprocess.Popen(argv, stdin=theirs, stdout=theirs, env=env) as top,
    ):
        queue = controller.io_queue()
        try:
            for keys, text in (("", "█"), ("", r"\x1b]0;x"), ("2/zzz\r", "zzz"), (" ", "paused")):
                os.write(ours, keys.encode())
                wait_for(lambda text=text: shows(text), text)
            os.write(ours, b"\t<>r0q")
            wait_for(lambda: not shows("\0") and top.poll() is not None)
        finally:
            top.kill()
    os.close(ours)
    os.close(theirs)
    assert top.returncode == 0 and b"\x1b]0;" not in seen


# ---- The log ----


def test_a_hostile_name_is_one_line_of_the_log(target):
    daemon = target.daemon
    with target.connect(hostnqn=HOST):
        daemon.nvmf_subsystem_allow_any_host(nqn=NQN, allow_any_host=False)
        with pytest.raises(nvme.CommandError):
            target.connect(hostnqn=HOST)
        daemon.nvmf_subsystem_allow_any_host(nqn=NQN, allow_any_host=True)
    assert r'ev"il\x0a\x1b]0;x\x07\xc2\x9b' in daemon.log
    for line in daemon.log.splitlines():
        assert line.isprintable() and re.match(r"\d{4}-\S+Z [A-Z]+: ", line)


def test_what_a_peer_repeats_is_limited_and_counted(target):
    daemon, before = target.daemon, target.daemon.log.count("\n")

    def offend():
        with Connection(target.port) as connection:
            connection.send(b"GET / HTTP/1.1\r\n\r\n".ljust(128))
            connection.wait_closed()
        return metrics_of(daemon)("log_suppressed_lines_total") >= 5

    offences = 1
    while not offend():
        offences += 1
    lines = daemon.log.splitlines()[before:]
    assert sum("127.0.0.1" in line for line in lines) == offences - 5
    assert any("left out" in line for line in lines)


@pytest.mark.parametrize("is_journal", [True, False])
def test_the_journal_gets_priorities_and_no_times(build, is_journal):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        stream = os.fstat((theirs if is_journal else ours).fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        argv = [build / "bin/nvmf_tgt", "-g", "-c", "/nonexistent\n"]
        assert subprocess.run(argv, stderr=theirs, env=env, check=False).returncode == 1
        notice, error = ours.recv(4096).decode().splitlines()
    starts = ("<5>--", "<3>Cannot") if is_journal else (r"\S+Z NOTICE: --", r"\S+Z ERROR: Cannot")
    assert re.match(starts[0], notice) and re.match(starts[1], error)


# ---- SPDK's own viewers ----


def test_spdk_top_finds_exactly_its_keys(target):
    """It refuses an object with a key more or fewer, or a value of another type."""

    def check(objects, **kinds):
        assert objects
        for each in objects:
            assert {key: type(value) for key, value in each.items()} == kinds
            assert all(
                value >= 0 for key, value in each.items() if kinds[key] is int and key != "numa_id"
            )

    daemon, named = target.daemon, {"name": str, "id": int}
    with target.connect():
        reactors, pollers = daemon.framework_get_reactors(), daemon.thread_get_pollers()
        threads = daemon.thread_get_stats()
    times, lists = (
        {"busy": int, "idle": int},
        [f"{k}_pollers" for k in ("active", "timed", "paused")],
    )
    cpu = dict.fromkeys(("lcore", "numa_id", "tid", "irq", "sys", "usr"), int)
    check([reactors], tick_rate=int, pid=int, reactors=list)
    check(reactors["reactors"], **times, **cpu, in_interrupt=bool, lw_threads=list)
    check(reactors["reactors"][0]["lw_threads"], **named, cpumask=str, elapsed=int)
    check(threads["threads"], **named, **times, cpumask=str, **{f"{k}_count": int for k in lists})
    check(pollers["threads"], **named, **dict.fromkeys(lists, list))
    every_poller = [poller for kind in lists for poller in pollers["threads"][0][kind]]
    check(every_poller, **named, state=str, run_count=int, busy_count=int)
    scheduler = {"scheduler_name": str, "isolated_core_mask": str}
    check(
        [daemon.framework_get_scheduler()], **scheduler, scheduler_period=int, scheduling_core=int
    )
    assert threads["threads"][0]["id"] == reactors["reactors"][0]["lw_threads"][0]["id"]
    assert daemon.framework_wait_init() is True


def test_iostat_can_work_out_its_columns(target):
    daemon = target.daemon
    daemon.bdev_set_qd_sampling_period(name="delayed", period=100)
    before = daemon.bdev_get_iostat(names=["delayed"])
    with target.connect() as controller:
        queue = controller.io_queue()
        for cid in queue.submit_all([nvme.read(0, 8, DELAYED)] * 4):
            queue.wait(cid)
    after = daemon.bdev_get_iostat(names=["delayed"])
    old, new = before["bdevs"][0], after["bdevs"][0]
    keys = {"name", "bytes_read", "bytes_written", "bytes_unmapped", "bytes_copied", "io_error"}
    keys |= {"queue_depth_polling_period", "queue_depth", "io_time", "weighted_io_time"}
    for op in ("read", "write", "unmap", "copy"):
        keys |= {f"num_{op}_ops", *(f"{end}{op}_latency_ticks" for end in ("", "min_", "max_"))}
    assert new.keys() >= keys
    rise = {key: new[key] - old[key] for key in keys - {"name", "io_error"}}
    elapsed_us = (after["ticks"] - before["ticks"]) * 1e6 / after["tick_rate"]
    assert (rise["num_read_ops"], rise["bytes_read"]) == (4, 4 * 4096)
    assert rise["read_latency_ticks"] * 1e6 / after["tick_rate"] / 4 >= 0.9 * DELAY_US
    assert 0 < rise["io_time"] / elapsed_us <= 1
    assert rise["weighted_io_time"] / rise["io_time"] == pytest.approx(4, rel=0.1)
