"""Linux authenticates and speaks TLS to the target, and our initiator to Linux's. One boot."""

import subprocess
from types import SimpleNamespace

import pytest

from harness import ROOT, tls, wait_for
from harness.dhchap import Secret
from harness.nvme_command import HOST_NQN
from harness.secure import Subsystem
from harness.tcp_target import noise

SECRET, CTRL_SECRET = Secret.seeded(1, 32, 1), Secret.seeded(2, 64, 3)
NEW_SECRET, PSK = Secret.seeded(3, 48, 0), Secret.seeded(4, 32, 1)


def newer(program):
    return subprocess.check_output([ROOT / "test/tools/newer", program], text=True).strip()


def tls_environment(version, subsystem):
    psk = tls.derive(PSK, HOST_NQN, subsystem.nqn, version)
    return {f"IDENTITY_{version}": psk.identity, f"KEY_{version}": psk.key.hex()}


@pytest.fixture(scope="module")
def run(guest, start_module_daemon, size):
    daemon = start_module_daemon("nvmf_tgt", "--wait-for-rpc")
    # The emulated guest takes seconds over the largest group.
    daemon.nvmf_set_config(dhchap_dhgroups=[size("ffdhe2048", "ffdhe8192")])
    daemon.framework_start_init()
    daemon.nvmf_create_transport(trtype="TCP", min_kato=60000)
    plain = Subsystem(daemon, dhchap_key=SECRET, dhchap_ctrlr_key=CTRL_SECRET)
    secure = Subsystem(daemon, psk=PSK)
    both = Subsystem(daemon, secure.port, psk=PSK, dhchap_key=SECRET)
    seen = SimpleNamespace()

    def rotate():
        seen.before = plain.queues()
        plain.set_keys(dhchap_key=NEW_SECRET, dhchap_ctrlr_key=CTRL_SECRET)
        daemon.log_set_flag(flag="nvmf")

    def rotated():
        wait_for(lambda: daemon.log.count("has authenticated") == 2, timeout=120)
        daemon.log_clear_flag(flag="nvmf")
        seen.after = plain.queues()

    (guest.share / "data").write_bytes(noise(512 * 1024))
    env = {"NVME": newer("nvme"), "TLSHD": newer("tlshd"), "HOST_NQN": HOST_NQN}
    env |= {"NQN": plain.nqn, "PORT": plain.port, "TLS_PORT": secure.port}
    env |= {"TLS_NQN": secure.nqn, "BOTH_NQN": both.nqn, "PSK": PSK.text(tls.PREFIX)}
    env |= {"SECRET": SECRET.text(), "CTRL_SECRET": CTRL_SECRET.text()}
    env |= {"NEW_SECRET": NEW_SECRET.text()} | tls_environment(0, secure) | tls_environment(1, both)
    seen.result = guest.run(
        "source test/guest/security.sh",
        *("--memory", "1536"),
        ports=[plain.port, secure.port],
        env=env,
        hooks={"rotate": rotate, "rotated": rotated},
    )
    seen.log = daemon.log
    return seen


@pytest.mark.parametrize("step", ["one_way", "mutual", "version_0", "version_1", "cli_version_1"])
def test_linux_connects_and_its_data_comes_back(run, step):
    assert run.result.recorded(step)[0] == 0, str(run.result)


def test_a_live_host_takes_a_new_key_on_the_same_connections(run):
    assert [queue["auth"]["state"] for queue in run.after] == ["completed"] * 2
    assert run.after == run.before


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("wrong_secret", "its secret is not dhchap_key"),
        ("wrong_ctrl_secret", "the peer refused the response"),
        ("no_secret", ""),
        ("cli_version_0", "nvme-cli 2.13 and --compat"),
    ],
)
def test_linux_is_refused(run, step, cause):
    assert run.result.recorded(step)[0] != 0, str(run.result)
    assert cause in run.log


@pytest.mark.parametrize("step", ["mutual", "wrong secret", "one way inside TLS"])
def test_our_initiator_against_nvmet(run, step):
    assert f"passed: {step}\n" in run.result.stdout, str(run.result)


@pytest.mark.parametrize("step", ["our initiator over RDMA", "Linux over RDMA"])
def test_rdma_authenticates_too(run, step):
    assert f"passed: {step}\n" in run.result.stdout, str(run.result)
