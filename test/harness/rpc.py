"""A JSON-RPC client that shares no code with scripts/rpc.py."""

import functools
import itertools
import json
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


class RpcError(Exception):
    """An error reply. `data` is empty when the reply has none."""

    def __init__(self, method: str, error: dict[str, Any]) -> None:
        self.code: int = error["code"]
        self.message: str = error["message"]
        self.data: dict[str, Any] = error.get("data", {})
        super().__init__(f"{method}: {self.code} {self.message} {self.data}")


class RpcClient:
    """`client.bdev_get_bdevs(name="x")` calls that method.

    Each call has its own connection, so threads may share a client.
    """

    def __init__(self, socket_path: Path, timeout: float = 60) -> None:
        self.socket_path = socket_path
        self.timeout = timeout
        self._ids = itertools.count(1)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self.call, method)

    def connect(self) -> socket.socket:
        """Opens a raw connection to the RPC socket."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(self.socket_path))
        except OSError:
            connection.close()
            raise
        connection.settimeout(self.timeout)
        return connection

    def call(self, method: str, /, **params: Any) -> Any:
        return self._result(method, self._exchange(self._request(method, params)))

    def call_each(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> list[Any]:
        """Makes the calls one after another on one connection, and returns their results."""
        results = []
        with self.connect() as connection, connection.makefile("rb") as replies:
            for method, params in calls:
                connection.sendall(self._request(method, params))
                results.append(self._result(method, replies.readline()))
        return results

    def refused(self, method: str, /, **params: Any) -> RpcError:
        """Makes a call that must fail, and returns its error."""
        try:
            result = self.call(method, **params)
        except RpcError as error:
            return error
        raise AssertionError(f"{method}({params}) should have failed, but gave {result!r}")

    def _request(self, method: str, params: dict[str, Any]) -> bytes:
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method}
        return json.dumps(request | ({"params": params} if params else {})).encode()

    def _exchange(self, request: bytes) -> bytes:
        with self.connect() as connection, connection.makefile("rb") as replies:
            connection.sendall(request)
            return replies.readline()

    @staticmethod
    def _result(method: str, line: bytes) -> Any:
        if not line:
            raise ConnectionError(f"{method}: the daemon closed the connection without a reply")
        reply = json.loads(line)
        if "error" in reply:
            raise RpcError(method, reply["error"])
        return reply["result"]
