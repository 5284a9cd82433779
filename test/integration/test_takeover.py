"""--takeover: what passes to the new daemon, and that no failure of it harms the old one."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Daemon, wait_for
from harness import nvme_command as nvme
from harness import virtio_blk as blk
from harness.daemon import TAKEOVER_STEPS
from harness.initiator import VerifiedLoad
from harness.nvme_tcp import Controller
from harness.tcp_target import NQN, check_round_trip, noise, two_cores
from harness.util import unavailable
from harness.vhost_user import FrontEnd

NULL_DISK = {"name": "halfway", "num_blocks": 8, "block_size": 512}


class Clients:
    """A host under load and a VM, on a daemon with a RAM disk and a file."""

    def __init__(self, daemon, stack):
        self.daemon = daemon
        (daemon.dir / "file").write_bytes(bytes(4 << 20))
        daemon.bdev_aio_create(name="file", filename="file", block_size=512)
        daemon.bdev_malloc_create(name="ram", num_blocks=8192, block_size=512)
        daemon.vhost_create_blk_controller(ctrlr="vm", dev_name="ram")
        self.port = daemon.export_tcp(NQN, "file")
        self.host = stack.enter_context(Controller(self.port, NQN, kato_ms=600_000))
        self.disk = blk.Disk(stack.enter_context(FrontEnd(daemon.dir / "vm")).start_queue())
        self.queue = self.host.io_queue()
        self.rounds = 0

    def check(self, load):
        load.progress()
        assert self.disk.read(0, 512) == bytes([self.rounds]) * 512
        self.rounds += 1
        self.disk.write(0, bytes([self.rounds]) * 512)
        self.host.identify(1)
        with Controller(self.port, NQN), FrontEnd(self.daemon.dir / "vm"):
            pass


@pytest.fixture(scope="module")
def clients(start_module_daemon):
    with contextlib.ExitStack() as stack:
        yield Clients(start_module_daemon("pollux_tgt", *two_cores()), stack)


def test_takeovers_in_a_row_lose_no_io_and_gather_nothing(clients, size):
    with clients.daemon.no_leaks(), VerifiedLoad(clients.queue) as load:
        for _ in range(size(3, 50)):
            clients.daemon.take_over()
            clients.check(load)


def test_io_goes_on_if_the_new_daemon_is_killed_at_any_step(clients):
    daemon = clients.daemon
    with daemon.no_leaks(), VerifiedLoad(clients.queue) as load:
        for step in TAKEOVER_STEPS:
            daemon.kill_successor_at(step)
            clients.check(load)
    assert daemon.log.count("this daemon carries on. The new daemon has gone.") >= len(
        TAKEOVER_STEPS
    )


@pytest.mark.parametrize(
    ("step", "limit"), [("built", "--takeover-timeout"), ("imported", "--takeover-pause")]
)
def test_a_new_daemon_that_hangs_is_given_up_and_never_serves(clients, step, limit):
    daemon, logged = clients.daemon, len(clients.daemon.log)
    with VerifiedLoad(clients.queue) as load:
        successor = daemon.start_successor(limit, "0.4", stop_at=step)
        wait_for(lambda: "this daemon carries on" in daemon.log[logged:])
        clients.check(load)
        # Only one SIGCONT: another could cancel the stop that LeakSanitizer uses at exit.
        os.waitid(os.P_PID, successor.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        successor.send_signal(signal.SIGCONT)
        assert successor.wait(60) == 1
        clients.check(load)


def test_a_disk_that_does_not_drain_is_named_and_io_resumes(clients):
    daemon = clients.daemon
    daemon.bdev_null_create(name="null", num_blocks=64, block_size=512)
    daemon.bdev_error_create(base_name="null")
    daemon.bdev_error_inject_error(name="EE_null", io_type="read", error_type="pending", num=1)
    nsid = daemon.nvmf_subsystem_add_ns(nqn=NQN, namespace={"bdev_name": "EE_null"})
    clients.queue.submit(nvme.read(0, 1, nsid))
    check_round_trip(clients.queue)
    said = daemon.refused_takeover("--takeover-pause", "0.05")
    assert "The old daemon says: The bdev 'EE_null' has not finished its I/O." in said
    daemon.bdev_error_delete(name="EE_null")
    daemon.bdev_null_delete(name="null")
    assert clients.queue.wait_any().status
    check_round_trip(clients.queue)


def test_a_program_that_lacks_a_part_refuses(clients, build):
    argv = [build / "bin/nvmf_tgt" if "pollux_tgt" in str(w) else w for w in clients.daemon.argv]
    assert "'parts/vhost' has no place" in clients.daemon.refused_takeover(argv=argv)
    clients.disk.read(0, 512)


def test_calls_are_held_and_answered_by_whichever_daemon_serves(clients):
    daemon = clients.daemon
    request = json.dumps({"id": 1, "method": "bdev_null_create", "params": NULL_DISK}).encode()
    with daemon.connect() as halfway, ThreadPoolExecutor() as pool:
        halfway.sendall(request[:20])
        successor = daemon.stop_successor_at("built")
        held = pool.submit(daemon.bdev_malloc_create, name="held", num_blocks=8, block_size=512)
        check_round_trip(clients.queue)
        assert not held.done()
        successor.send_signal(signal.SIGCONT)
        daemon.yield_to(successor)
        assert held.result() == "held"
        halfway.sendall(request[20:])
        assert json.loads(halfway.makefile().readline())["result"] == "halfway"


def test_disks_keep_their_data_identity_limits_and_counters(nvmf_tgt):
    daemon, path = nvmf_tgt, nvmf_tgt.dir / "file"
    path.write_bytes(bytes(1 << 20))
    daemon.bdev_aio_create(name="file", filename=str(path), block_size=512)
    daemon.bdev_malloc_create(name="ram", num_blocks=65536, block_size=512)
    daemon.bdev_split_create(base_bdev="ram", split_count=2)
    daemon.bdev_error_create(base_name="ramp1")
    daemon.bdev_error_inject_error(name="EE_ramp1", io_type="flush", error_type="failure", num=2)
    daemon.bdev_set_qos_limit(name="ramp0", rw_mbytes_per_sec=500)
    daemon.bdev_enable_histogram(name="file", enable=True)
    daemon.bdev_set_qd_sampling_period(name="file", period=100)
    with Controller(daemon.export_tcp(NQN, "file", "ramp0", "EE_ramp1"), NQN) as host:
        queue = host.io_queue()
        for nsid in (1, 2, 3):
            queue.check(nvme.write(0, noise(8192, nsid), nsid))
        assert queue.execute(nvme.flush(3)).status
        os.truncate(path, 2 << 20)
        path.unlink()

        def view():
            config = [daemon.framework_get_config(name=name) for name in ("bdev", "nvmf")]
            # Times that are not in ticks depend on each daemon's estimate of the clock's rate.
            counters = [
                {key: value for key, value in disk.items() if not key.endswith("io_time")}
                for disk in daemon.bdev_get_iostat()["bdevs"]
            ]
            histogram = daemon.bdev_get_histogram(name="file")["histogram"]
            return daemon.bdev_get_bdevs(), config, counters, histogram

        before = view()
        daemon.take_over()
        assert view() == before
        for nsid in (1, 2, 3):
            assert queue.check(nvme.read(0, 16, nsid)).data == noise(8192, nsid)
        assert [bool(queue.execute(nvme.flush(3)).status) for _ in range(2)] == [True, False]


def test_io_that_a_limit_holds_back_does_not_prolong_the_pause_and_is_still_paid_for(nvmf_tgt):
    nvmf_tgt.bdev_null_create(name="slow", num_blocks=1024, block_size=512)
    nvmf_tgt.bdev_set_qos_limit(name="slow", r_mbytes_per_sec=1)
    with Controller(nvmf_tgt.export_tcp(NQN, "slow"), NQN) as host:
        queue = host.io_queue(128)
        cids = queue.submit_all([nvme.read(0, 256)] * 100)  # 12 s of the limit
        queue.check(nvme.flush())
        nvmf_tgt.take_over("--takeover-pause", "5")
        assert not any(queue.wait(cid).status for cid in cids)
        late = queue.submit(nvme.read(0, 1))
        queue.check(nvme.flush())
        assert late in queue.in_flight
        nvmf_tgt.bdev_set_qos_limit(name="slow", r_mbytes_per_sec=0)
        assert queue.wait(late).status == 0


def is_locked(core):
    with open(f"/var/tmp/spdk_cpu_lock_{core:03}", "a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    os.unlink(file.name)
    return False


def test_the_new_daemon_may_have_other_cores_and_inherits_the_locks(build):
    cpu = min(os.sched_getaffinity(0))
    a, b, c = (300 + os.getpid() % 200 * 3 + i for i in range(3))
    with Daemon(build / "bin/pollux_tgt", "-f", "pid") as daemon:
        daemon.argv.remove("--disable-cpumask-locks")
        common = list(daemon.argv)
        daemon.argv += ["--lcores", f"({a},{b})@{cpu}"]
        daemon.start()
        daemon.bdev_malloc_create(name="ram", num_blocks=64, block_size=512)
        for name, cores in {"all": f"[{a},{b}]", "lost": f"[{a}]", "kept": f"[{b}]"}.items():
            daemon.vhost_create_blk_controller(ctrlr=name, dev_name="ram", cpumask=cores)
        with FrontEnd(daemon.dir / "lost") as vm:
            disk = blk.Disk(vm.start_queue())
            disk.write(0, b"x" * 512)
            daemon.take_over("--lcores", f"({b},{c})@{cpu}", argv=common)
            assert disk.read(0, 512) == b"x" * 512
        masks = [int(each["cpumask"], 16) for each in daemon.vhost_get_controllers()]
        assert masks == [1 << b | 1 << c, 1 << b | 1 << c, 1 << b]
        assert [is_locked(core) for core in (a, b, c)] == [False, True, True]
        assert (daemon.dir / "pid").read_text() == f"{daemon.pid}\n"
        rival = subprocess.run(common, capture_output=True, text=True, env=daemon.env, check=False)
        assert "Another daemon is using" in rival.stderr
        daemon.stop()
        assert sorted(path.name for path in daemon.dir.iterdir()) == ["log", "pid"]


def test_a_disk_without_support_is_named_before_anything_stops(build):
    with Daemon(build / "examples/stamp_bdev").start() as daemon:
        daemon.bdev_stamp_create(name="stamps", num_blocks=8)
        assert "The bdev 'stamps' (Stamp disk) cannot be handed over" in daemon.refused_takeover()


def test_there_must_be_a_running_daemon(start_daemon):
    waiting = start_daemon("nvmf_tgt", "--wait-for-rpc")
    assert "waits for framework_start_init" in waiting.refused_takeover()
    assert "No daemon is running at" in waiting.refused_takeover("-r", "nowhere.sock")
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind(str(waiting.dir / "other.sock"))
        stranger.listen()
        successor = waiting.start_successor("-r", "other.sock")
        with stranger.accept()[0] as connection:
            connection.sendall(b'{"jsonrpc":"2.0","error":{"code":-32700},"id":null}\n')
            assert successor.wait(60) == 1
    assert "does not speak Pollux's handover" in waiting.log


def test_stopping_the_old_daemon_ends_the_takeover(nvmf_tgt):
    successor = nvmf_tgt.stop_successor_at("built")
    nvmf_tgt.stop()
    successor.send_signal(signal.SIGCONT)
    assert successor.wait(60) == 1
    assert "The old daemon says: The daemon was told to stop." in nvmf_tgt.log


def test_another_user_may_not_take_over(nvmf_tgt):
    if os.geteuid():
        unavailable("root, to act as another user")
    nvmf_tgt.dir.chmod(0o755)
    nvmf_tgt.socket_path.chmod(0o666)
    # With the right to read the program, wherever it was built.
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    nobody += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    nvmf_tgt.env["XDG_RUNTIME_DIR"] = "/tmp"
    said = nvmf_tgt.refused_takeover(argv=[*nobody, *nvmf_tgt.argv])
    assert "Only user 0 or root may take over, not user 65534." in said


def test_root_becomes_the_user_whose_daemon_it_takes_over(build):
    if os.geteuid():
        unavailable("root, to act as another user")
    # With the right to read the program, wherever it was built.
    user = ["setpriv", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    user += ["--regid=65533", "--groups=65532", "--pdeathsig=KILL"]
    with Daemon(build / "bin/nvmf_tgt", env={"XDG_RUNTIME_DIR": "/tmp"}) as daemon:
        as_root = list(daemon.argv)
        daemon.dir.chmod(0o777)
        daemon.argv = [*user, "--reuid=65534", *as_root]
        daemon.start()
        daemon.socket_path.chmod(0o666)
        said = daemon.refused_takeover(argv=[*user, "--reuid=65531", *as_root])
        assert "(takeover): Only user 65534 or root may take over, not user 65531." in said
        daemon.take_over(argv=as_root)
        for thread in Path(f"/proc/{daemon.pid}/task").iterdir():
            status = " ".join((thread / "status").read_text().split())
            assert f"Uid:{' 65534' * 4} Gid:{' 65533' * 4} " in status
            assert "Groups: 65532 " in status
            assert f"CapPrm: {0:016}" in status
        daemon.take_over()
