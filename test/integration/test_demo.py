"""scripts/demo.sh, as a new user runs it."""

import os
import re
import signal
import socket
import subprocess

import pytest

from harness import ROOT, free_port
from harness.nvme_tcp import Controller


@pytest.fixture
def demo(build, tmp_path):
    """Starts the script as a shell would, in a process group of its own."""
    started = []

    def start(*args):
        started.append(
            subprocess.Popen(
                [ROOT / "scripts/demo.sh", *map(str, args)],
                cwd="/",
                env=os.environ | {"BUILD": os.path.relpath(build, ROOT), "TMPDIR": str(tmp_path)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                process_group=0,
            )
        )
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert not list(tmp_path.glob("pollux-demo.*"))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_once_proves_the_disk_and_leaves_nothing_running(demo):
    port = free_port()
    process = demo("--once", "--port", port)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert re.search(r"verified: [1-9]\d* IOPS", output)
    assert not is_listening(port)


def test_it_serves_what_it_printed_until_ctrl_c(demo):
    process, output = demo("--port", free_port()), ""
    while "serving until" not in output:
        line = process.stdout.readline()
        assert line, output
        output += line
    address, port, nqn = re.search(
        r"nvme connect -t tcp -a (\S+) -s (\d+) -n (\S+)", output
    ).groups()
    with Controller(int(port), nqn, address=address) as controller:
        assert controller.namespaces() == [1]
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 0, output
    assert not is_listening(int(port))


def test_a_port_in_use_is_explained(demo):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = demo("--once", "--port", taken.getsockname()[1])
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 1
    assert "choose another with --port" in output


@pytest.mark.parametrize("args", [["--port", "70000"], ["--port"], ["nonsense"]])
def test_bad_arguments_are_named(demo, args):
    process = demo(*args)
    assert args[0] in process.communicate(timeout=60)[0]
    assert process.returncode == 1
