"""Runs everything in examples/."""

import subprocess

from harness import ROOT, Daemon, free_port
from harness import nvme_command as nvme
from harness.nvme_tcp import Controller
from harness.tcp_target import NQN, check_round_trip

EXAMPLES = ROOT / "examples"


def hello(build, name):
    config = EXAMPLES / "hello_bdev/bdev.json"
    argv = [build / "examples/hello_bdev", "--no-huge", "-c", config, "-b", name]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False)


def test_hello_bdev(build):
    done = hello(build, "Malloc0")
    assert (done.returncode, done.stdout) == (0, "Read back: Hello, Malloc0!\n"), done.stderr


def test_hello_bdev_names_a_missing_bdev(build):
    done = hello(build, "Other")
    assert done.returncode == 1
    assert "no bdev 'Other'" in done.stderr


def test_stamp_bdev(build):
    assert len((EXAMPLES / "stamp_bdev/stamp.c").read_text().splitlines()) < 100
    with Daemon(build / "examples/stamp_bdev").start() as daemon:
        daemon.bdev_stamp_create(name="s", num_blocks=1 << 40)
        assert "bdev_stamp_create" in str(daemon.framework_get_config(name="bdev"))
        with Controller(daemon.export_tcp(NQN, "s"), NQN) as controller:
            queue, first = controller.io_queue(), 1 << 35
            stamps = ((first + i).to_bytes(512, "little") for i in range(3))
            assert queue.check(nvme.read(first, 3)).data == b"".join(stamps)
            assert queue.execute(nvme.write(0, bytes(512))).status
            daemon.bdev_stamp_delete(name="s")
            assert controller.namespaces() == []


def test_configuration(start_daemon, tmp_path):
    port, config = free_port(), tmp_path / "config.json"
    config.write_text((EXAMPLES / "nvmf_tcp.json").read_text().replace('"4420"', f'"{port}"'))
    daemon = start_daemon("nvmf_tgt", "-c", config)
    [limited] = daemon.bdev_get_bdevs(name="Malloc0p1")
    assert limited["assigned_rate_limits"]["rw_ios_per_sec"] == 20000
    with Controller(port, "nqn.2016-06.io.spdk:cnode1") as controller:
        queue = controller.io_queue()
        for nsid in (1, 2):
            check_round_trip(queue, nsid=nsid)
