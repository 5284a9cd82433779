"""What a host is shown: ANA states, masked namespaces, discovery filters and referrals."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import nvme_command as nvme
from harness import nvme_sharing as sharing
from harness import nvmf_rig as rig
from harness.initiator import Initiator, VerifiedLoad
from harness.nvme_command import DISCOVERY_NQN, field
from harness.nvme_sharing import CLOSED, INACCESSIBLE, NON_OPTIMIZED, OPTIMIZED, ana_groups
from harness.nvme_tcp import Controller
from harness.nvmf_rig import Subsystem, address, refusal
from harness.tcp_target import two_cores
from harness.util import free_port, wait_for

HOST_1, HOST_2 = (sharing.identity(number)["hostnqn"] for number in (1, 2))


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    daemon = start_module_daemon("nvmf_tgt", *two_cores())
    daemon.nvmf_create_transport(trtype="TCP")
    return daemon


@pytest.fixture
def subsystem(daemon):
    with rig.tidy(daemon):
        yield Subsystem(daemon, ana_reporting=True, max_namespaces=8)


def set_state(subsystem, state, port=None, **params):
    listener = address(port or subsystem.port)
    subsystem.listener_set_ana_state(listen_address=listener, ana_state=state, **params)


def test_each_listener_has_a_state_for_each_group(subsystem):
    for group in (5, None, 5):
        subsystem.add(anagrpid=group)
    other_port = free_port()
    subsystem.add_listener(listen_address=address(other_port), ana_state="non_optimized")
    with subsystem.connect() as near, Controller(other_port, subsystem.nqn) as far:
        identity, queue = near.identify(1), near.io_queue()
        assert (identity[76], identity[343], field(identity, 92, 4) >> 11 & 1) == (0b1011, 7, 1)
        assert [field(near.identify(0, nsid), 92, 4) for nsid in (1, 2, 3)] == [5, 2, 5]
        assert ana_groups(far) == {2: (NON_OPTIMIZED, [2]), 5: (NON_OPTIMIZED, [1, 3])}
        near_event, far_event, changes = (
            sharing.listen(near),
            sharing.listen(far),
            near.get_log(12, 8),
        )

        set_state(subsystem, "inaccessible", anagrpid=5)
        assert near.admin.wait(near_event).result == sharing.ANA_NOTICE
        assert sharing.is_unanswered(far, far_event)
        assert ana_groups(near, 12) == {2: (OPTIMIZED, [2]), 5: (CLOSED, [1, 3])}
        assert near.get_log(12, 8) != changes
        for command in (nvme.read(0, 1), nvme.write(0, bytes(512)), nvme.flush(), sharing.report()):
            done = queue.execute(command)
            assert (done.status, done.dnr) == (INACCESSIBLE, False)
        assert (near.namespaces(), field(near.identify(0, 1), 16, 8)) == ([1, 2, 3], 0)
        queue.check(nvme.read(0, 1, 2))
        far.io_queue().check(nvme.read(0, 1))

        groups_only = nvme.get_log(12, 80)
        groups_only.cdw10 |= 1 << 8
        log = near.admin.check(groups_only).data
        assert [field(log, at, 4) for at in (16, 20, 48, 52)] == [2, 0, 5, 0]

        near_event = sharing.listen(near)
        set_state(subsystem, "inaccessible", anagrpid=5)
        assert sharing.is_unanswered(near, near_event)
        changes = near.get_log(12, 8)
        subsystem.set_ns_ana_group(nsid=1, anagrpid=2)
        assert near.get_log(12, 8) != changes
        assert ana_groups(near) == {2: (OPTIMIZED, [1, 2]), 5: (CLOSED, [3])}
        assert near.admin.wait(near_event).result == sharing.NS_NOTICE
        queue.check(nvme.read(0, 1))
    states = subsystem.get_listeners()[0]["ana_states"]
    assert len(states) == 8 and states[4] == {"ana_group": 5, "ana_state": "inaccessible"}
    assert [entry["anagrpid"] for entry in subsystem.described()["namespaces"]] == [2, 2, 5]


def test_the_log_of_300_namespaces_is_whole_and_follows_an_addition(daemon):
    with rig.tidy(daemon):
        subsystem = Subsystem(daemon, ana_reporting=True, max_namespaces=512)
        for _ in range(300):
            subsystem.add(subsystem.new_disk(num_blocks=8))
        with subsystem.connect() as host:
            event = sharing.listen(host)
            assert ana_groups(host) == {nsid: (OPTIMIZED, [nsid]) for nsid in range(1, 301)}
            subsystem.add(anagrpid=7)
            assert host.admin.wait(event).result == sharing.NS_NOTICE
            assert ana_groups(host, 1 << 17)[7] == (OPTIMIZED, [7, 301])


@pytest.mark.parametrize("way", ["ana", "mask"])
def test_closing_a_way_waits_for_the_writes_that_took_it(daemon, subsystem, way):
    daemon.bdev_error_create(base_name=(base := subsystem.new_disk()))
    subsystem.add(f"EE_{base}", no_auto_visible=True)
    viewer = {"nqn": subsystem.nqn, "nsid": 1, "host": nvme.HOST_NQN}
    closing = {"listen_address": address(subsystem.port), "ana_state": "inaccessible"}
    method, params = {
        "ana": ("nvmf_subsystem_listener_set_ana_state", {"nqn": subsystem.nqn, **closing}),
        "mask": ("nvmf_ns_remove_host", viewer),
    }[way]
    daemon.nvmf_ns_add_host(**viewer)
    with subsystem.connect() as host, ThreadPoolExecutor() as pool:
        queue = host.io_queue()
        subsystem.hold_write(queue, f"EE_{base}")
        call = pool.submit(daemon.call, method, **params)
        wait_for(lambda: queue.execute(nvme.read(0, 1)).status, "the way to close")
        assert subsystem.described() and not call.done()
        daemon.bdev_error_delete(name=f"EE_{base}")
        assert call.result()


def test_our_initiator_follows_ana_under_load(subsystem, start_daemon):
    subsystem.add(subsystem.new_disk(num_blocks=8192))
    ports = [subsystem.port, free_port()]
    subsystem.add_listener(listen_address=address(ports[1]), ana_state="inaccessible")
    initiator = Initiator(start_daemon("nvmf_tgt"))
    for port in ports:
        initiator.attach(port, subnqn=subsystem.nqn)
    with initiator.queue() as queue, VerifiedLoad(queue) as load:
        for old, new in (ports, ports[::-1]):
            set_state(subsystem, "inaccessible", old)
            set_state(subsystem, "optimized", new)
            load.progress()
            assert initiator.current_ports() == {new}
    initiator.detach_all()


def test_a_masked_namespace_is_seen_only_by_its_hosts(daemon, subsystem):
    subsystem.add()
    with (
        subsystem.connect(**sharing.identity(1)) as one,
        subsystem.connect(**sharing.identity(2)) as two,
    ):
        queue, event, other_event = one.io_queue(), sharing.listen(one), sharing.listen(two)
        subsystem.add(no_auto_visible=True)
        assert one.namespaces() == [1] and sharing.is_unanswered(one, event)
        daemon.nvmf_ns_add_host(nqn=subsystem.nqn, nsid=2, host=HOST_1)
        assert one.admin.wait(event).result == sharing.NS_NOTICE
        assert (one.namespaces(), field(one.get_log(4, 8), 0, 8)) == ([1, 2], 2)
        queue.check(nvme.read(0, 1, 2))

        assert (two.namespaces(), [*ana_groups(two)]) == ([1], [1])
        assert not any(two.identify(0, 2) + two.identify(0x11, 2))
        for command in (nvme.read(0, 1, 2), sharing.report(2), sharing.register(1, nsid=2)):
            assert refusal(two.io_queue(), command) == rig.INVALID_NAMESPACE

        event = sharing.listen(one)
        daemon.nvmf_ns_remove_host(nqn=subsystem.nqn, nsid=2, host=HOST_1)
        assert refusal(queue, nvme.read(0, 1, 2)) == rig.INVALID_NAMESPACE
        assert one.admin.wait(event).result == sharing.NS_NOTICE
        subsystem.remove_ns(nsid=2)
        assert sharing.is_unanswered(two, other_event)


def test_mistakes_are_refused_with_their_cause(daemon, subsystem):
    plain = Subsystem(daemon)
    subsystem.add()
    plain.add(no_auto_visible=True)
    closed = {"listen_address": address(subsystem.port), "ana_state": "inaccessible"}
    disk = {"bdev_name": subsystem.new_disk(), "anagrpid": 9}
    for method, nqn, params, reason in (
        ("subsystem_listener_set_ana_state", subsystem, {**closed, "anagrpid": 9}, "out_of_range"),
        ("subsystem_listener_set_ana_state", plain, closed, "not_found"),
        ("subsystem_add_listener", plain, closed, "no_ana_reporting"),
        ("subsystem_set_ns_ana_group", plain, {"nsid": 1, "anagrpid": 1}, "no_ana_reporting"),
        ("subsystem_set_ns_ana_group", subsystem, {"nsid": 2, "anagrpid": 1}, "not_found"),
        ("subsystem_add_ns", subsystem, {"namespace": disk}, "out_of_range"),
        ("ns_add_host", subsystem, {"nsid": 1, "host": HOST_1}, "auto_visible"),
        ("ns_add_host", plain, {"nsid": 1, "host": "no name"}, "invalid_nqn"),
    ):
        assert daemon.refused(f"nvmf_{method}", nqn=nqn.nqn, **params).data["reason"] == reason
    with plain.connect() as host:
        assert refusal(host.admin, nvme.get_log(12, 16)) == 0x109 and host.identify(1)[76] == 3


def test_referrals_are_listed_and_announced(daemon, subsystem):
    service = {"address": address(8009, "127.0.0.2")}
    direct = {"address": address(4420, "::1", "IPv6") | {"trtype": "RDMA"}, "subnqn": subsystem.nqn}
    with Controller(subsystem.port, kato_ms=60000) as host:
        event = sharing.listen(host)
        for _ in range(2):
            daemon.nvmf_discovery_add_referral(**service, secure_channel=True)
        daemon.nvmf_discovery_add_referral(**direct)
        assert host.admin.wait(event).result == 0x70F002
        keys = ("trtype", "subtype", "treq", "traddr", "trsvcid", "subnqn")
        assert [tuple(entry[key] for key in keys) for entry in host.discover(1024)[1:]] == [
            (3, 1, 1, "127.0.0.2", "8009", DISCOVERY_NQN),
            (1, 2, 2, "::1", "4420", subsystem.nqn),
        ]
        assert daemon.nvmf_discovery_get_referrals() == [
            {**service, "secure_channel": True, "subnqn": DISCOVERY_NQN},
            {**direct, "secure_channel": False},
        ]
        event = sharing.listen(host)
        for referral in (service, direct):
            daemon.nvmf_discovery_remove_referral(**referral)
        assert host.admin.wait(event).result == 0x70F002 and len(host.discover()) == 1
    assert daemon.refused("nvmf_discovery_remove_referral", **service).data["reason"] == "not_found"
    for wrong in ({"traddr": "0.0.0.0"}, {"traddr": "a name"}, {"trtype": "FC"}):
        error = daemon.refused("nvmf_discovery_add_referral", address=address(1) | wrong)
        assert error.data["field"] in wrong


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"discovery_filter": "transport,address"}, [0, 1]),
        ({"discovery_filters": ["SVCID"]}, [0, 2]),
    ],
)
def test_a_filter_narrows_the_discovery_log(start_daemon, options, shown):
    daemon = start_daemon("nvmf_tgt", "--wait-for-rpc")
    for wrong in ("addres", "address,", "match_any,svcid"):
        assert daemon.refused("nvmf_set_config", discovery_filter=wrong).code == -32602
    daemon.nvmf_set_config(**options)
    daemon.framework_start_init()
    daemon.nvmf_create_transport(trtype="TCP")
    subsystem = Subsystem(daemon)
    places = [
        (subsystem.port, "127.0.0.1"),
        (free_port(), "127.0.0.1"),
        (subsystem.port, "127.0.0.2"),
    ]
    for place in places[1:]:
        subsystem.add_listener(listen_address=address(*place))
    with Controller(subsystem.port) as host:
        listed = [(int(entry["trsvcid"]), entry["traddr"]) for entry in host.discover()]
    assert listed == [places[index] for index in shown]
    assert options.items() <= daemon.framework_get_config(name="nvmf")[0]["params"].items()


def test_all_of_it_is_saved(daemon, subsystem, tmp_path):
    def saved():
        calls = daemon.framework_get_config(name="nvmf")
        return [call for call in calls if {"nqn", "address"} & call["params"].keys()]

    subsystem.add(anagrpid=4, no_auto_visible=True, ptpl_file=str(tmp_path / "ptpl"))
    for host in (HOST_2, HOST_1):
        daemon.nvmf_ns_add_host(nqn=subsystem.nqn, nsid=1, host=host)
    set_state(subsystem, "non_optimized", anagrpid=2)
    set_state(subsystem, "inaccessible", anagrpid=4)
    daemon.nvmf_discovery_add_referral(address=address(1), secure_channel=True)
    calls, views = saved(), (subsystem.described(), subsystem.get_listeners())
    opening = next(call for call in calls if call["method"] == "nvmf_subsystem_add_listener")
    assert opening["params"]["ana_state"] == "inaccessible"

    daemon.nvmf_delete_subsystem(nqn=subsystem.nqn)
    daemon.nvmf_discovery_remove_referral(address=address(1))
    daemon.call_each((call["method"], call["params"]) for call in calls)
    assert (saved(), (subsystem.described(), subsystem.get_listeners())) == (calls, views)
    for number, nsids in ((1, [1]), (3, [])):
        with subsystem.connect(**sharing.identity(number)) as host:
            assert host.namespaces() == nsids
    daemon.nvmf_discovery_remove_referral(address=address(1))
