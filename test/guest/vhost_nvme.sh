# shellcheck shell=bash
# Linux drives two vfio-user controllers: "ram" by the vhost methods, and "file" by the nvmf ones.
modprobe -a nvme ext4 crc32c_generic

controller_with_serial() {
	local file
	file=$(grep -l "^$1 *$" /sys/class/nvme/nvme*/serial 2>/dev/null) && basename "${file%/serial}"
}
found() {
	local controller
	controller=$(controller_with_serial "$1") && namespace_device "$controller" "$2" 2>/dev/null
}
await found ram 1 >/dev/null
await found file 1 >/dev/null
ram_controller=$(controller_with_serial ram)
ram=$(found ram 1)
file=$(found file 1)

verify() {
	fio --output-format=json --ioengine=libaio --direct=1 --iodepth=32 --rw=randwrite \
		--bsrange=4k-1m --verify=crc32c --verify_state_save=0 --size="$FIO_MIB"m "$@"
}
every_queue() {
	verify --name=ram0 --filename="$ram" --cpus_allowed=0 \
		--name=ram1 --filename="$ram" --cpus_allowed=1 --offset="$FIO_MIB"m \
		--name=file --filename="$file"
}
file_system() {
	mkfs.ext4 -q "$file"
	mkdir /tmp/mnt
	mount "$file" /tmp/mnt
	cp /usr/bin/bash /tmp/mnt/kept
	fstrim /tmp/mnt
	umount /tmp/mnt
	fsck.ext4 -fn "$file"
	mount -o ro "$file" /tmp/mnt
	cmp /usr/bin/bash /tmp/mnt/kept
	umount /tmp/mnt
}
add_and_resize() {
	local added
	host add_namespace
	await found ram 2 >/dev/null
	added=$(found ram 2)
	host grow
	await grep -qx $((128 * 2048)) "/sys/block/${added#/dev/}/size"
	dd if="$added" of=/dev/null bs=1M skip=127 iflag=direct
}
driver_log() {
	dmesg | grep nvme
}
# under_load COMMAND...: runs it while fio verifies, and the disk is slow enough to have commands.
under_load() {
	rm -f /tmp/stop /tmp/figures
	until [[ -e /tmp/stop ]]; do
		verify --name=ram --filename="$ram" --size=4m --bsrange=4k-16k >/tmp/figures
	done &
	host slow_down
	"$@"
	touch /tmp/stop
	host speed_up
	wait $!
	cat /tmp/figures
}
reset_both_ways() {
	nvme reset "/dev/$ram_controller"
	host await_io
	echo 1 >"/sys/class/nvme/$ram_controller/device/reset"
}
# Without MSI the driver falls back on the pin.
pin() {
	local address
	address=$(<"/sys/class/nvme/$ram_controller/address")
	echo "$address" >/sys/bus/pci/drivers/nvme/unbind
	echo 0 >"/sys/bus/pci/devices/$address/msi_bus"
	echo "$address" >/sys/bus/pci/drivers/nvme/bind
	await found ram 1 >/dev/null
	dd if=/usr/bin/bash of="$(found ram 1)" bs=64k count=16 oflag=direct status=none
	dd if="$(found ram 1)" bs=64k count=16 iflag=direct status=none | cmp -n 1048576 - /usr/bin/bash
	grep "$(controller_with_serial ram)q" /proc/interrupts
}

cd /tmp || exit
record controller nvme id-ctrl "/dev/$ram_controller" -o json
record namespace nvme id-ns "$ram" -o json
host look
record fio every_queue
host look
record interrupts grep "${ram_controller}q" /proc/interrupts
record health nvme smart-log "/dev/$ram_controller" -o json
record firmware nvme fw-log "/dev/$ram_controller" -o json
record errors nvme error-log "/dev/$ram_controller" -e 1 -o json
record file_system file_system
record add_and_resize add_and_resize
record log_before_takeover driver_log
record takeover under_load host take_over
record log_after_takeover driver_log
record reset under_load reset_both_ways
record log_before_pin dmesg
record pin pin
record log dmesg
verify --name=killed --filename="$(found ram 1)" --bsrange=4k-4k --loops=1000 &
host kill
