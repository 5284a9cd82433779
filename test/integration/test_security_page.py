"""The commands of docs/security.md give the target that it promises."""

import base64
import re
import subprocess

from harness import ROOT, free_port, tls
from harness import nvme_command as nvme
from harness.dhchap import Host, Secret
from harness.secure import SecureController
from harness.tcp_target import check_round_trip

NQN, INACCESSIBLE = "nqn.2016-06.io.spdk:cnode1", 0x302


def read_secret(path):
    _, hash_id, encoded, _ = path.read_text().split(":")
    return Secret(base64.b64decode(encoded)[:-4], int(hash_id))


def test_from_an_open_target_to_two_secure_paths(nvmf_tgt, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.S)
    port = free_port()
    script = "".join(blocks).replace("192.0.2.", "127.0.0.").replace("4420", str(port))
    script = script.replace("/etc/pollux/keys", str(tmp_path))
    calls = subprocess.check_output(["bash", "-euc", script.replace("rpc.py", "echo")])
    subprocess.run([ROOT / "scripts/rpc.py", "-s", nvmf_tgt.socket_path], input=calls, check=True)

    host = Host(read_secret(tmp_path / "host"), read_secret(tmp_path / "ctrlr"))
    psk = tls.derive(read_secret(tmp_path / "psk"), nvme.HOST_NQN, NQN)
    with SecureController(port, NQN, host, psk) as first:
        assert first.io_queue().execute(nvme.read(0, 1)).status == INACCESSIBLE
    with SecureController(port, NQN, host, psk, address="127.0.0.2") as second:
        check_round_trip(second.io_queue())
        assert nvmf_tgt.nvmf_subsystem_get_qpairs(nqn=NQN)[-1]["auth"]["state"] == "completed"
