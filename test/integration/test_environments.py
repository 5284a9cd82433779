"""The daemon serves I/O without root, huge pages or io_uring."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, Daemon, unavailable
from harness.tcp_target import DELAYED, NQN, RAM, TcpTarget, check_round_trip

NOBODY = 65534


def check_it_serves(daemon, *more_bdevs):
    target = TcpTarget(daemon)
    added = [daemon.nvmf_subsystem_add_ns(nqn=NQN, namespace={"bdev_name": b}) for b in more_bdevs]
    with target.unharmed(), target.connect() as controller:
        queue = controller.io_queue()
        for nsid in (RAM, DELAYED, *added):
            check_round_trip(queue, 65536, nsid)


@pytest.mark.parametrize("huge", [False, True], ids=["--no-huge", "default"])
def test_as_an_ordinary_user(build, huge):
    prefix = ["prlimit", "--memlock=65536"]
    if os.geteuid() == 0:
        # A change of user clears the parent-death signal.
        prefix += ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        prefix += ["--pdeathsig=keep"]
    # That user may not be able to reach the build folder.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        program = Path(shutil.copy(build / "bin/nvmf_tgt", folder))
        with Daemon(program, huge=huge, prefix=prefix, env={"HOME": folder}) as daemon:
            if os.geteuid() == 0:
                os.chown(daemon.dir, NOBODY, NOBODY)
            daemon.start()
            assert "\nCapEff:\t0000000000000000" in Path(f"/proc/{daemon.pid}/status").read_text()
            check_it_serves(daemon)


def test_without_huge_pages_it_carries_on_and_says_so(start_daemon):
    hide = 'mount -t tmpfs none /sys/kernel/mm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, "sh"]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        unavailable("mount namespaces, in which to hide its huge pages")
    daemon = start_daemon("nvmf_tgt", huge=True, prefix=prefix)
    assert "ordinary pages" in daemon.log
    check_it_serves(daemon)


def test_where_io_uring_is_forbidden(start_daemon, tmp_path):
    daemon = start_daemon("nvmf_tgt", prefix=[ROOT / "test/tools/without-io-uring"])
    disk = {"name": "file", "filename": str(tmp_path / "disk"), "block_size": 512}
    (tmp_path / "disk").write_bytes(bytes(1 << 20))
    assert "aio" in str(daemon.refused("bdev_uring_create", **disk)), "it should say what to use"
    check_it_serves(daemon, daemon.bdev_aio_create(**disk))
