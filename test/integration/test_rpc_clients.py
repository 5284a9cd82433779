"""scripts/rpc.py, and SPDK's own client from PyPI."""

import argparse
import contextlib
import json
import subprocess
import sys
from unittest import mock

import pytest
from spdk import spdk_rpc

from harness import ROOT, free_port
from harness.clients import RPC_PY, SPDK_RPC, run_client
from pollux_rpc.arguments import MethodParser
from pollux_rpc.reference import flattened
from pollux_rpc.schema import Catalogue

NQN = "nqn.2018-09.io.spdk:cnode1"
CATALOGUE = Catalogue()


def params_of(line):
    name, *words = line.split()
    return MethodParser(CATALOGUE.method(name)).parse_params(words)


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon("nvmf_tgt")


@pytest.mark.parametrize("client", [RPC_PY, SPDK_RPC], ids=["rpc.py", "spdk-rpc"])
def test_a_target_is_built_saved_and_loaded(start_daemon, client):
    first = start_daemon("spdk_tgt")
    script = f"""
        # Comments and empty lines are skipped.
        bdev_malloc_create 1 512

        bdev_null_create Null0 16 4096
        bdev_split_create Malloc0 2
        nvmf_create_transport -t tcp
        nvmf_create_subsystem {NQN} -s SPDK001 -a -m 8
        nvmf_subsystem_add_ns {NQN} Malloc0p0
        nvmf_subsystem_add_host {NQN} {NQN}-host
        nvmf_subsystem_add_listener {NQN} -t tcp -f ipv4 -s {free_port()} -a 127.0.0.1
        vhost_create_blk_controller blk Null0
        vhost_create_scsi_controller scsi
        vhost_scsi_controller_add_target scsi -1 Malloc0p1
    """
    built = run_client(first, stdin=script, client=client)
    assert built.stdout == "Malloc0\nNull0\nMalloc0p0 Malloc0p1\n0\n", built.stderr

    failed = run_client(first, "bdev_get_bdevs", "-b", "missing", client=client)
    assert failed.returncode == 1
    assert '"message": "No such device"' in failed.stdout

    saved = run_client(first, "save_config").stdout
    subsystems = first.nvmf_get_subsystems()
    first.stop()
    second = start_daemon("spdk_tgt", "--wait-for-rpc")
    assert run_client(second, "load_config", stdin=saved, client=client).returncode == 0
    assert second.nvmf_get_subsystems() == subsystems
    again = run_client(second, "save_config", client=client).stdout
    assert json.loads(again)["subsystems"] == json.loads(saved)["subsystems"]


def sample_lines(parser):
    """For each flag, a command line that has it and whatever is required."""

    def words(action, flag=()):
        samples = action.choices or ["7=7" if action.dest.startswith("config") else "7"]
        return [*flag, *([] if action.nargs == 0 else [str(next(iter(samples)))])]

    actions = [action for action in parser._actions if action.dest != "help"]
    needed = [action for action in actions if action.required or not action.option_strings]
    needed += [
        group._group_actions[0] for group in parser._mutually_exclusive_groups if group.required
    ]
    yield [word for action in needed for word in words(action, action.option_strings[:1])]
    for action in actions:
        others = [other for other in needed if other.dest != action.dest]
        base = [word for other in others for word in words(other, other.option_strings[:1])]
        yield from (base + words(action, [flag]) for flag in action.option_strings)


def leaves(params, path=()):
    for key, value in params.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        elif value is not None:
            yield (*path, key), value


def test_spdks_client_and_ours_read_every_flag_alike():
    differences, compared = [], 0
    for name, parser in spdk_rpc.create_parser()[1].choices.items():
        if name not in CATALOGUE.owners or name == "iscsi_set_options":
            continue
        method = CATALOGUE.method(name)
        our_parser = MethodParser(method)
        known = {
            (*path[:-1], spelling): path
            for path, param in flattened(method.params, ())
            for spelling in (param.name, *param.legacy)
        }
        maps = {path for path, param in flattened(method.params, ()) if param.type == "map"}
        for words in sample_lines(parser):
            client = mock.MagicMock()
            # It refuses the sample value for a few flags.
            with mock.patch("json.dumps"), contextlib.suppress(SystemExit, ValueError):
                args = parser.parse_args(words, argparse.Namespace(client=client))
                args.func(args)
            if not client.method_calls:
                continue
            compared += 1
            sent = dict(leaves(client.method_calls[0].kwargs))
            try:
                ours = dict(leaves(our_parser.parse_params(words)))
            except SystemExit:
                differences.append(f"{name} {words}: refused")
                continue
            theirs = {known.get(path, path): value for path, value in sent.items()}
            # A map's keys are the user's to choose.
            unknown = [path for path in sent if path not in known and path[:-1] not in maps]
            if unknown or any(theirs.get(p) != ours[p] for p in ours):
                differences.append(f"{name} {words}: {ours} != {sent}")
    assert not differences, "\n".join(differences)
    assert compared > 500


@pytest.mark.parametrize(
    ("line", "params"),
    [
        (
            "construct_null_bdev N 10240 4096",
            {"name": "N", "num_blocks": 2621440, "block_size": 4096},
        ),
        ("bdev_malloc_create 0.5 -b M 0x200", {"name": "M", "num_blocks": 1024, "block_size": 512}),
        (
            "construct_aio_bdev /f -r a 512",
            {"filename": "/f", "name": "a", "readonly": True, "block_size": 512},
        ),
        ("set_bdev_qos_limit a --rw_ios_per_sec=2000", {"name": "a", "rw_ios_per_sec": 2000}),
        ("get_bdevs_iostat --names a,b", {"names": ["a", "b"]}),
        ("nvmf_subsystem_allow_any_host n --disable", {"nqn": "n", "allow_any_host": False}),
        ("nvmf_subsystem_allow_any_host n --allow-any-host", {"nqn": "n", "allow_any_host": True}),
        (
            "nvmf_create_transport -t TCP -o -p 4",
            {"trtype": "TCP", "c2h_success": False, "max_qpairs_per_ctrlr": 4},
        ),
        ("nvmf_set_crdt -t2 5", {"crdt2": 5}),
        ("nvmf_set_config -p sanitize", {"admin_cmd_passthru": {"sanitize": True}}),
        (
            "nvmf_subsystem_add_listener discovery -t tcp -a ::1",
            {
                "nqn": "nqn.2014-08.org.nvmexpress.discovery",
                "listen_address": {"trtype": "tcp", "traddr": "::1"},
            },
        ),
        (
            "construct_nvme_bdev -t PCIe -b N -a 0000:60:00.0 -l -1",
            {"trtype": "PCIe", "name": "N", "traddr": "0000:60:00.0", "ctrlr_loss_timeout_sec": -1},
        ),
    ],
)
def test_command_lines_old_and_new(line, params):
    assert params_of(line) == params


def test_every_command_has_help():
    for name in CATALOGUE.names():
        assert name in MethodParser(CATALOGUE.method(name)).format_help()


@pytest.mark.parametrize(
    ("line", "status", "complaint"),
    [
        ("bdev_get_bdev", 1, "Did you mean bdev_get_bdevs?"),
        ("construct_raid_bdev -n x", 1, "no RAID"),
        ("bdev_malloc_create 1 0", 2, "block_size"),
        ("bdev_malloc_create inf 512", 2, "size_mib"),
        ("nvmf_create_transport", 2, "--trtype is required"),
        ("log_set_level loud", 1, "level must be one of"),
        ("-t 0.05 bdev_get_bdevs -b never -t 1000", 1, "No reply in 0.05 s"),
        ("-r 1 -s no.sock spdk_get_version", 1, "Is the daemon running?"),
    ],
)
def test_mistakes_are_explained(daemon, line, status, complaint):
    result = run_client(daemon, *line.split())
    assert result.returncode == status
    assert complaint in result.stderr


def test_a_script_stops_at_its_first_failure_and_a_batch_does_not(daemon):
    script = (
        "\ufeffbdev_null_create {0}1 1 512\r\nbdev_null_delete x\r\nbdev_null_create {0}2 1 512"
    )
    for flags, prefix in (([], "script"), (["-b"], "batch")):
        result = run_client(daemon, *flags, stdin=script.format(prefix))
        assert result.returncode == 1
        assert "line 2" in result.stderr
    assert [bdev["name"] for bdev in daemon.bdev_get_bdevs()] == ["script1", "batch1", "batch2"]


def test_dry_run_sends_nothing(daemon):
    shown = run_client(daemon, "--dry-run", "kill_instance", "SIGKILL").stdout
    assert json.loads(shown.removeprefix("Request:"))["method"] == "spdk_kill_instance"
    assert daemon.spdk_get_version()


def test_server_mode_gives_a_status_for_each_line(daemon):
    result = run_client(
        daemon, "--server", stdin="log_get_level\nlog_set_level\n'\nlog_get_level\n"
    )
    assert result.stdout.split() == [
        '"NOTICE"',
        *(f"**STATUS={n}" for n in (0, 1, 1)),
        '"NOTICE"',
        "**STATUS=0",
    ]


def test_plugin(daemon, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "def spdk_rpc_plugin_initialize(subparsers):\n"
        "    show = lambda args: print(args.client.call('log_get_level'))\n"
        "    subparsers.add_parser('level').set_defaults(func=show)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_client(daemon, "--plugin", "mine", "level").stdout == "NOTICE\n"


def test_a_simple_call_imports_nothing_heavy():
    command = [sys.executable, "-S", "-X", "importtime", RPC_PY[1], "--dry-run", "bdev_get_bdevs"]
    imported = set(subprocess.run(command, capture_output=True, check=True).stderr.split())
    assert b"argparse" in imported
    assert not imported & {b"pathlib", b"shutil", b"subprocess", b"asyncio", b"dataclasses"}


def test_the_reference_is_up_to_date():
    command = [sys.executable, "-m", "pollux_rpc.reference", "--check"]
    result = subprocess.run(command, cwd=ROOT / "scripts", capture_output=True, check=False)
    assert result.returncode == 0, result.stderr
