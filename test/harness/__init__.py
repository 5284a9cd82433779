"""What the integration and guest tests share. The fixtures are in test/conftest.py."""

from harness.daemon import Daemon
from harness.guest import Guest, GuestResult
from harness.rpc import RpcClient, RpcError
from harness.util import ROOT, free_port, unavailable, wait_for

__all__ = [
    "ROOT",
    "Daemon",
    "Guest",
    "GuestResult",
    "RpcClient",
    "RpcError",
    "free_port",
    "unavailable",
    "wait_for",
]
