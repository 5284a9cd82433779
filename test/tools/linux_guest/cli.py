"""Run a command as root in a throw-away Debian-kernel guest under QEMU.

The guest sees the host's root filesystem read-only, so the host's programs run in
it (and are cached: use --share for files that change). /tmp, /run, /var/tmp and
/dev/shm are tmpfs. There is no udev: modprobe what you need. One COMMAND word is a
bash command line, '-' reads a script from stdin, several are a program's argv.

With --port or --loopback the guest reaches the host's 127.0.0.1 at 10.0.2.2. It
never reaches anything else.

Exit status: the command's; 124 on timeout; 125 if the guest failed or died.
The kernel is unpacked (never installed) on first use into ~/.cache/pollux.

  guest --port 4420 'modprobe nvme-tcp; nvme discover -t tcp -a 10.0.2.2 -s 4420'
  guest --memfd -q '-chardev socket,id=c,path=vhost.0' \\
        -q '-device vhost-user-blk-pci,chardev=c' 'modprobe virtio_blk; lsblk'
"""

import argparse
import functools
import itertools
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from linux_guest import initramfs, qemu
from linux_guest.kernel import DEFAULT_PACKAGES, Kernel
from linux_guest.programs import GuestError


def directory(path: str) -> str:
    if not os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{path} is not a directory")
    return os.path.realpath(path)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="guest", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    one = parser.add_argument
    many = functools.partial(one, action="append", default=[])
    switch = functools.partial(one, action="store_true")
    one("-t", "--timeout", type=float, default=120, help="seconds allowed, boot included (120)")
    one("-m", "--memory", type=int, default=1024, metavar="MIB", help="guest memory (1024)")
    one("-c", "--cpus", type=int, default=1, metavar="N", help="guest CPUs (1)")
    many("-e", "--env", metavar="K=V", help="set a variable; only PATH is inherited")
    many("--share", type=directory, metavar="DIR", help="show DIR writable, and never cache it")
    many("--share-ro", type=directory, metavar="DIR", help="show DIR even if it is under a tmpfs")
    many("-p", "--port", type=int, help="let the guest reach this TCP port of the host's loopback")
    switch("--loopback", help="let it reach all of lo, in a network namespace with no other link")
    switch("--iommu", help="add an Intel IOMMU, for vfio-pci")
    switch("--memfd", help="share the guest's memory, for vhost-user and vfio-user")
    many("-q", "--qemu-args", metavar="'ARGS'", help="more QEMU arguments, split as a shell would")
    one("--qemu", default="qemu-system-x86_64", metavar="PATH", help="the QEMU to run")
    one("--accel", default="tcg", help="QEMU's accelerator (tcg)")
    one("--kernel", help=f"the kernel's metapackage ({', else '.join(DEFAULT_PACKAGES)})")
    one("--append", default="", metavar="'ARGS'", help="more kernel command line")
    one("--console", metavar="FILE", help="keep the kernel's console output")
    switch("--download", help="only fetch the kernel")
    switch("-v", "--verbose", help="print the QEMU command line")
    one("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    return parser


def parse_options() -> argparse.Namespace:
    parser = make_parser()
    # A leading space keeps argparse from reading the value of -q as an option of ours.
    options = parser.parse_args(
        [
            " " + word if previous in ("-q", "--qemu-args") else word
            for previous, word in itertools.pairwise(sys.argv)
        ]
    )
    words = sys.argv[len(sys.argv) - len(options.command) :]
    words = words[1:] if words[:1] == ["--"] else words
    if not words and not options.download:
        parser.error("a command is required")
    options.command = [sys.stdin.read()] if words == ["-"] else words
    return options


def boot(options: argparse.Namespace, kernel: Kernel) -> int:
    with tempfile.TemporaryDirectory(prefix="guest-") as name:
        folder = Path(name)
        options.console = options.console or folder / "console"
        argv = qemu.command(options, kernel, folder)
        (folder / "initramfs").write_bytes(initramfs.build(options, kernel))
        if options.verbose:
            print(shlex.join(argv), file=sys.stderr)
        return qemu.run(argv, options, folder)


def main() -> int:
    options = parse_options()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        kernel = Kernel(options.kernel)
        return 0 if options.download else boot(options, kernel)
    except GuestError as error:
        print(f"guest: {error}", file=sys.stderr)
        return qemu.GUEST_FAILED
    except BrokenPipeError:
        # Python would complain again on flushing at exit.
        os._exit(128 + signal.SIGPIPE)
