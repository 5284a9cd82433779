#!/usr/bin/env python3
"""Calls a Pollux daemon's methods from the command line. See docs/rpc.md, or run with --help."""

import sys

from pollux_rpc.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
