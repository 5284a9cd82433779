"""Runs in the guest: Pollux's initiator shows its keys to Linux's nvmet-tcp."""

import os
import subprocess
from pathlib import Path

from initiator_steps import NVMET, SUBSYSTEM, configure, link, passed

from harness import tls
from harness.dhchap import Secret
from harness.initiator import NQN
from harness.nvme_command import HOST_NQN
from harness.secure import write_key

PLAIN_PORT, TLS_PORT = 4420, 4421
KEY, CTRLR_KEY, PSK = Secret.seeded(1, 48, 2), Secret.seeded(2, 64, 3), Secret.seeded(3, 32, 1)


def serve() -> None:
    host = NVMET / "hosts" / HOST_NQN
    configure(host, dhchap_key=KEY.text(), dhchap_ctrl_key=CTRLR_KEY.text())
    configure(host, dhchap_hash="hmac(sha384)", dhchap_dhgroup="ffdhe2048")
    configure(SUBSYSTEM)
    (SUBSYSTEM / "allowed_hosts" / HOST_NQN).symlink_to(host)
    configure(SUBSYSTEM / "namespaces/1", device_path="/dev/ram0", enable=1)
    psk = tls.derive(PSK, HOST_NQN, NQN)
    subprocess.run(["keyctl", "padd", "psk", psk.identity, "%:.nvme"], input=psk.key, check=True)
    for port in (PLAIN_PORT, TLS_PORT):
        where = {"addr_adrfam": "ipv4", "addr_traddr": "127.0.0.1", "addr_trsvcid": port}
        configure(NVMET / f"ports/{port}", addr_trtype="tcp", **where)
        if port == TLS_PORT:
            configure(NVMET / f"ports/{port}", addr_tsas="tls1.3")
        link(port).symlink_to(SUBSYSTEM)


def verify(port: int, **keys: str) -> str:
    """Gives nothing if verified I/O passes, and otherwise what nvme_perf said."""
    trid = f"trtype:TCP traddr:127.0.0.1 trsvcid:{port} subnqn:{NQN} hostnqn:{HOST_NQN}"
    argv = [f"{os.environ['BUILD']}/bin/nvme_perf", "--no-huge", "-s", "64", "-r", trid]
    argv += ["-q", "4", "-o", "64k", "-w", "verify", "-d", "32"]
    for flag, text in keys.items():
        argv += ["--" + flag.replace("_", "-"), str(write_key(Path("/tmp"), text))]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    print(done.stdout, done.stderr)
    return done.stderr or "failed" if done.returncode else ""


def main() -> None:
    serve()
    assert not verify(PLAIN_PORT, dhchap_key=KEY.text(), dhchap_ctrlr_key=CTRLR_KEY.text())
    passed("mutual")
    assert "the secrets differ" in verify(PLAIN_PORT, dhchap_key=CTRLR_KEY.text())
    passed("wrong secret")
    assert not verify(TLS_PORT, dhchap_key=KEY.text(), psk_path=PSK.text(tls.PREFIX))
    passed("one way inside TLS")


if __name__ == "__main__":
    main()
