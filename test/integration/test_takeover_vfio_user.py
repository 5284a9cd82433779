"""vfio-user clients see no reset when another daemon takes over."""

import json
import signal
import socket
import subprocess

import pytest

from harness import nvme_command as nvme
from harness import nvme_pci as pci
from harness import vfio_user as vfio
from harness import wait_for
from harness.guest_memory import PAGE, Region
from harness.nvme_pci import Host
from harness.nvme_sharing import fused
from harness.tcp_target import noise
from harness.util import DIE_WITH_PARENT, SANITIZER_ENV
from harness.vfio_target import MIB, VfioTarget
from harness.vfio_user import export_vfio_user, take_events

SECOND = 1 << 36


@pytest.fixture(scope="module")
def target(start_module_daemon):
    return VfioTarget(start_module_daemon("pollux_tgt", *VfioTarget.FLAGS))


def test_a_client_under_load_sees_no_reset(target, build, size, tmp_path):
    daemon, nqn = target.daemon, "nqn.2016-06.io.spdk:mapped"
    daemon.bdev_malloc_create(name="third", num_blocks=8192, block_size=512)
    daemon.nvmf_create_transport(trtype="VFIOUSER", mapped_doorbells=True)
    argv = [*DIE_WITH_PARENT, build / "bin/nvme_perf", "--no-huge", "--verify", "-P", "2"]
    argv += ["-q", "16", "-o", "8k", "-w", "randrw", "-M", "50", "-t", "600"]
    argv += ["--json-output", tmp_path / "figures"]
    for path in (target.path, export_vfio_user(daemon, nqn, "third")):
        argv += ["-r", f"trtype:VFIOUSER traddr:{path}"]

    def reads():
        return {disk["name"]: disk["num_read_ops"] for disk in daemon.bdev_get_iostat()["bdevs"]}

    def await_progress():
        before = reads()
        wait_for(lambda: all(reads()[name] > before[name] for name in ("ram", "delayed", "third")))

    def identities():
        groups = daemon.nvmf_get_stats()["poll_groups"]
        ids = target.session()["id"], daemon.nvmf_subsystem_get_controllers(nqn=nqn)[0]["cntlid"]
        return ids, sum(group["io_qpairs"] for group in groups)

    with subprocess.Popen(argv, env=SANITIZER_ENV, stderr=subprocess.PIPE, text=True) as perf:
        try:
            await_progress()
            before = identities()
            for _ in range(size(3, 20)):
                daemon.take_over()
                await_progress()
            assert identities() == before, "a reset would have made queues, or a controller"
        finally:
            perf.send_signal(signal.SIGINT)
        assert (perf.communicate()[1], perf.returncode) == ("", 0)
    assert json.loads((tmp_path / "figures").read_text())["total"]["io_verified"] > 0
    daemon.nvmf_delete_subsystem(nqn=nqn)


def test_everything_that_is_under_way_carries_over(target):
    daemon = target.daemon
    with (
        daemon.no_leaks(),
        Host(target.path) as host,
        Host(daemon.dir / "bystander", enable=False) as disabled,
    ):
        cq = host.completion_queue(1, entries=2, vector=3)
        full = [host.io_queue(qid, 8, cq) for qid in (1, 2)]
        paired, lonely = host.io_queue(3), host.completion_queue(4)
        host.use_shadow_doorbells()
        interrupt, pin = host.listen(vfio.MSIX, 3), disabled.listen(vfio.INTX)
        host.write(vfio.MSIX_TABLE, 3 * 16, 0xFEE00000)
        host.write(vfio.MSIX_TABLE, 3 * 16 + 12, 1)
        host.write(vfio.CONFIG, 0x10, 0xC0000000)
        host.admin.check(nvme.set_feature(8, 0x0100))
        host.add_memory(SECOND, MIB, writable=False)

        event = host.admin.submit(nvme.async_event())
        waiting = [(queue, queue.submit(nvme.read(2**40 * i, 1))) for queue in full for i in (0, 1)]
        paired.check(nvme.write(5, b"a" * 512))
        compare, write = fused(5, b"a" * 512, b"b" * 512)
        halves = [paired.submit(compare)]
        wait_for(lambda: cq.peek() and target.session()["inflight_task_cnt"] == 1)
        late = Region(2 * SECOND, MIB)
        host.memory.regions.append(late)
        message = host.encode(vfio.DMA_MAP, vfio.dma_map(late.address, MIB))
        socket.send_fds(host.socket, [message[:20]], [late.fd])
        wait_for(target.is_asleep)
        before = target.session()

        for _ in range(2):
            daemon.take_over()
        assert target.session() == before
        host.socket.send(message[20:])
        host.receive(vfio.DMA_MAP)
        halves.append(paired.submit(write))
        assert [paired.wait(cid).status for cid in halves] == [0, 0]
        paired.check(pci.with_prps(nvme.read(5, 1), late.address))
        assert host.memory.read(late.address, 512) == b"b" * 512
        assert paired.run(pci.with_prps(nvme.read(5, 1), SECOND)).status == 0x004

        assert take_events(interrupt) == 0
        host.write(vfio.MSIX_TABLE, 3 * 16 + 12, 0)
        assert take_events(interrupt) == 1
        assert [queue.wait(cid).status for queue, cid in waiting] == [0, 0x080] * 2
        assert host.read(vfio.MSIX_TABLE, 3 * 16) == 0xFEE00000
        assert host.read(vfio.CONFIG, 0x10) == 0xC0000004
        assert host.admin.check(nvme.get_feature(8)).result == 0x0100
        host.io_queue(4, cq=lonely).check(nvme.write(0, noise(2 * PAGE)))
        host.set(pci.DOORBELLS + 400, 0)
        assert host.admin.wait(event).result == 0x010000

        disabled.enable()
        disabled.admin.submit(nvme.identify(1))
        wait_for(lambda: take_events(pin))


@pytest.mark.parametrize("step", ["sessions", "pausing", "imported"])
def test_a_client_goes_on_when_the_new_daemon_dies(target, step):
    with target.daemon.no_leaks(), Host(target.path) as host:
        queue = host.io_queue()
        successor = target.daemon.stop_successor_at(step)
        try:
            host.send(vfio.REGION_READ, vfio.access(vfio.REGISTERS, pci.CSTS, 4))
            asked = host.last_id
            cid = queue.submit(nvme.read(0, 1))
        finally:
            successor.kill()
            successor.wait()
        host.last_id = asked
        assert host.receive(vfio.REGION_READ).payload[16] == pci.READY
        assert queue.wait(cid).status == 0


def test_a_client_may_leave_or_speak_between_the_rounds(target):
    daemon = target.daemon
    with daemon.no_leaks(), Host(target.path) as host:
        with Host(daemon.dir / "bystander") as leaver:
            leaver.io_queue()
            successor = daemon.stop_successor_at("sessions")
        late = Region(SECOND, MIB)
        host.memory.regions.append(late)
        host.send(vfio.DMA_MAP, vfio.dma_map(SECOND, MIB), [late.fd])
        successor.send_signal(signal.SIGCONT)
        daemon.yield_to(successor)
        host.receive(vfio.DMA_MAP)
        host.admin.check(pci.with_prps(nvme.identify(1), SECOND))
        Host(daemon.dir / "bystander").close()
