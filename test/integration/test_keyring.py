"""Keys: their files, their names, and where they must never appear."""

import base64
import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from harness import tls
from harness.dhchap import Host, Secret
from harness.nvme_command import HOST_NQN
from harness.secure import Subsystem, write_key
from harness.tcp_target import check_round_trip
from harness.util import unavailable

KEY, CTRLR_KEY, PSK = (Secret.seeded(name, 32, 1) for name in ("host", "controller", "psk"))
EPERM, ENOENT, EEXIST, EINVAL, EFBIG, ENOKEY = -1, -2, -17, -22, -27, -126


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon("nvmf_tgt", "-L", "all")


def listed(daemon, name):
    return next((key for key in daemon.keyring_get_keys() if key["name"] == name), None)


def saved(daemon):
    names = [component["subsystem"] for component in daemon.framework_get_subsystems()]
    config = [{"subsystem": n, "config": daemon.framework_get_config(name=n)} for n in names]
    return {"subsystems": config}


def test_a_key_is_listed_while_anything_names_it(daemon):
    subsystem = Subsystem(daemon, dhchap_key=KEY)
    name = subsystem.keys["dhchap_key"]
    path = str(daemon.dir / name)
    entry = {"name": name, "module": "keyring_file", "probed": False, "path": path}
    assert listed(daemon, name) == entry | {"removed": False, "refcnt": 2}
    assert daemon.refused("keyring_file_add_key", name=name, path=path).code == EEXIST
    daemon.keyring_file_remove_key(name=name)
    assert listed(daemon, name) == entry | {"removed": True, "refcnt": 1}
    assert daemon.refused("keyring_file_remove_key", name=name).code == ENOKEY
    calls = daemon.framework_get_config(name="nvmf")
    hosts = [c["params"]["nqn"] for c in calls if c["method"] == "nvmf_subsystem_add_host"]
    assert subsystem.nqn not in hosts, "it must not come back without its key"
    daemon.nvmf_delete_subsystem(nqn=subsystem.nqn)
    assert not listed(daemon, name)


def test_files_that_are_refused(daemon):
    os.mkfifo(daemon.dir / "fifo", 0o600)
    cases = [(write_key(daemon.dir, KEY.text(), mode), EPERM) for mode in (0o640, 0o604, 0o620)]
    cases += [(daemon.dir / "absent", ENOENT), (daemon.dir, EINVAL), (daemon.dir / "fifo", EINVAL)]
    cases += [("relative", EINVAL), (write_key(daemon.dir, "x" * 300), EFBIG)]
    if os.geteuid() == 0:
        cases.append((write_key(daemon.dir, KEY.text()), EPERM))
        os.chown(cases[-1][0], 12345, 0)
    for path, code in cases:
        error = daemon.refused("keyring_file_add_key", name="bad", path=str(path))
        assert (error.code, error.data["field"]) == (code, "path"), path
    assert not listed(daemon, "bad")


def test_keys_of_the_wrong_form_are_refused_without_being_quoted(daemon):
    nqn, good = Subsystem(daemon).nqn, KEY.text()
    host = {"nqn": nqn, "host": HOST_NQN + "2"}
    for field, text, cause in [
        ("dhchap_key", PSK.text(tls.PREFIX), "does not begin with DHHC-1"),
        ("dhchap_key", "", "does not begin"),
        ("dhchap_key", good.replace(":01:", ":04:"), "number of a hash"),
        ("dhchap_key", good[:-1], "does not end"),
        ("dhchap_key", good[:12] + "!" + good[13:], "base64"),
        ("dhchap_key", good[:12] + "AAAA" + good[16:], "checksum"),
        ("dhchap_key", Secret.seeded(0, 16).text(), "length"),
        ("dhchap_key", "DHHC-1:00:AA==:", "length"),
        ("psk", good, "does not begin with NVMeTLSkey-1"),
        ("psk", Secret.seeded(0, 64).text(tls.PREFIX), "length"),
        ("psk", Secret.seeded(0, 32, 2).text(tls.PREFIX), "not that of its hash"),
    ]:
        path = str(write_key(daemon.dir, text))
        error = daemon.refused("nvmf_subsystem_add_host", **host, **{field: path})
        assert error.data["field"] == field and cause in str(error), text
        assert good[20:40] not in str(error) and not listed(daemon, path)
    error = daemon.refused("nvmf_subsystem_add_host", **host, dhchap_key=good)
    assert error.data["reason"] == "no_such_key" and good[20:40] not in str(error)
    assert good[20:40] not in daemon.log
    assert len(daemon.nvmf_get_subsystems(nqn=nqn)[0]["hosts"]) == 1


def test_keys_are_never_silently_ignored(daemon):
    subsystem = Subsystem(daemon, dhchap_key=KEY)
    host, name = {"nqn": subsystem.nqn, "host": HOST_NQN}, subsystem.keys["dhchap_key"]
    daemon.nvmf_subsystem_add_host(**host, dhchap_key=name)
    assert daemon.refused("nvmf_subsystem_add_host", **host).data["reason"] == "already_exists"
    error = daemon.refused("nvmf_subsystem_set_keys", **host, dhchap_ctrlr_key=name)
    assert error.data["reason"] == "missing_key"
    error = daemon.refused("nvmf_subsystem_set_keys", nqn=subsystem.nqn, host=HOST_NQN + "2")
    assert error.data["reason"] == "not_found"


def test_a_file_is_read_and_checked_at_each_use(daemon):
    subsystem = Subsystem(daemon, psk=KEY)
    path, psk = daemon.dir / subsystem.keys["psk"], tls.derive(PSK, HOST_NQN, subsystem.nqn)
    path.write_text(PSK.text(tls.PREFIX))
    subsystem.connect(psk=psk).close()
    path.chmod(0o644)
    with pytest.raises(tls.HandshakeError):
        subsystem.connect(psk=psk)
    daemon.nvmf_delete_subsystem(nqn=subsystem.nqn)
    daemon.keyring_file_remove_key(name=path.name)


def use(subsystem):
    psk = tls.derive(PSK, HOST_NQN, subsystem.nqn)
    with subsystem.connect(Host(KEY, CTRLR_KEY, groups=[1]), psk) as controller:
        check_round_trip(controller.io_queue())
        return subsystem.queues()


def holds_secret(data):
    texts = [base64.b64encode(secret.raw[:30]) for secret in (KEY, CTRLR_KEY, PSK)]
    raws = [secret.raw[16:] for secret in (KEY, CTRLR_KEY, PSK)]
    return any(form in data for form in [*texts, *raws, *(raw.hex().encode() for raw in raws)])


def test_a_saved_configuration_has_the_names_and_works(start_daemon, tmp_path):
    first = start_daemon("nvmf_tgt", "-L", "all")
    subsystem = Subsystem(first, psk=PSK, dhchap_key=KEY, dhchap_ctrlr_key=CTRLR_KEY)
    by_path = {"host": HOST_NQN + "2", "psk": str(write_key(tmp_path, PSK.text(tls.PREFIX)))}
    first.nvmf_subsystem_add_host(nqn=subsystem.nqn, **by_path)
    replies = [use(subsystem), first.keyring_get_keys(), first.nvmf_get_subsystems(), saved(first)]
    assert replies[2][1]["hosts"][0] == {"nqn": HOST_NQN, **subsystem.keys}
    assert not holds_secret((json.dumps(replies) + first.log).encode())
    first.stop()
    (tmp_path / "config").write_text(json.dumps(replies[-1]))
    subsystem.daemon = start_daemon("nvmf_tgt", "-c", tmp_path / "config")
    assert saved(subsystem.daemon) == replies[-1]
    use(subsystem)


def private_memory(pid):
    """What the process has allocated or put on a stack."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if line.split()[1] == "rw-p" and end - start <= 16 << 20:
                yield os.pread(memory.fileno(), end - start, start)


def test_no_copy_stays_in_memory(start_daemon, sanitized):
    if os.geteuid():
        unavailable("only root may read the daemon's memory")
    daemon = start_daemon("nvmf_tgt", "-s", "32")
    with daemon.no_leaks():
        subsystem = Subsystem(daemon, psk=PSK, dhchap_key=KEY, dhchap_ctrlr_key=CTRLR_KEY)
        use(subsystem)
        assert (
            any(subsystem.nqn.encode() in part for part in private_memory(daemon.pid)) or sanitized
        )
        daemon.nvmf_delete_subsystem(nqn=subsystem.nqn)
        daemon.bdev_malloc_delete(name=subsystem.nqn.rpartition(":")[2])
    assert not any(map(holds_secret, private_memory(daemon.pid)))


def dumps_core(daemon):
    """With none of its memory in the dump, so that it is small."""
    daemon.process.send_signal(signal.SIGABRT)
    code = os.waitid(os.P_PID, daemon.pid, os.WEXITED | os.WNOWAIT).si_code
    daemon.wait()
    return code == os.CLD_DUMPED


def test_no_core_file_is_written_once_a_key_was_read(start_daemon):
    if resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY:
        unavailable("core files are limited here")
    prefix, env = ["prlimit", "--core=unlimited"], {"ASAN_OPTIONS": "disable_coredump=0"}
    keyless, keyed = (start_daemon("nvmf_tgt", prefix=prefix, env=env) for _ in range(2))
    for daemon in (keyless, keyed):
        Path(f"/proc/{daemon.pid}/coredump_filter").write_text("0")
    keyed.keyring_file_add_key(name="key", path=str(write_key(keyed.dir, KEY.text())))
    assert not dumps_core(keyed)
    if not dumps_core(keyless):
        unavailable("this system writes no core files at all")


def test_an_open_subsystem_beyond_loopback_is_warned_of_once(start_daemon):
    """In a network namespace that has no interface up."""
    prefix = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        unavailable("no network namespace can be made")
    daemon = start_daemon("nvmf_tgt", prefix=prefix)
    daemon.nvmf_create_transport(trtype="TCP")
    nqns = {name: f"nqn.2016-06.io.spdk:{name}" for name in ("open", "local", "closed", "later")}
    for name, nqn in nqns.items():
        daemon.nvmf_create_subsystem(nqn=nqn, allow_any_host=name in ("open", "local"))
        for port in (4420, 4421):
            if name == "local":
                daemon.listen_tcp(nqn, "127.0.0.2", port + 10)
            else:
                daemon.listen_tcp(nqn, "0.0.0.0", port)
    for is_open in (True, False, True):
        daemon.nvmf_subsystem_allow_any_host(nqn=nqns["later"], allow_any_host=is_open)
    counts = {name: daemon.log.count(f"{nqn} allows any host") for name, nqn in nqns.items()}
    assert counts == {"open": 1, "local": 0, "closed": 0, "later": 1}
