# shellcheck shell=bash
# The guest's side of test_nvme_tcp.py, which sets PORT, SMALL_PORT, NQN, HOST_ID and IO_MIB.

identity=(--hostnqn "nqn.2014-08.org.nvmexpress:uuid:$HOST_ID" --hostid "$HOST_ID")

# fabrics COMMAND PORT [FLAG]...
fabrics() {
	nvme "$1" -t tcp -a 10.0.2.2 -s "$2" "${identity[@]}" "${@:3}"
}

has_sectors() {
	[[ $(</sys/block/"$1"/size) == "$2" ]]
}

is_live() {
	[[ $(</sys/class/nvme/"$1"/state) == live ]]
}

# verify NAME=DEVICE...: writes at random in blocks of many sizes, and reads it all back.
verify() {
	local job jobs=()
	for job; do
		jobs+=("--name=${job%=*}" "--filename=${job#*=}")
	done
	fio --output-format=json --ioengine=libaio --direct=1 --iodepth=64 --rw=randwrite \
		--bssplit=4k/50:8k/20:32k/20:128k/7:512k/3 --size="${IO_MIB}m" --verify=crc32c \
		--verify_fatal=1 --verify_state_save=0 --thread "${jobs[@]}"
}

use_ext4() {
	modprobe -a crc32c_generic ext4
	mkfs.ext4 -q "$file_disk"
	mkdir /tmp/mnt
	mount "$file_disk" /tmp/mnt
	cp -r "$SHARE/files" /tmp/mnt
	head -c 4M /dev/zero | tr '\0' x >/tmp/mnt/deleted
	sync
	rm /tmp/mnt/deleted
	sync
	fstrim /tmp/mnt
	umount /tmp/mnt
	mount -o ro "$file_disk" /tmp/mnt
	diff -r "$SHARE/files" /tmp/mnt/files
	umount /tmp/mnt
}

use_data_commands() {
	local first_block=("$ram_disk" --start-block=0 --block-count=0 --data-size=512)
	nvme write "${first_block[@]}" --data="$SHARE/files/0" --force-unit-access
	nvme compare "${first_block[@]}" --data="$SHARE/files/0"
	nvme flush "$ram_disk"
	nvme write-zeroes "$ram_disk" --start-block=0 --block-count=0
	nvme read "${first_block[@]}" --data=/tmp/block
	cmp -n 512 /tmp/block /dev/zero
	nvme dsm "$ram_disk" --ad --slbs=0,64 --blocks=8,8
}

# under_io COMMAND...: runs it while the RAM disk is written and read back, again and again.
under_io() {
	rm -f /tmp/stop /tmp/started
	until [[ -e /tmp/stop ]]; do
		for file in "$SHARE"/files/[12]; do
			dd if="$file" of="$ram_disk" bs=64k oflag=direct status=none
			dd if="$ram_disk" bs=64k count=4 iflag=direct status=none | cmp - "$file"
			: >/tmp/started
		done
	done &
	await test -e /tmp/started
	"$@"
	: >/tmp/stop
	wait $!
}

reset_controller() {
	nvme reset /dev/nvme0
	await is_live nvme0
}

add_namespace() {
	host add
	await test -b /dev/nvme0n3
	dd if=/dev/nvme0n3 bs=4k count=1 iflag=direct status=none | head -c 5
}

resize_namespace() {
	host resize
	await has_sectors nvme0n3 $((16 * 2048))
	dd if=/dev/nvme0n3 bs=4k skip=4095 iflag=direct status=none | head -c 4
}

remove_namespace() {
	host remove
	await test ! -e /dev/nvme0n3
}

modprobe nvme-tcp
record discover fabrics discover "$PORT" --hdr-digest --data-digest -o json
fabrics connect "$PORT" -n "$NQN:plain" --reconnect-delay=1
fabrics connect "$PORT" -n "$NQN:digests" --hdr-digest --data-digest
fabrics connect "$SMALL_PORT" -n "$NQN:small"
for device in nvme0n1 nvme0n2 nvme1n1 nvme2n1; do
	await test -b /dev/$device
done
ram_disk=$(namespace_device nvme0 1) file_disk=$(namespace_device nvme0 2)

for command in id-ctrl list-ns list-ctrl smart-log error-log fw-log; do
	record $command nvme $command /dev/nvme0 -o json
done
record effects-log nvme effects-log /dev/nvme0 --csi=0
record id-ns nvme id-ns "$file_disk" -o json
record uuid cat "/sys/block/${ram_disk#/dev/}/uuid"
record small-queue cat /sys/class/nvme/nvme2/sqsize
nvme set-feature /dev/nvme0 -f 6 -v 0
record cache-off nvme get-feature /dev/nvme0 -f 6
nvme set-feature /dev/nvme0 -f 6 -v 1
record cache-on nvme get-feature /dev/nvme0 -f 6
host inspect

record fio verify plain="$ram_disk" digests=/dev/nvme1n1 small=/dev/nvme2n1
record ext4 use_ext4
record commands use_data_commands
record add under_io add_namespace
record resize under_io resize_namespace
record remove under_io remove_namespace
# Linux reports a reset and a lost connection, so those come after this.
record complaints dmesg --level=warn,err,crit
record reset under_io reset_controller
record reconnect under_io host drop
record disconnect nvme disconnect-all
