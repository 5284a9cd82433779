"""Writes each fuzz target's first inputs into FOLDER/TARGET. The target says what its input is."""

import shutil
import sys
from pathlib import Path

import seeds_formats
import seeds_nvme
import seeds_vm


def main() -> None:
    folder = Path(sys.argv[1])
    for target, make in (seeds_nvme.TARGETS | seeds_vm.TARGETS | seeds_formats.TARGETS).items():
        shutil.rmtree(folder / target, ignore_errors=True)
        (folder / target).mkdir(parents=True)
        for number, seed in enumerate(make()):
            (folder / target / str(number)).write_bytes(seed)


if __name__ == "__main__":
    main()
