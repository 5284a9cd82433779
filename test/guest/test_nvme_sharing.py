"""Linux follows ANA, and plays three hosts under reservations. One boot runs nvme_sharing.sh."""

from pathlib import Path

import pytest

from harness.nvme_sharing import ALLOWED, CONFLICT
from harness.nvmf_rig import address
from harness.tcp_target import two_cores
from harness.util import free_port

NQN = "nqn.2016-06.io.spdk"
PATHS, MANY = f"{NQN}:paths", f"{NQN}:many"
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def run(guest, start_module_daemon, size):
    daemon, count = start_module_daemon("nvmf_tgt", *two_cores()), size(12, 300)
    ports = [free_port(), free_port()]

    def add(nqn, blocks=64, **options):
        disk = daemon.bdev_malloc_create(num_blocks=blocks, block_size=512)
        daemon.nvmf_subsystem_add_ns(nqn=nqn, namespace={"bdev_name": disk, **options})

    def use(new, old):
        for port, state in ((old, "inaccessible"), (new, "optimized")):
            daemon.nvmf_subsystem_listener_set_ana_state(
                nqn=PATHS, listen_address=address(port), ana_state=state
            )

    daemon.nvmf_create_transport(trtype="TCP")
    for nqn in (PATHS, MANY, f"{NQN}:fenced"):
        daemon.nvmf_create_subsystem(
            nqn=nqn, allow_any_host=True, ana_reporting=True, max_namespaces=512
        )
        daemon.listen_tcp(nqn, port=ports[0])
        add(nqn, 8192)
    daemon.nvmf_subsystem_add_listener(
        nqn=PATHS, listen_address=address(ports[1]), ana_state="inaccessible"
    )
    for nsid in range(2, count + 2):
        add(MANY, no_auto_visible=nsid > count)
    # A subsystem, since nvme-cli would go and ask a discovery service.
    daemon.nvmf_discovery_add_referral(address=address(ports[1]), subnqn=f"{NQN}:elsewhere")
    return guest.run(
        (HERE / "nvme_sharing.sh").read_text(),
        ports=ports,
        env={
            "PORTS": " ".join(map(str, ports)),
            "NQN": NQN,
            "NAMESPACES": count,
            "TABLE": HERE / "reservation_table.py",
        },
        hooks={
            "use_first": lambda: use(*ports),
            "use_second": lambda: use(*ports[::-1]),
            "add": lambda: add(MANY),
            "unmask": lambda: daemon.nvmf_ns_add_host(
                nqn=MANY, nsid=count + 1, host=f"{NQN}:host1"
            ),
        },
    )


def test_fio_verifies_through_two_ana_changes(run):
    (job,) = run.json("ana")["jobs"]
    assert job["error"] == 0 and job["read"]["total_ios"] > 100 < job["write"]["total_ios"]
    assert "inaccessible" in run["ana_log"]
    assert "nvme" not in run["kernel_log"]


@pytest.mark.parametrize("kind", ALLOWED)
def test_a_reservation_allows_what_the_specification_says(run, kind):
    for seen, rights in zip(run.json("table")[str(kind)], ("rw", *ALLOWED[kind]), strict=True):
        read, write = (0 if right in rights else CONFLICT for right in "rw")
        writes = dict.fromkeys(("write", "flush", "write_zeroes", "deallocate", "copy"), write)
        assert seen == {"read": read, "compare": read, "report": 0, **writes}


def test_nvme_cli_fences_a_host_off(run):
    report = run.json("fence")
    assert (report["rtype"], [each["rkey"] for each in report["regctlext"]]) == (2, [2])
    assert "Reservation Conflict" in run.recorded("fenced_read")[1]
    assert run.json("notice")["rn_log_type"] == 1


def test_added_and_unmasked_namespaces_appear(run):
    assert run["added"].strip() == run["unmasked"].strip() == "512"


def test_discovery_lists_a_referral(run):
    assert run.json("discover")["records"][-1]["subnqn"] == f"{NQN}:elsewhere"


@pytest.mark.full
def test_pairs_reservations_and_ana_work_over_rdma(guest):
    script = """
    modprobe -a rdma_rxe rdma_ucm
    rdma link add rxe0 type rxe netdev eth0
    ulimit -l unlimited
    PYTHONPATH=test python3 -B test/guest/sharing_over_rdma.py
    """
    assert "passed" in guest.run(script, "--memory", "1536").stdout
