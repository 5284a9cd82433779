"""The nvmf_ methods: their results, their errors and what they save."""

import json
import socket
import uuid

import pytest

from harness import ROOT, free_port, unavailable
from harness import nvme_command as nvme
from harness import nvmf_rig as rig
from harness.nvme_tcp import Controller
from harness.nvmf_rig import Subsystem
from harness.tcp_target import two_cores

INVALID = (-32602, "Invalid parameters")
NQN = "nqn.2016-06.io.spdk:new"


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    daemon = start_module_daemon("nvmf_tgt", *two_cores())
    daemon.nvmf_create_transport(trtype="tcp")
    return daemon


def saved(daemon):
    return daemon.framework_get_config(name="nvmf")


def check_refused(daemon, method, field, expected=INVALID, /, **params):
    before = saved(daemon), daemon.bdev_get_bdevs()
    error = daemon.refused(method, **params)
    assert (error.code, error.message) == expected, params
    assert error.data["field"].split(".")[-1] == field and error.data["hint"], params
    assert (saved(daemon), daemon.bdev_get_bdevs()) == before


def start_from(start_daemon, path, components):
    path.write_text(json.dumps({"subsystems": components}))
    return start_daemon("nvmf_tgt", "-c", path)


def test_transport_errors(daemon):
    exists = (-32603, "Transport type 'Tcp' already exists")
    check_refused(daemon, "nvmf_create_transport", "trtype", exists, trtype="Tcp")
    check_refused(daemon, "nvmf_create_transport", "trtype", trtype="pigeon")
    for name, value in (
        ("max_io_size", 12288),
        ("max_queue_depth", 1),
        ("dif_insert_or_strip", True),
    ):
        check_refused(daemon, "nvmf_create_transport", name, trtype="TCP", **{name: value})


def test_older_names_and_parameters(nvmf_tgt):
    unused = {"no_srq": False, "disable_mappable_bar0": False, "io_unit_size": 8192, "kas": 0}
    nvmf_tgt.nvmf_create_transport(trtype="TCP", max_qpairs_per_ctrlr=64, **unused)
    (transport,) = nvmf_tgt.get_nvmf_transports()
    assert (transport["max_io_qpairs_per_ctrlr"], transport["kas"]) == (63, 100)
    nvmf_tgt.nvmf_subsystem_create(nqn=NQN, max_discard_size_kib=64, max_write_zeroes_size_kib=128)
    (subsystem,) = nvmf_tgt.get_nvmf_subsystems(nqn=NQN)
    assert (subsystem["dmrsl"], subsystem["wzsl"]) == (128, 5)
    assert nvmf_tgt.delete_nvmf_subsystem(nqn=NQN)


def test_subsystem_errors(daemon):
    method = "nvmf_create_subsystem"
    bad_names = ["nqn", "nqn.2016-6.io.spdk:a", "nqn.2016-06.io.spdk", "nqn.2016-06.io..spdk:a"]
    bad_names += ["nqn.2016-06.io.spdk:", "nqn.2014-08.org.nvmexpress:uuid:1", NQN.ljust(224, "x")]
    for nqn in (*bad_names, nvme.DISCOVERY_NQN, Subsystem(daemon).nqn):
        check_refused(daemon, method, "nqn", (-32603, f"Unable to create subsystem {nqn}"), nqn=nqn)
    for nqn in (NQN.ljust(223, "x"), f"nqn.2014-08.org.nvmexpress:uuid:{uuid.UUID(int=1)}"):
        assert daemon.call(method, nqn=nqn)

    expected = (-32602, "Invalid cntlid range [9-8]")
    check_refused(daemon, method, "min_cntlid", expected, nqn=NQN, min_cntlid=9, max_cntlid=8)
    expected = (-32603, "Unable to find target other")
    check_refused(daemon, method, "tgt_name", expected, nqn=NQN, tgt_name="other")
    for name, value in (("serial_number", "x" * 21), ("model_number", "é"), ("passthrough", True)):
        check_refused(daemon, method, name, nqn=NQN, **{name: value})

    check_refused(daemon, "nvmf_get_subsystems", "nqn", (-19, "No such device"), nqn=NQN)
    check_refused(daemon, "nvmf_subsystem_get_listeners", "nqn", nqn=NQN)
    for nqn in (NQN, nvme.DISCOVERY_NQN):
        check_refused(daemon, "nvmf_delete_subsystem", "nqn", nqn=nqn)


def test_namespace_errors(daemon):
    subsystem = Subsystem(daemon, max_namespaces=2)
    taken, free = subsystem.new_disk(), subsystem.new_disk()
    ids = {"nsid": 2, "uuid": str(uuid.UUID(int=7)), "nguid": "ab" * 16, "eui64": "cd" * 8}
    subsystem.add(taken, **ids)

    def check(field, nqn=subsystem.nqn, **namespace):
        namespace = {"bdev_name": free, **namespace}
        check_refused(daemon, "nvmf_subsystem_add_ns", field, nqn=nqn, namespace=namespace)

    for name, value in [*ids.items(), ("nsid", 3), ("nguid", "ab" * 17), ("eui64", "zz" * 8)]:
        check(name, **{name: value})
    for disk in ("absent", taken, subsystem.new_disk(block_size=1536)):
        check("bdev_name", bdev_name=disk)
    check("nqn", nqn=nvme.DISCOVERY_NQN)
    for nsid in (0, 1, 0xFFFFFFFF):
        check_refused(daemon, "nvmf_subsystem_remove_ns", "nsid", nqn=subsystem.nqn, nsid=nsid)
    assert subsystem.add() == 1
    check("nqn")
    subsystem.remove_ns(nsid=2)
    assert Subsystem(daemon).add(taken) == 1


def test_listener_errors(daemon):
    subsystem = Subsystem(daemon)
    good = rig.address(subsystem.port)

    def check(field, method="add", **changes):
        params = {"nqn": subsystem.nqn, "listen_address": good | changes}
        check_refused(daemon, f"nvmf_subsystem_{method}_listener", field, **params)

    check("listen_address", trsvcid=f"0{subsystem.port}")
    check("listen_address", "remove", trsvcid="1")
    check("trtype", trtype="pigeon")
    check("traddr", traddr="localhost")
    check("adrfam", traddr="::1")
    for port in ("", "0", "65536", "44x", "-1"):
        check("trsvcid", trsvcid=port)
    with socket.create_server(("127.0.0.1", 0)) as other:
        busy = rig.address(other.getsockname()[1])
        error = daemon.refused(
            "nvmf_subsystem_add_listener", nqn=subsystem.nqn, listen_address=busy
        )
    assert "in use" in error.data["hint"]
    subsystem.add_listener(listen_address=busy)
    assert subsystem.get_listeners() == [{"address": good}, {"address": busy}]


def test_an_ipv6_address_has_one_spelling(daemon):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        unavailable("IPv6 on loopback")
    subsystem, port = Subsystem(daemon), free_port()
    subsystem.add_listener(listen_address=rig.address(port, "[0:0::01]", "ipv6"))
    assert subsystem.get_listeners()[1] == {"address": rig.address(port, "::1", "IPv6")}
    Controller(port, subsystem.nqn, address="::1").close()
    subsystem.remove_listener(listen_address=rig.address(port, "::1", "IPv6"))


def test_getters(daemon):
    subsystem = Subsystem(daemon, allow_any_host=False, serial_number="S")
    disk = subsystem.new_disk(uuid=str(uuid.UUID(int=0xABC)))
    subsystem.add(disk)
    subsystem.add_host(host=nvme.HOST_NQN)
    assert daemon.nvmf_get_subsystems()[0]["subtype"] == "Discovery"
    ids = {"nguid": "ABC".zfill(32), "uuid": str(uuid.UUID(int=0xABC))}
    assert subsystem.described() == {
        "nqn": subsystem.nqn,
        "subtype": "NVMe",
        "allow_any_host": False,
        "passthrough": False,
        "serial_number": "S",
        "model_number": "SPDK bdev Controller",
        "max_namespaces": 32,
        "min_cntlid": 1,
        "max_cntlid": 65519,
        "dmrsl": 2097152,
        "wzsl": 12,
        "listen_addresses": [rig.address(subsystem.port)],
        "hosts": [{"nqn": nvme.HOST_NQN}],
        "namespaces": [{"nsid": 1, "bdev_name": disk, "name": disk, **ids}],
    }

    with subsystem.connect() as host:
        for _ in range(4):
            host.io_queue().check(nvme.read(0, 1))
        identity = {"hostnqn": nvme.HOST_NQN, "hostid": str(uuid.UUID(bytes=nvme.HOST_ID))}
        assert subsystem.get_controllers() == [
            {"cntlid": host.cntlid, "cntrltype": 1, "num_io_qpairs": 4, **identity}
        ]
        queues = subsystem.get_qpairs()
        assert [(q["qid"], q["peer_address"]) for q in queues] == [
            (queue.qid, rig.address(queue.socket.getsockname()[1])) for queue in host.queues
        ]
        groups = daemon.nvmf_get_stats()["poll_groups"]
        share = 4 // len(groups)
        assert {(g["current_io_qpairs"], g["completed_nvme_io"]) for g in groups} == {
            (share, share)
        }
        assert {q["thread"] for q in queues} == {g["name"] for g in groups}


def test_poll_groups_mask(start_daemon):
    flags = two_cores()
    last_core = int(flags[1], 16).bit_length() - 1
    daemon = start_daemon("nvmf_tgt", *flags, "--wait-for-rpc")
    error = daemon.refused("nvmf_set_config", poll_groups_mask=f"[{last_core + 1}]")
    assert error.data["field"] == "poll_groups_mask"
    daemon.nvmf_set_config(poll_groups_mask=f"[{last_core}]")
    daemon.framework_start_init()
    daemon.nvmf_create_transport(trtype="TCP")
    subsystem = Subsystem(daemon)
    subsystem.add()
    with subsystem.connect() as host:
        for _ in range(2):
            host.io_queue().check(nvme.read(0, 1))
        assert [g["current_io_qpairs"] for g in daemon.nvmf_get_stats()["poll_groups"]] == [2]


def test_a_saved_configuration_rebuilds_the_same_target(start_daemon, tmp_path):
    first = start_daemon("nvmf_tgt", "--wait-for-rpc")
    first.nvmf_set_crdt(crdt2=4)
    first.framework_start_init()
    first.nvmf_create_transport(
        trtype="tcp", in_capsule_data_size=0, c2h_success=False, masked_oncs=["nvmcmps"]
    )
    subsystem = Subsystem(first, allow_any_host=False, max_cntlid=9, dmrsl=0, wzsl=0)
    subsystem.add(nsid=7, eui64="01" * 8)
    subsystem.add_host(host=nvme.HOST_NQN)
    first.listen_tcp(nvme.DISCOVERY_NQN, port=subsystem.port)
    first.nvmf_subsystem_allow_any_host(nqn=nvme.DISCOVERY_NQN, allow_any_host=False)

    def state(daemon):
        return saved(daemon), daemon.nvmf_get_subsystems(), daemon.nvmf_get_transports()

    before = state(first)
    components = [
        {"subsystem": name, "config": first.framework_get_config(name=name)}
        for name in ("bdev", "nvmf")
    ]
    first.stop()
    assert state(start_from(start_daemon, tmp_path / "saved.json", components)) == before


def test_spdks_configuration_is_saved_as_it_was_loaded(start_daemon, tmp_path):
    text = (ROOT / "test/data/spdk-26.05-nvmf_tgt.json").read_text()
    components = json.loads(text.replace('"4420"', f'"{free_port()}"'))["subsystems"]
    (loaded,) = (c["config"] for c in components if c["subsystem"] == "nvmf")
    daemon = start_from(start_daemon, tmp_path / "spdk.json", components)

    def in_any_order(calls):
        return sorted(json.dumps(call, sort_keys=True) for call in calls)

    assert in_any_order(saved(daemon)) == in_any_order(loaded)


def test_a_file_keeps_its_identifiers_over_a_restart(nvmf_tgt, tmp_path):
    (tmp_path / "disk").write_bytes(bytes(65536))

    def identifiers():
        nvmf_tgt.bdev_aio_create(name="file", filename=str(tmp_path / "disk"), block_size=4096)
        with Controller(nvmf_tgt.export_tcp(NQN, "file"), NQN) as host:
            return host.identify(0, 1)[104:120], host.identify(3, 1)

    before = identifiers()
    nvmf_tgt.stop()
    nvmf_tgt.start()
    assert identifiers() == before and any(before[0])
