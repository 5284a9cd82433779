"""The experiments of the vhost report. A VM here is a front end without a guest."""

from functools import partial

from . import loads
from .results import Plot, Results
from .setup import Setup
from .target import Target, running

MOST_VMS, LIMIT_IOPS = 96, 20000
WORK = loads.READ._replace(depth=32)


def sweep_vms(
    setup: Setup, results: Results, target: Target, protocol: str, label: str, cores: int
) -> None:
    disks = target.disks(MOST_VMS)
    sockets = [target.serve_vhost(protocol, disk) for disk in disks]
    series = f"{label}, {cores} core{'s' * (cores > 1)}"
    for limit in (0, LIMIT_IOPS):
        for disk in disks if limit else ():
            target.call("bdev_set_qos_limit", name=disk, rw_ios_per_sec=limit)
        plot = Plot(f"vhost-{protocol}" + (", 20,000 IOPS each" if limit else ""), "VMs", "IOPS")
        for count in setup.sweep(1, 4, 12, 24, 48, MOST_VMS):
            load = partial(loads.vms, setup, protocol, sockets[:count], WORK)
            iops, used = loads.with_cores_used(target, load)
            results.add(plot, series, count, iops)
            results.add(plot._replace(y_label="cores used"), series, count, used)


def vhost(setup: Setup, results: Results) -> None:
    """1 to 96 VMs, each reading 4 KiB at depth 32 from its own part of the drives."""
    for protocol in ("scsi",) if setup.is_quick else ("scsi", "blk"):
        for cores in setup.core_sweep(setup.target_cores):
            for label, folder in setup.turns():
                with running(setup, folder / "vhost", cores) as target:
                    sweep_vms(setup, results, target, protocol, label, len(cores))
