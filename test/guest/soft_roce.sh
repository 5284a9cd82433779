# shellcheck shell=bash
# Prepares a guest for soft_roce.py.
modprobe nvme-core multipath=0
modprobe dummy numdummies=0
modprobe -a rdma_rxe rdma_ucm nvme-rdma nvme-tcp configfs nvmet-rdma brd
mount -t configfs none /sys/kernel/config
ulimit -l unlimited
