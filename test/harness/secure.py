"""A host with keys, and a target that gives each test a subsystem of its own."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from harness import dhchap, tls
from harness import nvme_command as nvme
from harness.daemon import Daemon
from harness.dhchap import Secret
from harness.nvme_command import Command, Completion
from harness.nvme_tcp import Controller, Queue
from harness.tcp_target import BLOCK_BYTES, DISK_BLOCKS
from harness.util import free_port, wait_for

_numbers = itertools.count()


def write_key(folder: Path, text: str, mode: int = 0o600) -> Path:
    path = folder / f"key{next(_numbers)}"
    path.write_text(text + "\n")
    path.chmod(mode)
    return path


def add_keys(daemon: Daemon, **secrets: Secret | None) -> dict[str, str]:
    """Gives the same parameters (psk, dhchap_key, dhchap_ctrlr_key) with the names of new keys."""
    names = {}
    for field, secret in secrets.items():
        if secret:
            path = write_key(daemon.dir, secret.text(tls.PREFIX if field == "psk" else "DHHC-1"))
            daemon.keyring_file_add_key(name=path.name, path=str(path))
            names[field] = path.name
    return names


def check_logged(
    daemon: Daemon, pattern: str, error: type[Exception], action: Callable[[], Any]
) -> None:
    """The action must raise `error`. It is repeated, since the log limits lines of one kind."""
    start = len(daemon.log)

    def is_logged() -> bool:
        try:
            action()
        except error:
            return bool(re.search(pattern, daemon.log[start:]))
        raise AssertionError(f"no {error.__name__} was raised")

    wait_for(is_logged, f"{pattern!r} in the log")


class Subsystem:
    """It has a RAM disk and allows one host. With a `psk`, its listener is a secure channel."""

    def __init__(self, daemon: Daemon, port: int = 0, **secrets: Secret | None) -> None:
        name = f"secure{next(_numbers)}"
        self.daemon, self.nqn, self.port = (
            daemon,
            f"nqn.2016-06.io.spdk:{name}",
            port or free_port(),
        )
        self.keys = add_keys(daemon, **secrets)
        self.address = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": str(self.port)}
        if not daemon.nvmf_get_transports():
            daemon.nvmf_create_transport(trtype="TCP")
        daemon.bdev_malloc_create(name=name, num_blocks=DISK_BLOCKS // 4, block_size=BLOCK_BYTES)
        daemon.nvmf_create_subsystem(nqn=self.nqn)
        daemon.nvmf_subsystem_add_ns(nqn=self.nqn, namespace={"bdev_name": name})
        daemon.nvmf_subsystem_add_host(nqn=self.nqn, host=nvme.HOST_NQN, **self.keys)
        daemon.nvmf_subsystem_add_listener(
            nqn=self.nqn, listen_address=self.address, secure_channel="psk" in self.keys
        )

    def set_keys(self, **secrets: Secret | None) -> None:
        names = add_keys(self.daemon, **secrets)
        self.daemon.nvmf_subsystem_set_keys(nqn=self.nqn, host=nvme.HOST_NQN, **names)

    def queues(self) -> Any:
        return self.daemon.nvmf_subsystem_get_qpairs(nqn=self.nqn)

    def connect(
        self, host: dhchap.Host | None = None, psk: tls.Psk | None = None, **options: Any
    ) -> "SecureController":
        return SecureController(self.port, self.nqn, host, psk, **options)


class SecureQueue(Queue):
    """Authenticates when a Connect asks it to, if it has a `host`."""

    host: dhchap.Host | None = None
    subnqn = ""
    connect_result = 0

    @property
    def channel(self) -> tls.TlsSocket:
        return cast("tls.TlsSocket", self.socket)

    def start_tls(self, psk: tls.Psk, groups: str = "") -> None:
        self.socket = cast("Any", tls.TlsSocket(self.socket, psk, groups=groups))
        self.channel.handshake()

    def transaction(self, host: dhchap.Host) -> dhchap.Transaction:
        return dhchap.Transaction(self, host, self.subnqn)

    def check(self, command: Command) -> Completion:
        completion = super().check(command)
        if (command.opcode, command.nsid) == (nvme.FABRICS, 1):
            self.connect_result = completion.result
            if self.host and completion.result & dhchap.ASKS_FOR_AUTH:
                self.transaction(self.host).run()
        return completion


class SecureController(Controller):
    def __init__(
        self, port: int, nqn: str, host: dhchap.Host | None, psk: tls.Psk | None, **options: Any
    ) -> None:
        self.host, self.psk = host, psk
        super().__init__(port, nqn, **options)

    def open_queue(self, **options: Any) -> SecureQueue:
        queue = SecureQueue(self.port, self.address, **options)
        self.queues.append(queue)
        queue.host, queue.subnqn = self.host, self.nqn
        if self.psk:
            queue.start_tls(self.psk)
        return queue.initialize(*self.negotiation)
