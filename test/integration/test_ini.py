"""SPDK's INI configurations, given to a daemon's -c."""

import os
import subprocess

import pytest

from harness import free_port
from harness import nvme_command as nvme
from harness.nvme_tcp import Controller

NQN, HOST = "nqn.2016-06.io.spdk:cnode1", "nqn.2016-06.io.spdk:host"
UUID = "11111111-2222-4333-8444-555555555555"


@pytest.fixture
def start_with(start_daemon, tmp_path):
    def start(text, *flags, program="pollux_tgt", encoding="utf-8", **options):
        (tmp_path / "old.conf").write_text(text, encoding=encoding)
        return start_daemon(program, "-c", tmp_path / "old.conf", *flags, **options)

    return start


def sizes(daemon):
    return {b["name"]: (b["num_blocks"], b["block_size"]) for b in daemon.bdev_get_bdevs()}


def test_every_kind_of_disk_and_export(start_with, tmp_path):
    port, file = free_port(), tmp_path / "a file"
    file.write_bytes(bytes(1 << 20))
    daemon = start_with(f"""
        # Sections may come in any order.
        [VhostScsi0]
          Name vhost.0
          Target 0 Malloc0p0
          Dev 5 Malloc0p1
        [vhostblk7]
          name vhost.1   # in any case
          Dev = EE_Null0
          ReadOnly yes
        [VhostNvme0]
          Name vhost.2
          NumberOfQueues 2
          Namespace Null1
        [Subsystem1]
          NQN {NQN}
          Listen TCP 127.0.0.1:{port}
          Host {HOST}
          SN SERIAL
          MN "A model"
          Namespace Malloc1 40 \\
              {UUID}
          Namespace File
        [Transport]
          Type TCP
          MaxQueueDepth 32
          C2HSuccess No
        [Nvmf]
          MaxQueuesPerSession 4
          AcceptorPollRate 10000
        [QoS]
          Limit_IOPS Malloc1 20000
          Limit_Write_BPS Malloc1 100
        [Split]
          Split Malloc0 2 1
        [BdevError]
          BdevError Null0
        [Malloc]
          NumberOfLuns 2
          LunSizeInMB 4
          BlockSize 4096
        [Null]
          Dev Null0 8192
          Dev Null1 1 4096
        [AIO]
          AIO "{file}" File 512
        [Pmem]
          #Blk nothing
    """)
    assert sizes(daemon) == {
        **dict.fromkeys(("Malloc0", "Malloc1"), (1024, 4096)),
        **dict.fromkeys(("Malloc0p0", "Malloc0p1", "Null1"), (256, 4096)),
        **dict.fromkeys(("Null0", "EE_Null0"), (1 << 24, 512)),
        "File": (2048, 512),
    }
    limits = daemon.bdev_get_bdevs(name="Malloc1")[0]["assigned_rate_limits"]
    assert (limits["rw_ios_per_sec"], limits["w_mbytes_per_sec"]) == (20000, 100)
    (transport,) = daemon.nvmf_get_transports()
    wanted = {"max_queue_depth": 32, "max_io_qpairs_per_ctrlr": 3, "c2h_success": False}
    assert wanted.items() <= transport.items()
    (subsystem,) = daemon.nvmf_get_subsystems(nqn=NQN)
    wanted = {"serial_number": "SERIAL", "model_number": "A model", "allow_any_host": False}
    assert wanted.items() <= subsystem.items() and subsystem["hosts"] == [{"nqn": HOST}]
    namespaces = {ns["nsid"]: ns for ns in subsystem["namespaces"]}
    assert (namespaces[40]["uuid"], namespaces[1]["bdev_name"]) == (UUID, "File")
    assert subsystem["listen_addresses"][0]["trsvcid"] == str(port)
    backends = {c["ctrlr"]: c["backend_specific"] for c in daemon.vhost_get_controllers()}
    assert [target["scsi_dev_num"] for target in backends["vhost.0"]["scsi"]] == [0, 5]
    assert backends["vhost.1"]["block"]["readonly"]
    assert "Null1" in str(backends["vhost.2"])
    assert (daemon.dir / "vhost.0").is_socket()
    assert "AcceptorPollRate in [Nvmf] has no effect" in daemon.log


def test_a_target_without_a_transport_section_and_its_initiator(start_with):
    port = free_port()
    start_with(
        f"[Malloc]\r\nNumberOfLuns 1\r\nLunSizeInMB 1\r\n[Subsystem0]\r\nNQN {NQN}\r\nCore 0\r\n"
        f"Mode Virtual\r\nAllowAnyHost Yes\r\nListen tcp 127.0.0.1:{port}\r\nNamespace Malloc0\r\n"
        "[VhostBlk0]\r\nName skipped\r\nDev Malloc0",
        program="nvmf_tgt",
        encoding="utf-16",
    )
    with Controller(port, NQN) as controller:
        controller.io_queue().check(nvme.read(0, 1))
    trid = f"TRTYPE:TCP traddr=127.0.0.1 trsvcid:{port} subnqn:{NQN}"
    daemon = start_with(f"""[Nvme]
        TransportID "{trid}"
        TransportId '{trid}' Named
        HostNQN {HOST}
        NvmeTimeoutValue 30
        ResetControllerOnTimeout Yes
        [Gpt]
        Disable Yes
    """)
    assert sizes(daemon) == dict.fromkeys(("Nvme0n1", "Namedn1"), (2048, 512))
    assert daemon.bdev_nvme_get_controllers()[0]["ctrlrs"][0]["host"]["nqn"] == HOST
    saved = {
        call["method"]: call.get("params") for call in daemon.framework_get_config(name="bdev")
    }
    wanted = {"timeout_us": 30_000_000, "action_on_timeout": "reset"}
    assert wanted.items() <= saved["bdev_nvme_set_options"].items()
    assert not saved["bdev_set_options"]["bdev_auto_examine"]


def test_global_keys_yield_to_flags(start_with):
    first, *_, last = sorted(os.sched_getaffinity(0)) * 2
    text = f"[Global]\nReactorMask {1 << last:#x}\nNoPci Yes\n[Rpc]\nEnable No\n"
    for flags, core in (((), last), (("-m", hex(1 << first)), first)):
        daemon = start_with(text, *flags)
        assert [r["lcore"] for r in daemon.framework_get_reactors()["reactors"]] == [core]
    drive = {"name": "a", "trtype": "PCIe", "traddr": "ffff:ff:1f.7"}
    assert "--no-pci" in str(daemon.refused("bdev_nvme_attach_controller", **drive))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("# a\nName b", "Line 2: a key comes before"),
        ("[Malloc\n", "Line 1: the bracket is not closed"),
        ('[AIO]\nAIO "a\nb"', "Line 2: the quotation is not closed"),
        ("[AIO]\nAIO \udcff", "Line 2: this is not UTF-8"),
        ("[AIO]\nAIO a\0b", "Line 2: this is not UTF-8"),
        ("\n[RAID1]\nName a\n[iSCSI]\nb", "Line 2, in [RAID1]: Pollux does not have the feature"),
        ("[Null]\nDev a \\\n 1\nDevv b", "Line 4, in [Null]: Pollux does not have the key Devv"),
        ("[Null]\nDev a 1 512 8", "no metadata"),
        ("[Null]\nDev a", "write 'Dev NAME MIB"),
        ("[Null]\nDev a -1", "'-1' is not a number"),
        ("[Malloc]\nNumberOfLuns 1", "LunSizeInMB"),
        ("[Gpt]\nDisable perhaps", "neither Yes nor No"),
        ('[Nvme]\nTransportID "trtype" a', "'trtype' is not a key and value"),
        ("[Subsystem1]\nSN a", "NQN is missing"),
        ("[Subsystem1]\nNQN a\nMode Direct", "the only Mode is Virtual"),
        ("[Subsystem1]\nNQN a\nListen TCP ::1:4420", "[ADDRESS]:PORT for IPv6"),
        ("[VhostScsi0]\nTarget 0 a", "Name is missing"),
        ("[Rpc]\nEnable Yes\nListen 127.0.0.1", "Unix socket"),
        ("[Null]\nDev a 1\nDev a 1", "Line 3 of the configuration, bdev_null_create"),
    ],
    ids=range(19),
)
def test_a_fault_is_named_with_its_line(build, tmp_path, text, complaint):
    (tmp_path / "old.conf").write_text(text, errors="surrogateescape")
    flags = ["--no-huge", "-s", "64", "--no-rpc-server", "--disable-cpumask-locks"]
    argv = [build / "bin/pollux_tgt", *flags, "-c", tmp_path / "old.conf"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1 and complaint in done.stderr
    assert "Sanitizer" not in done.stderr
