"""What the experiments may use: daemons, cores, drives and addresses."""

import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Put before a command, so that it cannot outlive a run that is killed.
DIE_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")


class BenchError(Exception):
    """A measurement failed. The report says so, and the exit status is 1."""


class CannotRunError(Exception):
    """This machine, or these options, lack something. The report lists it as not repeated."""


@dataclass(frozen=True)
class Setup:
    build: Path
    daemons: dict[str, Path]  # a label, and the folder of its nvmf_tgt and vhost
    target_cores: list[int]
    load_cores: list[int]
    drives: list[str]
    address: str
    rdma_address: str | None
    initiator: list[str]  # a command that runs a shell command line on another machine
    use_host_kernel: bool
    use_kvm: bool
    seconds: float
    rounds: int
    is_quick: bool
    scratch: Path = field(compare=False)

    def sweep(self, *values: int) -> Sequence[int]:
        return sorted({values[0], values[-1]}) if self.is_quick else values

    def core_sweep(self, cores: list[int]) -> list[list[int]]:
        """The first 1, 2, 4, ... of them, and all."""
        counts = {1 << power for power in range(len(cores).bit_length())} | {len(cores)}
        return [cores[:count] for count in self.sweep(*sorted(counts))]

    def turns(self) -> Iterator[tuple[str, Path]]:
        """Each daemon in each round, so that a machine's drift falls on all alike."""
        for _ in range(self.rounds):
            yield from self.daemons.items()


def mask(cores: Sequence[int]) -> str:
    return hex(sum(1 << core for core in cores))


def run(*argv: object, stdin: str = "") -> str:
    words = [str(word) for word in argv]
    done = subprocess.run(
        [*DIE_WITH_PARENT, *words], input=stdin, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise BenchError(f"{shlex.join(words)[:300]}: {(done.stderr or done.stdout)[-1000:]}")
    return done.stdout
