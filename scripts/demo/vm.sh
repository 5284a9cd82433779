# shellcheck shell=bash disable=SC2154
# boot a Linux guest with a vhost-blk and a vhost-scsi disk, and check a file system on each

pkgdep_options+=(--guest)

# shellcheck disable=SC2016  # the guest expands these
guest_script='
set -e
modprobe -a virtio_blk virtio_scsi sd_mod ext4 crc32c_generic
mkdir /tmp/disk
for disk in /dev/vda /dev/sda; do
	until [[ -b $disk ]]; do sleep 0.1; done
	mkfs.ext4 -q $disk
	mount $disk /tmp/disk
	cp /usr/bin/bash /tmp/disk
	umount /tmp/disk
	mount $disk /tmp/disk
	cmp /usr/bin/bash /tmp/disk/bash
	umount /tmp/disk
	echo "    guest: made ext4 on $disk, wrote a file and read it back"
done'

run_demo() {
	local blk="-chardev socket,id=blk,path=$work/vhost.0 -device vhost-user-blk-pci,chardev=blk"
	local scsi="-chardev socket,id=scsi,path=$work/vhost.1 -device vhost-user-scsi-pci,chardev=scsi"
	local accel=tcg
	# Some virtual machines have a /dev/kvm of another kind, which cannot boot an ordinary guest.
	[[ -w /dev/kvm && (-d /sys/module/kvm_intel || -d /sys/module/kvm_amd) ]] && accel=kvm
	accel=${ACCEL:-$accel}

	say "starting vhost with a RAM disk of 128 MiB, in two parts"
	start_daemon vhost -S "$work"
	step bdev_malloc_create -b Malloc0 128 512
	step bdev_split_create Malloc0 2
	step vhost_create_blk_controller vhost.0 Malloc0p0
	step vhost_create_scsi_controller vhost.1
	step vhost_scsi_controller_add_target vhost.1 0 Malloc0p1

	say "booting Linux in QEMU ($accel)"
	test/tools/guest --accel "$accel" --memory 512 --memfd --timeout 300 -q "$blk" -q "$scsi" "$guest_script" ||
		die "the guest could not use its disks"

	say "to give the disks to a VM of your own while they are served, add to QEMU's command line:"
	echo "    -m 1G -object memory-backend-memfd,id=ram,size=1G,share=on -machine memory-backend=ram"
	echo "    $blk"
	echo "    $scsi"
}
