"""QEMU's machine protocol."""

import json
from typing import Any, TextIO


class Monitor:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.execute("qmp_capabilities")

    def execute(self, command: str, /, **arguments: Any) -> Any:
        request = {"execute": command, "arguments": arguments}
        print(json.dumps(request), file=self.stream, flush=True)
        reply = next(r for r in map(json.loads, self.stream) if r.keys() & {"return", "error"})
        assert "return" in reply, reply
        return reply["return"]
