"""rpc.py check_config, which needs no daemon."""

import json

import pytest

from harness import ROOT
from pollux_rpc.cli import main

NQN = "nqn.2016-06.io.spdk:a"
VOLUME = "5c51d15c-0000-4000-8000-000000000001"
DISK = {"num_blocks": 8, "block_size": 512}


@pytest.fixture
def check(build, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("POLLUX_BUILD", str(build))

    def run(content):
        path = tmp_path / "config"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["-s", str(tmp_path / "none"), "check_config", str(path)])
        shown = capsys.readouterr()
        assert bool(status) == bool(shown.err)
        return status, shown.out.splitlines()

    return run


def config(**subsystems):
    return json.dumps(
        {
            "subsystems": [
                {"subsystem": name, "config": [{"method": m, "params": p} for m, p in calls]}
                for name, calls in subsystems.items()
            ]
        }
    )


def assert_findings(lines, *expected):
    """Each is a label, then words of the same line."""
    assert len(lines) == len(expected), lines
    for line, (label, *words) in zip(lines, expected, strict=True):
        assert line.startswith(f"{label}: ") and all(word in line for word in words), line


@pytest.mark.parametrize(
    "name",
    [
        "test/data/spdk-26.05-nvmf_tgt.json",
        "test/data/spdk-26.05-vhost.json",
        "examples/nvmf_tcp.json",
    ],
)
def test_files_that_load_pass(check, name):
    status, lines = check((ROOT / name).read_text().encode("utf-16"))
    assert status == 0 and lines[-1].endswith("no errors, and nothing that Pollux lacks.")


def test_one_run_lists_all_that_pollux_lacks(check):
    status, lines = check(
        config(
            bdev=[
                ("construct_malloc_bdev", {"name": "a", **DISK, "md_size": 8, "dif_type": 1}),
                ("bdev_raid_create", {"name": "r"}),
                ("bdev_set_options", {"bdev_io_pool_size": 99}),
            ],
            iscsi=[("iscsi_create_portal_group", {})],
            nvmf=[
                ("nvmf_create_transport", {"trtype": "FC"}),
                ("nvmf_create_subsystem", {"nqn": NQN}),
                ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": "r"}}),
                ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": VOLUME}}),
            ],
        )
    )
    assert status == 1
    assert_findings(
        lines,
        ("lacks", "bdev entry 1, bdev_malloc_create", "md_size"),
        ("lacks", "bdev entry 1", "dif_type"),
        ("lacks", "bdev entry 2", "RAID"),
        ("note", "bdev entry 3", "bdev_io_pool_size has no effect"),
        ("lacks", "iscsi entry 1", "iscsi_create_portal_group"),
        ("lacks", "nvmf entry 1", "FC"),
        ("lacks", "nvmf entry 4", "logical volume"),
    )


def test_mistakes_are_errors_and_nothing_is_opened(check, tmp_path):
    address = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": "4420"}
    status, lines = check(
        config(
            bdev=[
                ("bdev_null_create", {"name": "a\n\x1b", **DISK}),
                ("bdev_null_create", {"name": "a\n\x1b", **DISK, "colour": 1, "uuid": 2}),
                ("bdev_null_create", {"name": "b", "num_blocks": "many", "block_size": 512}),
                ("bdev_aio_create", {"name": "file", "filename": str(tmp_path / "absent")}),
                ("bdev_error_create", {"base_name": "never"}),
                ("bdev_nvme_attach_controller", {"name": "N", **address}),
            ],
            nvmf=[
                ("nvmf_create_subsystem", {"nqn": NQN}),
                *(
                    ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": name}})
                    for name in ("filep1", "Nn2p1", "EE_never", "typo")
                ),
                ("nvmf_subsystem_add_listener", {"nqn": NQN + "x", "listen_address": address}),
            ],
        )
    )
    assert status == 1 and not (tmp_path / "absent").exists()
    assert_findings(
        lines,
        ("error", "entry 2", "colour is not a parameter"),
        ("error", "entry 2", "uuid must be"),
        ("error", "entry 2", r"already made the bdev a\n\x1b."),
        ("error", "entry 3", "num_blocks must be a whole number"),
        ("note", "entry 4", "does not exist"),
        ("error", "nvmf entry 4", "under the bdev EE_never"),
        ("error", "nvmf entry 5", "the bdev typo"),
        ("error", "nvmf entry 6", f"the subsystem {NQN}x"),
        ("error", "nvmf entry 6", "the transport TCP"),
    )


def test_an_ini_file_is_checked_by_line(check):
    sound = "[Malloc]\nNumberOfLuns 1\nLunSizeInMB 1\n[VhostScsi0]\nName vhost.0\nDev 0 Malloc0\n"
    assert check(sound)[0] == 0
    status, lines = check(sound + "Dev 1 Malloc7\n[RAID1]\nName r\n[iSCSI]\nNodeBase x\n")
    assert status == 1
    assert_findings(
        lines, ("lacks", "Line 8", "RAID1"), ("lacks", "Line 10"), ("error", "Line 7", "Malloc7")
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [('{"subsystems": [\n}', "line 2"), ("{}", '"subsystems"'), (b"\xff\x00\x1b", ""), ("", "")],
)
def test_a_broken_file_is_one_error(check, content, words):
    status, [line] = check(content)
    assert status == 1 and line.startswith("error: ") and words in line.lower()
    assert line.isprintable()
