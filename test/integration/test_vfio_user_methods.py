"""The methods that make vfio-user sockets, and the NVMe driver as their client."""

import contextlib
import json
import re
import signal
import subprocess

import pytest

from harness import ROOT, wait_for
from harness import nvme_command as nvme
from harness import vfio_user as vfio
from harness.nvme_command import field
from harness.nvme_pci import Host, doorbell_buffer_config
from harness.nvme_tcp import Controller
from harness.tcp_target import noise
from harness.util import DIE_WITH_PARENT, SANITIZER_ENV
from harness.vfio_user import export_vfio_user

NQN = "nqn.2016-06.io.spdk:vm"


@pytest.fixture(scope="module")
def shared(start_module_daemon):
    daemon = start_module_daemon("pollux_tgt", "--lcores", "0@0,1@0")
    for name in "abc":
        daemon.bdev_malloc_create(name=name, num_blocks=32768, block_size=512)
    daemon.nvmf_create_transport(trtype="vfiouser")
    daemon.nvmf_create_transport(trtype="TCP")
    return daemon


@pytest.fixture
def daemon(shared):
    with shared.no_leaks():
        yield shared
        for controller in shared.vhost_get_controllers():
            shared.vhost_delete_controller(ctrlr=controller["ctrlr"])
        for subsystem in shared.nvmf_get_subsystems()[1:]:
            shared.nvmf_delete_subsystem(nqn=subsystem["nqn"])


def create(daemon, name, *bdevs, **options):
    daemon.vhost_create_nvme_controller(ctrlr=name, **{"io_queues": 4, **options})
    for bdev in bdevs:
        daemon.vhost_nvme_controller_add_ns(ctrlr=name, bdev_name=bdev)
    return daemon.dir / name


def reason(daemon, method, **params):
    return daemon.refused(method, **params).data["reason"]


def test_the_legacy_commands_make_a_controller_that_is_listed_and_deleted(daemon):
    rpc = [ROOT / "scripts/rpc.py", "-s", daemon.socket_path]
    lines = "construct_vhost_nvme_controller --cpumask 0x2 old 2\nadd_vhost_nvme_ns old a\n"
    subprocess.run(rpc, input=lines, text=True, check=True)
    with Host(daemon.dir / "old") as host:
        host.io_queue()
        (listed,) = daemon.vhost_get_controllers()
        assert (listed["ctrlr"], listed["cpumask"], listed["socket"]) == ("old", "0x2", "old")
        assert listed["backend_specific"] == {"namespaces": [{"nsid": 1, "bdev": "a"}]}
        (session,) = listed["sessions"]
        assert (session["name"], session["started"], session["max_queues"]) == ("olds1", True, 1)
        groups = daemon.nvmf_get_stats()["poll_groups"]
        assert [group["current_io_qpairs"] for group in groups] == [0, 1]
        assert len(daemon.nvmf_get_subsystems()) == 1
        nqn = host.admin.check(nvme.identify(1)).data[768:1024].rstrip(b"\0").decode()
        assert reason(daemon, "nvmf_delete_subsystem", nqn=nqn) == "unsupported"
        assert reason(daemon, "vhost_delete_controller", ctrlr="old") == "controller_in_use"
    daemon.vhost_delete_controller(ctrlr="old")
    assert not (daemon.dir / "old").exists()
    create(daemon, "old", "a")


def test_mistakes_with_the_vhost_methods_are_named(daemon):
    create(daemon, "drive", "a")
    daemon.vhost_create_blk_controller(ctrlr="blk", dev_name="b")
    (daemon.dir / "file_in_the_way").touch()
    make, add = "vhost_create_nvme_controller", "vhost_nvme_controller_add_ns"
    assert reason(daemon, make, ctrlr="blk", io_queues=1) == "controller_exists"
    assert reason(daemon, make, ctrlr="x", io_queues=512) == "out_of_range"
    assert reason(daemon, make, ctrlr="x", io_queues=1, cpumask="4") == "bad_cpumask"
    assert reason(daemon, make, ctrlr="file_in_the_way", io_queues=1) == "path_in_use"
    assert reason(daemon, add, ctrlr="blk", bdev_name="c") == "wrong_controller_type"
    assert reason(daemon, add, ctrlr="drive", bdev_name="c", nsid=1) == "already_exists"
    assert daemon.refused(add, ctrlr="drive", bdev_name="none").message == "No such device"
    coalescing = {"ctrlr": "drive", "delay_base_us": 1, "iops_threshold": 100}
    assert "feature 8" in str(daemon.refused("vhost_controller_set_coalescing", **coalescing).data)
    assert [c["ctrlr"] for c in daemon.vhost_get_controllers()] == ["drive", "blk"]


def test_a_host_hears_of_namespaces_that_come_and_go(daemon):
    with Host(create(daemon, "drive")) as host:
        queue = host.io_queue()
        host.admin.check(nvme.set_feature(0x0B, 0x100))
        daemon.bdev_null_create(name="brief", num_blocks=8, block_size=512)
        changes = [
            (lambda: daemon.vhost_nvme_controller_add_ns(ctrlr="drive", bdev_name="brief"), 0),
            (lambda: daemon.bdev_null_delete(name="brief"), 0x00B),
        ]
        for change, status in changes:
            event = host.admin.submit(nvme.async_event())
            change()
            assert host.admin.wait(event).result == 0x040002
            assert field(host.admin.check(nvme.get_log(4, 4096)).data, 0, 8) == 1
            assert queue.run(nvme.read(0, 1)).status == status


def test_a_subsystem_is_served_over_tcp_and_to_a_vm_at_once(daemon):
    path, data = export_vfio_user(daemon, NQN, "a"), noise(4096)
    port = daemon.listen_tcp(NQN)
    address = daemon.nvmf_get_subsystems(nqn=NQN)[0]["listen_addresses"][0]
    assert (address["trtype"], address["traddr"]) == ("VFIOUSER", str(path.parent))
    with Host(path) as host, Controller(port, NQN) as remote:
        host.io_queue().check(nvme.write(0, data))
        assert remote.io_queue().check(nvme.read(0, 8)).data == data
        assert remote.admin.execute(nvme.Command(0x7C)).status == 0x001
        assert len(daemon.nvmf_subsystem_get_qpairs(nqn=NQN)) == 4
        with Controller(port, nvme.DISCOVERY_NQN) as discovery:
            assert field(discovery.admin.check(nvme.get_log(0x70, 1024)).data, 8, 8) == 1
        daemon.nvmf_subsystem_remove_listener(nqn=NQN, listen_address=address)
        host.await_hang_up()
        assert not path.exists()


def test_mistakes_with_listeners_are_named(daemon):
    folder = export_vfio_user(daemon, NQN).parent
    daemon.nvmf_create_subsystem(nqn=NQN + "2")

    def hint(nqn, traddr):
        address = {"trtype": "VFIOUSER", "traddr": str(traddr), "trsvcid": "0"}
        return str(
            daemon.refused("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address).data
        )

    assert "serves another subsystem" in hint(NQN + "2", f"{folder}/")
    assert "No such file or directory" in hint(NQN + "2", folder / "missing")
    assert "at most 107 bytes" in hint(NQN + "2", folder / ("x" * 108))
    assert "discovery" in hint(nvme.DISCOVERY_NQN, daemon.dir)
    assert not (daemon.dir / "cntrl").exists()
    Host(folder / "cntrl").close()


def test_the_allow_list_applies_to_a_name_that_the_log_gives(daemon):
    path = export_vfio_user(daemon, NQN, allow_any_host=False)
    with vfio.Client(path) as client:
        client.await_hang_up()
    hostnqn = wait_for(lambda: re.search(r"allow any host, or the host (\S+)\.\n", daemon.log))[1]
    daemon.nvmf_subsystem_add_host(nqn=NQN, host=hostnqn)
    with Host(path) as host:
        daemon.nvmf_subsystem_remove_host(nqn=NQN, host=hostnqn)
        host.await_hang_up()


def test_a_saved_configuration_comes_back_after_a_crash(start_daemon, tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"subsystems": []}')
    daemon = start_daemon("vhost", "-c", config)
    make = "nvmf_create_transport"
    assert reason(daemon, make, trtype="VFIOUSER", max_io_qpairs_per_ctrlr=512) == "out_of_range"
    both = {"mapped_doorbells": True, "disable_mappable_bar0": True}
    assert reason(daemon, make, trtype="VFIOUSER", **both) == "conflict"
    daemon.nvmf_create_transport(trtype="VFIOUSER", disable_shadow_doorbells=True)
    for name in "ab":
        daemon.bdev_null_create(name=name, num_blocks=8, block_size=512)
    paths = [create(daemon, "drive", io_queues=2), export_vfio_user(daemon, NQN, "b")]
    daemon.vhost_nvme_controller_add_ns(ctrlr="drive", bdev_name="a", nsid=7)

    def save():
        names = [entry["subsystem"] for entry in daemon.framework_get_subsystems()]
        return [{"subsystem": n, "config": daemon.framework_get_config(name=n)} for n in names]

    def identities():
        with Host(paths[0]) as first, Host(paths[1]) as second:
            assert second.admin.run(doorbell_buffer_config(1 << 32, 1 << 33)).status == 0x001
            asked = [nvme.identify(1), nvme.identify(2), nvme.identify(0, 7)]
            return [host.admin.check(c).data for host in (first, second) for c in asked]

    saved, before = save(), identities()
    config.write_text(json.dumps({"subsystems": saved}))
    daemon.kill()
    daemon.start()
    assert (save(), identities()) == (saved, before)
    with Host(paths[0]) as host:
        host.io_queue()
        daemon.stop()
        host.await_hang_up()
    assert not any(path.exists() for path in paths)


# ---- The driver ----


def perf(build, path, *flags):
    argv = [*DIE_WITH_PARENT, build / "bin/nvme_perf", "-r", f"trtype:VFIOUSER traddr:{path}"]
    argv += ["--no-huge", "-q", "32", "-w", "randrw", "-M", "50", *flags]
    return subprocess.run(argv, env=SANITIZER_ENV, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("kind", "io_size"), [("socket", "4k"), ("mapped", "2m"), ("folder", "68k")]
)
def test_nvme_perf_verifies_its_data(daemon, build, kind, io_size):
    if kind == "folder":
        path = export_vfio_user(daemon, NQN, "a").parent
    else:
        path = create(daemon, "drive", "a", mapped_doorbells=kind == "mapped")
    amount = ["-q", "2", "-d", "24"] if io_size == "2m" else ["-d", "500"]
    done = perf(build, path, "-o", io_size, "-P", "2", "-t", "60", "--verify", *amount)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"Verified reads: (\d+)", done.stdout)[1]) > 0


def test_the_driver_says_why_it_cannot_attach(daemon, build):
    path = create(daemon, "drive", "a")
    assert "No such file" in perf(build, daemon.dir / "none", "-o", "4k", "-t", "1").stderr
    with Host(path):
        assert "has another client" in perf(build, path, "-o", "4k", "-t", "1").stderr
    address = {"name": "self", "trtype": "VFIOUSER", "traddr": str(path)}
    assert reason(daemon, "bdev_nvme_attach_controller", **address) == "own_socket"


@contextlib.contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_the_bdev_outlives_a_stall_a_reset_a_crash_and_a_takeover(start_daemon, tmp_path):
    (tmp_path / "disk").write_bytes(bytes(1 << 20))
    server = start_daemon("nvmf_tgt", "--state", tmp_path / "state")
    server.bdev_aio_create(name="file", filename=str(tmp_path / "disk"), block_size=512)
    # Without shadow doorbells each command is a message, and a stall fills the socket.
    server.nvmf_create_transport(
        trtype="VFIOUSER", disable_shadow_doorbells=True, max_queue_depth=1024
    )
    folder = export_vfio_user(server, NQN, "file").parent
    client = start_daemon("vhost")
    names = client.bdev_nvme_attach_controller(
        name="remote",
        trtype="VFIOUSER",
        traddr=str(folder),
        ctrlr_loss_timeout_sec=-1,
        reconnect_delay_sec=1,
    )
    assert names == ["remoten1"]
    with Host(create(client, "drive", "remoten1")) as host:
        queue = host.io_queue(entries=1024)

        def round_trip(seed):
            data = noise(65536, seed)
            queue.check(nvme.write(8, data))
            assert queue.check(nvme.read(8, 128)).data == data
            assert (tmp_path / "disk").read_bytes()[4096:][:65536] == data

        round_trip(1)
        with stopped(server):
            cids = []
            for _ in range(250):
                cids.append(queue.submit(nvme.read(0, 1)))
                host.get(0)
        assert {queue.wait(cid).status for cid in cids} == {0}
        client.bdev_nvme_reset_controller(name="remote")
        round_trip(2)
        server.kill()
        server.start()
        round_trip(3)
        client.take_over()
        round_trip(4)
