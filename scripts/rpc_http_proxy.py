#!/usr/bin/env python3
"""Relays JSON-RPC from HTTP to a daemon's socket. See docs/rpc.md, or run with --help."""

import sys

from pollux_rpc.proxy import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
