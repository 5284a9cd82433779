#!/usr/bin/env python3
"""Repeats the experiments of SPDK's published reports. See docs/bench.md, or run with --help."""

import sys

from pollux_bench.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
