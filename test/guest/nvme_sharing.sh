# shellcheck shell=bash
# The guest's side of test_nvme_sharing.py, which sets PORTS, NQN, NAMESPACES and TABLE.

read -r port other_port <<<"$PORTS"

host_id=00000000-0000-4000-8000-00000000000

# join HOST PORT SUBSYSTEM: HOST is a digit. nvme-cli would not connect a second host to one address.
join() {
	local identity=hostnqn=$NQN:host$1,hostid=$host_id$1
	echo -n "transport=tcp,traddr=10.0.2.2,trsvcid=$2,nqn=$NQN:$3,$identity" >/dev/nvme-fabrics
}

# disk_of CONTROLLER NSID: the multipath device, once there is one.
disk_of() {
	local path
	path=$(grep -lx "$2" /sys/class/nvme/"$1"/nvme*n*/nsid 2>/dev/null) || return
	path=$(basename "${path%/nsid}")
	disk=/dev/${path%c*}n${path##*n}
	[[ -b $disk ]]
}

states_are() {
	[[ $(cat /sys/class/nvme/nvme[01]/nvme*n*/ana_state | xargs) == "$*" ]]
}

# path_count CONTROLLER: the reads and writes that it has completed.
path_count() {
	awk '{ print $1 + $5 }' /sys/class/nvme/"$1"/nvme*n*/stat
}

has_passed() {
	(($(path_count "$1") > $2))
}

await_traffic() {
	await has_passed "$1" $(($(path_count "$1") + 200))
}

follow_ana() {
	fio --output-format=json --output=/tmp/fio.json --name=ana --filename="$disk" --direct=1 \
		--ioengine=libaio --iodepth=16 --rw=randwrite --bssplit=4k/80:64k/20 --size=4m \
		--loops=100000 --verify=crc32c --verify_fatal=1 --verify_backlog=32 \
		--verify_state_save=0 --thread >/dev/null &
	await_traffic nvme0
	host use_second
	await states_are inaccessible optimized
	await_traffic nvme1
	host use_first
	await states_are optimized inaccessible
	await_traffic nvme0
	kill -INT $!
	wait $! || true
	sed -n '/^{/,$p' /tmp/fio.json
}

fence() {
	nvme resv-acquire /dev/nvme2 -n 1 --crkey=1 --rtype=1 >/dev/null
	nvme resv-acquire /dev/nvme3 -n 1 --crkey=2 --prkey=1 --rtype=2 --racqa=2 >/dev/null
	nvme resv-report /dev/nvme4 -n 1 --eds -o json
}

has_disks() {
	local paths=(/sys/class/nvme/"$1"/nvme*n*)
	((${#paths[@]} >= $2))
}

read_late_disk() {
	local count
	# In steps, so that each has the whole of a wait's deadline.
	for count in $(seq 20 20 "$NAMESPACES") "$NAMESPACES"; do
		await has_disks nvme5 "$count"
	done
	host "$1"
	await disk_of nvme5 "$2"
	dd if="$disk" bs=512 count=1 iflag=direct status=none | wc -c
}

modprobe nvme-tcp
join 1 "$port" paths
join 1 "$other_port" paths
await disk_of nvme0 1
await states_are optimized inaccessible
record ana follow_ana
record ana_log nvme ana-log /dev/nvme1 -o json

for number in 1 2 3; do
	join $number "$port" fenced
	await disk_of nvme$((number + 1)) 1
done
nvme resv-register /dev/nvme2 -n 1 --nrkey=1
nvme resv-register /dev/nvme3 -n 1 --nrkey=2
record table python3 -SI "$TABLE" /dev/nvme{2,3,4}
record fence fence
record fenced_read nvme io-passthru /dev/nvme2 -n 1 --opcode=2 --data-len=512 --read
record notice nvme resv-notif-log /dev/nvme2 -o json

join 1 "$port" many
record added read_late_disk add $((NAMESPACES + 2))
NAMESPACES=$((NAMESPACES + 1))
record unmasked read_late_disk unmask "$NAMESPACES"
record discover nvme discover -t tcp -a 10.0.2.2 -s "$port" -q "$NQN:host4" -I "${host_id}4" -o json
record kernel_log dmesg --level=err,crit,alert,emerg
