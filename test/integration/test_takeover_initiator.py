"""A daemon whose disks are on other targets is taken over."""

import pytest

from harness import nvme_command as nvme
from harness.initiator import NQN, RECONNECTS, Initiator, VerifiedLoad
from harness.tcp_target import check_round_trip
from harness.vfio_user import export_vfio_user

UUID = "6f1d2a52-90b7-4d0c-8a55-0c7e5b1a7d03"


@pytest.fixture
def remote(start_daemon):
    daemon = start_daemon("nvmf_tgt")
    daemon.bdev_malloc_create(name="ram", num_blocks=8192, block_size=512, uuid=UUID)
    daemon.nvmf_create_transport(trtype="TCP")
    return daemon


def serve(remote, ports, **options):
    remote.nvmf_create_subsystem(nqn=NQN, allow_any_host=True, **options)
    remote.nvmf_subsystem_add_ns(nqn=NQN, namespace={"bdev_name": "ram"})
    return [remote.listen_tcp(NQN) for _ in range(ports)]


def test_paths_keep_their_order_and_state_and_a_dead_one_is_no_obstacle(remote, nvmf_tgt):
    initiator = Initiator(nvmf_tgt)
    ports = first, preferred, dead, _disabled = serve(remote, 4)
    for port in ports:
        initiator.attach(port, **RECONNECTS)
    cntlids = [controller["cntlid"] for controller in initiator.controllers()]
    nvmf_tgt.bdev_nvme_set_preferred_path(name="Nvme0n1", cntlid=cntlids[1])
    nvmf_tgt.bdev_nvme_disable_controller(name="Nvme0", cntlid=cntlids[3])
    where = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": str(dead)}
    remote.nvmf_subsystem_remove_listener(nqn=NQN, listen_address=where)
    states = "enabled", "enabled", "reconnect_is_delayed", "disabled"
    initiator.wait_for_states(*states)

    with initiator.queue() as queue, VerifiedLoad(queue) as load:
        nvmf_tgt.take_over()
        load.progress()
        initiator.wait_for_states(*states)
        assert initiator.current_ports() == {preferred} != {first}
    assert initiator.disks()["Nvme0n1"]["uuid"] == UUID
    assert "'Nvme0' at 127.0.0.1 will be connected anew" in nvmf_tgt.log
    remote.listen_tcp(NQN, port=dead)
    initiator.wait_for_states("enabled", "enabled", "enabled", "disabled")


def test_io_waits_for_a_target_that_has_room_for_only_one_controller(remote, nvmf_tgt):
    initiator = Initiator(nvmf_tgt)
    initiator.attach(*serve(remote, 1, min_cntlid=1, max_cntlid=1), **RECONNECTS)
    with initiator.queue() as queue, VerifiedLoad(queue) as load:
        nvmf_tgt.take_over()
        load.progress()


def test_a_drive_is_attached_again_only_after_the_commit(remote, nvmf_tgt):
    remote.nvmf_create_transport(trtype="VFIOUSER")
    initiator, path = Initiator(nvmf_tgt), export_vfio_user(remote, NQN, "ram")
    nvmf_tgt.bdev_nvme_attach_controller(name="Nvme0", trtype="VFIOUSER", traddr=str(path))
    with initiator.queue() as queue, VerifiedLoad(queue) as load:
        nvmf_tgt.kill_successor_at("imported")
        load.progress()
        assert "is connected again" not in nvmf_tgt.log
        nvmf_tgt.take_over()
        load.progress()
    assert "will be shut down and attached again, while its I/O waits" in nvmf_tgt.log


def test_a_failed_takeover_leaves_the_connection_alone(remote, nvmf_tgt):
    initiator = Initiator(nvmf_tgt)
    initiator.attach(*serve(remote, 1))
    before = initiator.controllers()
    with initiator.queue() as queue:
        nvmf_tgt.kill_successor_at("imported")
        check_round_trip(queue)
        assert queue.execute(nvme.flush()).status == 0
    assert initiator.controllers() == before
