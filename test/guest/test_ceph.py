"""RBD bdevs against a real one-node cluster, which all the tests here share."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from harness import ROOT, free_port, unavailable, wait_for
from harness import nvme_command as nvme
from harness import virtio_blk as blk
from harness.ceph import running_ceph
from harness.guest_memory import PAGE, Region
from harness.nvme_tcp import Controller
from harness.vhost_user import FrontEnd
from harness.virtqueue import Buffer

NQN = "nqn.2016-06.io.spdk:ceph"
MIB = 1 << 20
OBJECT_BLOCKS = 4 * MIB // 512
COMPARE_FAILURE = 0x285
ATOMIC_UNIT_EXCEEDED = 0x14
LOCKING = "layering,exclusive-lock,object-map"
BRIEFLY = {"client_mount_timeout": "2"}
WRITE_BACK = {
    "rbd_cache": "true",
    "rbd_cache_policy": "writeback",
    "rbd_cache_writethrough_until_flush": "false",
    "rbd_cache_max_dirty_age": "3600",
}


@pytest.fixture(scope="module")
def ceph(build):
    if "CONFIG_RBD := y" not in (build / "config.mk").read_text() or not shutil.which("ceph-osd"):
        pytest.skip("Ceph is missing: run scripts/pkgdep.sh --guest, then ./configure")
    with running_ceph() as cluster:
        yield cluster


@pytest.fixture
def start_gateway(start_daemon, ceph):
    return lambda *flags: start_daemon("nvmf_tgt", *flags, env=ceph.env)


@pytest.fixture
def gateway(start_gateway):
    return start_gateway()


def disk(image, **more):
    return {"pool_name": "rbd", "rbd_name": image, "block_size": 512, **more}


def noise(size, seed=1):
    return random.Random(seed).randbytes(size)


@contextmanager
def host_of(daemon, *bdevs):
    with Controller(daemon.export_tcp(NQN, *bdevs), NQN) as controller:
        yield controller, controller.io_queue(128)


def read_all(queue, size):
    reads = [nvme.read(block, 256) for block in range(0, size // 512, 256)]
    return b"".join(done.data for done in queue.execute_all(reads))


def compare_and_write(queue, block, expected, new):
    """Returns the status of each half."""
    first, second = nvme.compare(block, expected), nvme.write(block, new)
    first.flags |= 1
    second.flags |= 2
    return tuple(queue.wait(cid).status for cid in queue.submit_all([first, second]))


def test_an_import_is_read_and_writes_are_what_export_gives(gateway, ceph, size):
    model, chance = bytearray(noise(9 * MIB)), random.Random(2)
    image = ceph.image(data=bytes(model), features=LOCKING)
    assert gateway.bdev_rbd_create(**disk(image)) == "Ceph0"
    with host_of(gateway, "Ceph0") as (_, queue):
        assert read_all(queue, len(model)) == model
        for _ in range(size(150, 3000)):
            blocks = chance.choice([1, 8, chance.randint(1, 256)])
            anywhere = chance.randrange(len(model) // 512 - blocks)
            block = chance.choice([anywhere, OBJECT_BLOCKS - chance.randrange(blocks + 1)])
            if chance.random() < 0.7:
                data = chance.randbytes(512 * blocks)
                command = nvme.write(block, data, fua=chance.random() < 0.2)
            else:
                data, command = bytes(512 * blocks), nvme.write_zeroes(block, blocks)
                command.cdw12 |= chance.getrandbits(1) << 25  # it may deallocate
            queue.check(command)
            model[512 * block : 512 * (block + blocks)] = data
        queue.check(nvme.flush())
        assert ceph.export(image) == model == read_all(queue, len(model))

        queue.check(nvme.deallocate([(0, OBJECT_BLOCKS)]))
        extents = json.loads(ceph.rbd("diff", image, "--format=json"))
        assert min(extent["offset"] for extent in extents) == 4 * MIB
        assert read_all(queue, len(model)) == bytes(4 * MIB) + model[4 * MIB :]
    assert "exclusive-lock" in gateway.log
    gateway.bdev_rbd_delete(name="Ceph0")
    assert not json.loads(ceph.rbd("status", image, "--format=json"))["watchers"]


def test_fua_and_flush_get_past_a_write_back_cache(gateway, ceph):
    image = ceph.image(1)
    gateway.bdev_rbd_create(**disk(image, config=WRITE_BACK))
    assert "rbd_cache on" in gateway.log
    with host_of(gateway, "Ceph0") as (_, queue):
        queue.check(nvme.write(0, b"a" * 4096))
        assert ceph.export(image)[:4096] == bytes(4096), "the cache holds nothing back"
        queue.check(nvme.flush())
        assert ceph.export(image)[:4096] == b"a" * 4096
        queue.check(nvme.write(0, b"b" * 4096, fua=True))
        gateway.kill()
    assert ceph.export(image)[:4096] == b"b" * 4096


def test_a_vm_uses_an_image_and_cannot_crash_cephs_threads(start_daemon, ceph):
    daemon, image, data = start_daemon("vhost", env=ceph.env), ceph.image(1), noise(8192)
    daemon.vhost_create_blk_controller(ctrlr="vm", dev_name=daemon.bdev_rbd_create(**disk(image)))
    with FrontEnd(daemon.dir / "vm") as vm:
        doomed = vm.add_region(Region(1 << 40, PAGE))
        drive = blk.Disk(vm.start_queue())
        drive.write(1, data[:100], data[100:5000], data[5000:])
        assert drive.read(1, 7, 8000, 185) == data == ceph.export(image)[512 : 512 + 8192]
        os.ftruncate(doomed.fd, 0)
        drive.submit(blk.IN, writable=[Buffer(1 << 40, PAGE)])
        vm.wait_until_closed()
    daemon.wait_for_log("memory was truncated")


@pytest.mark.parametrize("config", [{}, WRITE_BACK], ids=["uncached", "cached"])
def test_more_io_than_ceph_lets_in_flight_finishes(ceph, build, tmp_path, config):
    """Its throttles block the threads that also deliver completions."""
    tight = {"objecter_inflight_ops": "8", "librados_thread_count": "1", **config}
    params = disk(ceph.image(4), config=ceph.options() | tight)
    calls = [{"method": "bdev_rbd_create", "params": params}]
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
    argv = [build / "bin/bdevperf", "-c", path, "-q256", "-o4096", "-wverify", "-d2000", "-t100"]
    argv += ["--fua", "--no-huge", "--no-rpc-server", "--disable-cpumask-locks"]
    subprocess.run(argv, check=True, timeout=120)


def test_two_gateways_share_an_identity_and_compare_and_write(start_gateway, ceph, size):
    image, rounds = ceph.image(), size(40, 1000)
    gateways = [start_gateway(), start_gateway()]

    def count_up(queue):
        done = 0
        while done < rounds:
            old = queue.check(nvme.read(5, 1)).data
            new = (int.from_bytes(old, "little") + 1).to_bytes(512, "little")
            status = compare_and_write(queue, 5, old, new)[0]
            assert status in (0, COMPARE_FAILURE)
            done += not status

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        names = [g.bdev_rbd_create(**disk(image, name=f"d{i}")) for i, g in enumerate(gateways)]
        hosts = [stack.enter_context(host_of(*pair)) for pair in zip(gateways, names, strict=True)]
        assert hosts[0][0].identify(3, 1) == hosts[1][0].identify(3, 1)
        assert compare_and_write(hosts[0][1], 5, b"x" * 512, b"y" * 512)[0] == COMPARE_FAILURE
        list(pool.map(count_up, [queue for _, queue in hosts]))
    assert int.from_bytes(ceph.export(image)[2560:3072], "little") == 2 * rounds
    gateways[0].bdev_rbd_create(**disk(ceph.image()))
    assert len({bdev["uuid"] for bdev in gateways[0].bdev_get_bdevs()}) == 2


def test_compare_and_write_of_a_large_block_works_or_is_refused(gateway, ceph):
    image = ceph.image(8)
    gateway.bdev_rbd_create(**disk(image))
    gateway.bdev_rbd_create(**disk(ceph.image(8), block_size=4096))
    is_limited = "compare-and-write of more than 512 bytes" in gateway.log
    with host_of(gateway, "Ceph0") as (_, queue):
        statuses = compare_and_write(queue, 8, bytes(4096), b"y" * 4096)
        assert statuses == (ATOMIC_UNIT_EXCEEDED if is_limited else 0,) * 2
        assert queue.check(nvme.read(8, 8)).data == (b"\0" if is_limited else b"y") * 4096


def test_an_image_grows_on_its_hosts_wherever_it_is_resized(gateway, ceph):
    image = ceph.image(8)
    gateway.bdev_rbd_create(**disk(image))
    with host_of(gateway, "Ceph0") as (controller, queue):
        controller.set_feature(0x0B, 1 << 8)
        event = controller.admin.submit(nvme.async_event())
        ceph.rbd("resize", image, "--size=12")
        assert controller.admin.wait(event).status == 0
        assert nvme.field(controller.identify(0, 1), 0, 8) == 12 * MIB // 512
        queue.check(nvme.write(12 * MIB // 512 - 1, b"z" * 512))
    gateway.bdev_rbd_resize(name="Ceph0", new_size=13)
    assert gateway.bdev_get_bdevs()[0]["num_blocks"] == 13 * MIB // 512
    assert gateway.refused("bdev_rbd_resize", name="Ceph0", new_size=12).code == -22
    assert ceph.export(image)[12 * MIB - 512 :] == b"z" * 512 + bytes(MIB)


def test_with_the_osd_stopped_only_its_io_waits(start_gateway, gateway, ceph):
    image, other = ceph.image(), ceph.image()
    impatient = start_gateway()
    impatient.bdev_rbd_create(**disk(other))
    gateway.bdev_rbd_create(**disk(image))
    gateway.bdev_malloc_create(name="ram", num_blocks=8, block_size=512)
    with host_of(gateway, "Ceph0", "ram") as (controller, queue):
        waiting = controller.io_queue()
        with ceph.stopped("osd"), ThreadPoolExecutor() as pool:
            cids = waiting.submit_all([nvme.write(0, b"w" * 512), nvme.read(8, 1)])
            late = disk(other, config={"client_mount_timeout": "1"})
            opening = pool.submit(gateway.refused, "bdev_rbd_create", **late)
            impatient.process.terminate()
            while not opening.done():
                queue.check(nvme.read(0, 1, nsid=2))
                controller.admin.check(nvme.keep_alive())
                assert len(gateway.bdev_get_bdevs()) == 2
                wait([opening], timeout=0.05)
            assert opening.result().code == -110
            assert gateway.bdev_get_iostat(name="Ceph0")["bdevs"][0]["num_write_ops"] == 0
            assert impatient.wait() == 0
        assert [waiting.wait(cid).status for cid in cids] == [0, 0]
    assert ceph.export(image)[:512] == b"w" * 512
    # The opening that was given up has ended by now, and must have let go.
    gateway.bdev_rbd_create(**disk(other))


def test_errors_name_their_cause_and_never_a_key(gateway, ceph):
    image, good = ceph.image(), ceph.options()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        dead = {**good, "mon_host": f"v2:{address}", "client_mount_timeout": "1"}
        cases = [
            ({"pool_name": "nopool"}, "pool_not_found", "nopool"),
            ({"rbd_name": "noimage"}, "image_not_found", "noimage"),
            ({"config": {**good, "key": ceph.key("reader")}}, "key_refused", "key of client.admin"),
            ({"config": {**good, "key": "secret-typo"}}, "bad_ceph_config", "key of client.admin"),
            ({"config": good, "user_id": "nobody"}, "key_refused", "client.nobody"),
            ({"user_id": "reader"}, "permission_denied", "client.reader"),
            ({"config": dead}, "monitor_silent", address),
            ({"config": {"no_such": "1"}}, "bad_value", "no_such"),
            ({"config": {"client_mount_timeout": "0"}}, "bad_value", "client_mount_timeout"),
            ({"config": {"rbd_non_blocking_aio": "false"}}, "unsafe_option", "non_blocking"),
            ({"config": {"rbd_persistent_cache_mode": "ssd"}}, "unsafe_option", "persistent"),
            ({"cluster_name": "nowhere"}, "not_found", "nowhere"),
            ({"block_size": 0}, "bad_block_size", "512"),
        ]
        errors = [gateway.refused("bdev_rbd_create", **disk(image) | case[0]) for case in cases]
    for error, (_, reason, word) in zip(errors, cases, strict=True):
        assert (error.data["reason"], word in error.data["hint"]) == (reason, True), error
    assert not gateway.bdev_get_bdevs()
    gateway.refused("bdev_rbd_create", **disk(image, config={"key": "secret-typo"}))
    for key in (ceph.key(), ceph.key("reader"), "secret-typo"):
        assert key not in f"{errors}{gateway.log}"


def test_a_cache_that_the_image_turns_on_is_noticed(gateway, ceph):
    image = ceph.image()
    ceph.rbd("config", "image", "set", image, "rbd_cache", "true")
    ceph.rbd("config", "image", "set", image, "rbd_non_blocking_aio", "false")
    assert gateway.refused("bdev_rbd_create", **disk(image)).data["reason"] == "unsafe_option"
    ceph.rbd("config", "image", "remove", image, "rbd_non_blocking_aio")
    gateway.bdev_rbd_create(**disk(image))
    assert "rbd_cache on" in gateway.log


def test_a_user_who_may_only_read_gets_a_read_only_disk(gateway, ceph):
    data = noise(MIB)
    gateway.bdev_rbd_create(**disk(ceph.image(data=data), user_id="reader", read_only=True))
    with host_of(gateway, "Ceph0") as (_, queue):
        assert read_all(queue, MIB) == data
        assert queue.execute(nvme.write(0, bytes(512))).status
    assert gateway.refused("bdev_rbd_resize", name="Ceph0", new_size=2).code == -30


def test_keys_are_in_the_state_file_and_in_no_reply(start_daemon, ceph, tmp_path):
    daemon = start_daemon("nvmf_tgt", "--state", tmp_path / "state", "-L", "all")
    options = ceph.options()
    daemon.bdev_rbd_register_cluster(name="a", user_id="admin", config_param=options)
    daemon.bdev_rbd_register_cluster(
        name="b", config_file=str(ceph.conf), key_file=str(ceph.keyring)
    )
    daemon.bdev_rbd_create(**disk(ceph.image(), cluster_name="a"))
    spaced = {"mon host": options["mon_host"], " key ": options["key"]}
    daemon.bdev_rbd_create(**disk(ceph.image(), config=spaced))

    def replies():
        clusters = daemon.bdev_rbd_get_clusters_info()
        return [clusters, daemon.bdev_get_bdevs(), daemon.framework_get_config(name="bdev")]

    before = replies()
    daemon.kill()
    daemon.start()
    assert replies() == before and len(before[0]) == len(before[1]) == 2
    assert ceph.key() not in f"{before}{daemon.log}"
    assert daemon.bdev_rbd_get_clusters_info(name="a") == {
        "cluster_name": "a",
        "user_id": "admin",
        "config_param": {"mon_host": options["mon_host"]},
    }
    assert daemon.refused("bdev_rbd_register_cluster", name="a", config_param=options).code == -17
    assert daemon.refused("bdev_rbd_unregister_cluster", name="a").code == -16
    daemon.bdev_rbd_delete(name="Ceph0")
    daemon.bdev_rbd_unregister_cluster(name="a")
    assert [each["cluster_name"] for each in daemon.bdev_rbd_get_clusters_info()] == ["b"]


def test_disks_wait_in_the_state_file_for_a_cluster_that_is_down(start_gateway, ceph, tmp_path):
    gateway = start_gateway("--state", tmp_path / "state")
    for _ in range(2):
        gateway.bdev_rbd_create(**disk(ceph.image(), config=BRIEFLY))
    gateway.stop()
    with ceph.stopped("mon"):
        gateway.start()
    first, second = gateway.state_get_status()["unrestored"]
    assert "No Ceph monitor" in first["error"] and "earlier image" in second["error"]
    assert gateway.bdev_rbd_create(**disk(ceph.image())) == "Ceph2"
    wait_for(lambda: not gateway.state_retry())
    assert len(gateway.bdev_get_bdevs()) == 3


@pytest.mark.parametrize(
    ("features", "config"), [(LOCKING, {}), ("layering", WRITE_BACK)], ids=["locked", "cached"]
)
def test_a_disk_comes_through_takeovers_under_load(start_daemon, ceph, size, features, config):
    """The key is given only in the call, so the new daemon has to be handed it."""
    daemon, image = start_daemon("nvmf_tgt"), ceph.image(1, features)
    daemon.bdev_rbd_register_cluster(name="c", config_param=ceph.options() | config)
    daemon.bdev_rbd_create(**disk(image, cluster_name="c"))
    enough, passes = threading.Event(), []

    def verify(queue):
        while not enough.is_set():
            data = noise(MIB, len(passes))
            writes = [nvme.write(at // 512, data[at : at + 16384]) for at in range(0, MIB, 16384)]
            assert not any(done.status for done in queue.execute_all(writes))
            assert read_all(queue, MIB) == data
            passes.append(data)

    with host_of(daemon, "Ceph0") as (_, queue), ThreadPoolExecutor() as pool:
        load = pool.submit(verify, queue)
        try:
            for _ in range(size(2, 20)):
                daemon.take_over()
                goal = len(passes) + 2
                wait_for(lambda goal=goal: load.done() or len(passes) >= goal)
        finally:
            enough.set()
        load.result()
        # These stay in a cache unless the takeover itself empties it.
        queue.check(nvme.write(0, b"t" * 4096))
        daemon.take_over()
        assert ceph.export(image) == b"t" * 4096 + passes[-1][4096:]
    assert len(json.loads(ceph.rbd("status", image, "--format=json"))["watchers"]) == 1
    assert ceph.key() not in daemon.log


def test_cephs_threads_keep_off_the_reactors_core(start_gateway, ceph):
    if not os.sched_getaffinity(0) >= {0, 1}:
        unavailable("cores 0 and 1")

    def cores_of_ceph(daemon):
        threads = list(Path(f"/proc/{daemon.pid}/task").iterdir())
        names = {int(thread.name): (thread / "comm").read_text() for thread in threads}
        own = [tid for tid, name in names.items() if re.match("msgr-|io_context|safe_timer", name)]
        assert len(own) > 2
        return set().union(*map(os.sched_getaffinity, own))

    usual, told = start_gateway("-m", "0x1"), start_gateway("-m", "0x1")
    image = ceph.image()
    usual.bdev_rbd_create(**disk(image))
    assert 0 not in cores_of_ceph(usual)
    told.bdev_rbd_register_cluster(name="c", core_mask="0x1")
    told.bdev_rbd_create(**disk(image, cluster_name="c"))
    assert cores_of_ceph(told) == {0}


def test_a_daemon_without_cephs_libraries_says_so(start_daemon, ceph, tmp_path):
    for name in ("librbd.so.1", "librados.so.2"):
        (tmp_path / name).write_text("not a library")
    daemon = start_daemon("nvmf_tgt", env={"LD_LIBRARY_PATH": str(tmp_path), **ceph.env})
    assert "Install librbd1" in daemon.refused("bdev_rbd_create", **disk("any")).data["hint"]


def test_linux_verifies_while_each_gateway_is_killed(start_gateway, ceph, guest, tmp_path, size):
    image, gateways, ports = ceph.image(), [], [free_port(), free_port()]
    for index, port in enumerate(ports):
        gateway = start_gateway("--state", tmp_path / f"state{index}")
        gateway.nvmf_create_transport(trtype="TCP")
        first = 1 + 1000 * index
        gateway.nvmf_create_subsystem(
            nqn=NQN, allow_any_host=True, min_cntlid=first, max_cntlid=first + 999
        )
        bdev = gateway.bdev_rbd_create(**disk(image))
        gateway.nvmf_subsystem_add_ns(nqn=NQN, namespace={"bdev_name": bdev})
        gateway.listen_tcp(NQN, port=port)
        gateways.append(gateway)

    def await_writes(gateway):
        def writes():
            return gateway.bdev_get_iostat()["bdevs"][0]["num_write_ops"]

        goal = writes() + 100
        wait_for(lambda: writes() > goal, "the host to write through a gateway", timeout=120)

    def kill_each():
        for victim, survivor in [gateways, gateways[::-1]] * size(1, 5):
            await_writes(victim)
            victim.kill()
            await_writes(survivor)
            victim.start()
        await_writes(gateways[1])

    def begin():
        killing.append(pool.submit(kill_each))
        killing[0].add_done_callback(lambda _: (guest.share / "enough").touch())

    with ThreadPoolExecutor() as pool:
        killing = []
        result = guest.run(
            "source test/guest/ceph_gateways.sh",
            ports=ports,
            env={"NQN": NQN, "PORTS": " ".join(map(str, ports))},
            hooks={"begin": begin},
        )
        killing[0].result()
        # They would die with the thread that started them.
        for gateway in gateways:
            gateway.stop()
    assert len(result["disks"].split()) == 1, "the two paths must make one disk"
    assert "err= 0" in result["fio"]
    assert not re.search(r"I/O error|IDs don't match|Duplicate cntlid", result["dmesg"])
    assert ceph.export(image) == (guest.share / "disk").read_bytes()


def first_of_two_free_ports():
    while True:
        port = free_port()
        with suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            return port


@pytest.mark.full
def test_the_demo_serves_through_two_gateways_and_cleans_up(ceph, build, tmp_path_factory):
    scratch, port = tmp_path_factory.mktemp("d"), first_of_two_free_ports()
    done = subprocess.run(
        [ROOT / "scripts/demo.sh", "ceph", "--once", "--port", str(port)],
        env=os.environ | {"BUILD": os.path.relpath(build, ROOT), "TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"verified: [1-9]\d* IOPS", done.stdout)) == 2
    assert not list(scratch.iterdir())
    left = subprocess.run(["pgrep", "-f", str(scratch)], capture_output=True, check=False)
    assert not left.stdout
