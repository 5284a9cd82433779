"""Options and fixtures for every pytest suite. docs/testing.md shows how to use them."""

import contextlib
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import ROOT, Daemon, Guest  # noqa: E402
from harness.tcp_target import TcpTarget, two_cores  # noqa: E402
from harness.util import UNAVAILABLE  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--build",
        default=os.environ.get("POLLUX_BUILD", ROOT / "build"),
        help="the build folder to test ($POLLUX_BUILD, or build)",
    )
    parser.addoption("--full", action="store_true", help="run the tests at their full size")
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="fail a test that skips, unless the machine lacks hardware or a privilege for it",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def fail_if_skipped(config, report):
    if config.getoption("no_skips") and report.skipped and UNAVAILABLE not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"not allowed to skip or be expected to fail: {report.longrepr}"
        vars(report).pop("wasxfail", None)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    fail_if_skipped(item.config, (yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    fail_if_skipped(collector.config, (yield).get_result())


@pytest.fixture(scope="session")
def build(pytestconfig):
    """The build folder under test."""
    return Path(pytestconfig.getoption("build")).resolve()


@pytest.fixture(scope="session")
def sanitized(build):
    """Whether that build has a sanitizer."""
    return "CONFIG_SANITIZERS := \n" not in (build / "config.mk").read_text()


@pytest.fixture(scope="session")
def size(pytestconfig):
    """`size(10, 1000)` is 10, or 1000 under --full."""
    return lambda small, full: full if pytestconfig.getoption("full") else small


def daemon_starter(build):
    with contextlib.ExitStack() as stack:

        def start(program, *args, wait=True, **options):
            daemon = stack.enter_context(Daemon(build / "bin" / program, *args, **options))
            stack.callback(lambda: print(f"--- log of {program}\n{daemon.log[-8000:]}"))
            return daemon.start(wait)

        yield start


@pytest.fixture
def start_daemon(build):
    """`start_daemon("nvmf_tgt", "-m", "0x3")` gives a Daemon, which must end well with the test."""
    yield from daemon_starter(build)


@pytest.fixture(scope="module")
def start_module_daemon(build):
    """The same, for a daemon that a file's tests share."""
    yield from daemon_starter(build)


@pytest.fixture
def nvmf_tgt(start_daemon):
    return start_daemon("nvmf_tgt")


@pytest.fixture
def vhost(start_daemon):
    return start_daemon("vhost")


@pytest.fixture
def pollux_tgt(start_daemon):
    return start_daemon("pollux_tgt")


@pytest.fixture(scope="module")
def module_tcp_target(start_module_daemon):
    return TcpTarget(start_module_daemon("nvmf_tgt", *two_cores()))


@pytest.fixture
def tcp_target(module_tcp_target):
    """The file's one TcpTarget. A test must leak nothing in it, and harm no other host."""
    with module_tcp_target.unharmed():
        yield module_tcp_target


@pytest.fixture(scope="module")
def guest(tmp_path_factory, build):
    """`guest.run(script)` boots Linux. One boot can serve a file, through a module fixture."""
    return Guest(tmp_path_factory.mktemp("guest"), build)
