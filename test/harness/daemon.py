"""Runs one of the daemons in a folder of its own, and checks how it ends."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from harness.rpc import RpcClient
from harness.util import DIE_WITH_PARENT, SANITIZER_ENV, free_port, wait_for

SANITIZER_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|runtime error:")
# Before each message that a new daemon receives, after it, and after its import.
TAKEOVER_STEPS = [
    *("hello", "plan", "built"),
    *("ready", "sessions", "mapped"),
    *("pausing", "state", "imported"),
]


class Daemon(RpcClient):
    """A running daemon; any attribute not defined here is an RPC method.

    `dir` is its working directory, and so where vhost sockets appear. `prefix` is a command that
    executes the daemon, such as `prlimit --nofile=64`.
    """

    def __init__(
        self,
        program: Path,
        *args: str | Path,
        huge: bool = False,
        prefix: Sequence[str | Path] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        # Not under pytest's tmp_path, which can be too long for a socket's name.
        self.dir = Path(tempfile.mkdtemp(prefix="pollux-"))
        super().__init__(self.dir / "rpc.sock")
        self.log_path = self.dir / "log"
        self.argv = [*DIE_WITH_PARENT, *prefix, program, "-r", self.socket_path]
        self.argv += ["--disable-cpumask-locks", *([] if huge else ["--no-huge"]), *args]
        self.env = {**SANITIZER_ENV, **(env or {})}
        self._process: subprocess.Popen[bytes] | None = None
        self._end_expected = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def process(self) -> subprocess.Popen[bytes]:
        assert self._process, "the daemon was never started"
        return self._process

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def log(self) -> str:
        """Everything that it has printed, over all its starts."""
        return self.log_path.read_text(errors="replace")

    def start(self, wait: bool = True) -> Self:
        """Starts it, or starts it again after `stop` or `kill`, and waits until it answers."""
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(
                self.argv,
                cwd=self.dir,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._end_expected = False
        if wait:
            wait_for(self._answers, "the daemon to answer", timeout=60)
        return self

    def start_successor(
        self, *args: str | Path, argv: Sequence[str | Path] = (), stop_at: str = ""
    ) -> subprocess.Popen[bytes]:
        """Starts another daemon with --takeover, and its own command line unless `argv` is given.

        With `stop_at`, the process stops itself at that step of the handover.
        """
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                [*(argv or self.argv), "--takeover", "--takeover-pause", "30", *args],
                cwd=self.dir,
                env={**self.env, "POLLUX_TAKEOVER_STOP_AT": stop_at},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def stop_successor_at(self, step: str) -> subprocess.Popen[bytes]:
        """Starts a takeover, and returns the new process once it has stopped at that step."""
        successor = self.start_successor(stop_at=step)
        state = os.waitid(os.P_PID, successor.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert state and state.si_code == os.CLD_STOPPED, self.log
        return successor

    def kill_successor_at(self, step: str) -> None:
        """Kills a new daemon at that step, and waits for this one to carry on."""
        successor = self.stop_successor_at(step)
        successor.kill()
        successor.wait()
        wait_for(self._answers, "the daemon to answer", timeout=60)

    def yield_to(self, successor: subprocess.Popen[bytes]) -> None:
        """Checks that it exits well, and stands for the successor from then on."""
        old = self.process
        wait_for(lambda: (old.poll(), successor.poll()) != (None, None), "a takeover", timeout=90)
        assert successor.poll() is None, f"exit status {successor.returncode}:\n{self.log}"
        self._process = successor
        assert old.returncode == 0, f"exit status {old.returncode}:\n{self.log}"
        wait_for(self._answers, "the daemon to answer", timeout=60)

    def take_over(self, *args: str | Path, argv: Sequence[str | Path] = ()) -> None:
        """Replaces the process with a new one, by --takeover."""
        self.yield_to(self.start_successor(*args, argv=argv))

    def refused_takeover(self, *args: str | Path, argv: Sequence[str | Path] = ()) -> str:
        """Tries a takeover that must fail, and returns what both daemons logged of it."""
        logged = len(self.log)
        successor = self.start_successor(*args, argv=argv)
        try:
            assert successor.wait(60) == 1, self.log
        finally:
            successor.kill()
        wait_for(self._answers, "the daemon to answer", timeout=60)
        return self.log[logged:]

    def _answers(self) -> bool:
        assert self.process.poll() is None, f"exit status {self.process.returncode}:\n{self.log}"
        try:
            return bool(self.call("spdk_get_version"))
        except (FileNotFoundError, ConnectionError):
            return False

    def wait(self, timeout: float = 60) -> int:
        """Waits for it to end by itself, and returns the status for the caller to check."""
        self._end_expected = True
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"still running after {timeout:g} s:\n{self.log}") from None

    def stop(self, signal_number: int = signal.SIGTERM) -> None:
        """Asks it to end, and checks that it ends well."""
        self.process.send_signal(signal_number)
        status = self.wait()
        assert status == 0, f"exit status {status}:\n{self.log}"

    def kill(self) -> None:
        self._end_expected = True
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        """Stops it if it should be running, checks its log and removes its folder."""
        try:
            if not self._end_expected:
                self.stop()
            if self._process:
                assert not SANITIZER_REPORT.search(self.log), self.log
        finally:
            shutil.rmtree(self.dir)

    def wait_for_log(self, pattern: str) -> None:
        wait_for(lambda: re.search(pattern, self.log), f"{pattern!r} in the log")

    def cpu_seconds(self) -> float:
        """The time that its present threads have spent on a CPU."""
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def resident_bytes(self) -> int:
        """Its memory in use, huge pages included."""
        rollup = Path(f"/proc/{self.pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"^(?:Rss|\w+_Hugetlb): +(\d+)", rollup, re.M)))

    def descriptors(self) -> int:
        """How many it has open, counted while it holds exactly one RPC connection of ours."""
        with self.connect() as connection, connection.makefile("rb") as replies:
            # A second round trip gives it time to see earlier connections close.
            for _ in range(2):
                connection.sendall(self._request("spdk_get_version", {}))
                replies.readline()
            return len(os.listdir(f"/proc/{self.pid}/fd")) - 1

    def resources(self) -> dict[str, int]:
        """Counts what a host that has come and gone must not leave behind."""
        methods = self.call("rpc_get_methods", current=True)
        counts = {}
        if "iobuf_get_stats" in methods:
            counts["buffer bytes"] = sum(m["in_use_bytes"] for m in self.call("iobuf_get_stats"))
        if "nvmf_get_subsystems" in methods:
            listed = self.call_each(
                ("nvmf_subsystem_get_controllers", {"nqn": subsystem["nqn"]})
                for subsystem in self.call("nvmf_get_subsystems")
            )
            counts["controllers"] = sum(map(len, listed))
        if "vhost_get_controllers" in methods:
            counts["sessions"] = sum(len(c["sessions"]) for c in self.call("vhost_get_controllers"))
        # Only root may look into a process that has read a key.
        if os.access(f"/proc/{self.pid}/fd", os.R_OK):
            counts["descriptors"] = min(self.descriptors(), self.descriptors())
        return counts

    @contextlib.contextmanager
    def no_leaks(self) -> Iterator[None]:
        """Checks that `resources` comes back to where it was when the block began."""
        before = self.resources()
        yield

        def grown() -> dict[str, tuple[int, int]]:
            return {k: (before[k], now) for k, now in self.resources().items() if now > before[k]}

        try:
            wait_for(lambda: not grown())
        except TimeoutError:
            raise AssertionError(f"leaked (before, after): {grown()}") from None

    def listen_tcp(self, nqn: str, address: str = "127.0.0.1", port: int | None = None) -> int:
        """Adds an NVMe/TCP listener to a subsystem, and returns its port."""
        port = port or free_port()
        family = "IPv6" if ":" in address else "IPv4"
        where = {"trtype": "TCP", "adrfam": family, "traddr": address, "trsvcid": str(port)}
        self.call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=where)
        return port

    def export_tcp(self, nqn: str, *bdevs: str, port: int | None = None, **transport: Any) -> int:
        """Serves bdevs to any host as namespaces 1, 2, ... of a new subsystem; returns the port.

        The first call creates the transport, with the options in `transport`.
        """
        if transport or not self.call("nvmf_get_transports"):
            self.call("nvmf_create_transport", trtype="TCP", **transport)
        self.call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True)
        for bdev in bdevs:
            self.call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": bdev})
        return self.listen_tcp(nqn, port=port)
