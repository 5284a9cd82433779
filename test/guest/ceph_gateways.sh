# shellcheck shell=bash
# In the guest: verifies a disk with two paths until the test has killed its gateways enough.

modprobe nvme-tcp
for port in $PORTS; do
	nvme connect -t tcp -a 10.0.2.2 -s "$port" -n "$NQN" --reconnect-delay=1 \
		--hostnqn=nqn.2016-06.org.example:host --hostid=0b0c7a52-36d1-4c7e-9d0a-5f6e7a8b9c0d
done
await test -b /dev/nvme0n1
await test -e /sys/block/nvme0c1n1
echo round-robin >/sys/class/nvme-subsystem/nvme-subsys0/iopolicy
record disks ls /dev/nvme*n*

# Each pass writes other data, so that a lost write cannot pass for the last pass's.
verify() {
	local pass=0
	until [[ -e $SHARE/enough ]]; do
		fio --name=verify --filename=/dev/nvme0n1 --direct=1 --ioengine=libaio --iodepth=16 \
			--rw=randwrite --bsrange=4k-32k --verify=crc32c --verify_fatal=1 \
			--verify_state_save=0 --verify_backlog=64 --randseed=$((++pass))
	done
}

host begin
record fio verify
record dmesg dmesg
dd if=/dev/nvme0n1 of="$SHARE/disk" bs=1M iflag=direct status=none
