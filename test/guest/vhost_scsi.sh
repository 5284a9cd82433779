# shellcheck shell=bash
# What test_vhost_scsi.py runs in its guest. Controller a has a RAM disk as target 0 and a file as
# target 1; controller b, a second initiator, has the same RAM disk.
modprobe -a virtio_scsi sd_mod ext4 crc32c_generic

# disk SLOT TARGET: prints the device of a target of the controller in that PCI slot.
disk() {
	local found=(/sys/bus/pci/devices/0000:00:"$1".0/virtio*/host*/target*/*:0:"$2":0/block/*)
	[[ -b /dev/${found[0]##*/} ]] && echo "/dev/${found[0]##*/}"
}

is_gone() { ! disk "$@" >/dev/null; }
has_bytes() { [[ $(blockdev --getsize64 "$1") == "$2" ]]; }

ram=$(await disk 10 0)
file=$(await disk 10 1)
twin=$(await disk 11 0)

record inquiry sg_inq --descriptors "$ram"
record pages sg_vpd --all "$ram"
record missing_page sg_inq --vpd --page=0xc7 --force --hex --verbose "$ram"
record luns sg_luns "$ram"
record capacity_10 sg_readcap "$ram"
record capacity_16 sg_readcap --long "$file"
record modes_6 sg_modes --six --all "$file"
record modes_10 sg_modes --llbaa --all "$file"
record opcodes sg_opcodes "$ram"
record sense sg_requests "$ram"
record linux_view grep . /sys/block/"${file##*/}"/{queue/{fua,rotational,write_cache},device/scsi_disk/*/provisioning_mode}

# reads_as FIRST COUNT FILE: compares blocks of the RAM disk with the start of a file.
reads_as() {
	cmp -n $(($2 * 512)) "$3" <(dd if="$ram" iflag=direct bs=512 skip="$1" count="$2" status=none)
}

transfers() {
	local bytes fua
	for bytes in 6 10 12 16; do
		fua=$((bytes > 6 ? 3 : 0))
		head -c 8192 /dev/urandom >/tmp/sent
		sg_dd if=/tmp/sent of="$ram" blk_sgio=1 cdbsz=$bytes fua=$fua bs=512 seek=$bytes count=16
		sg_dd if="$ram" of=/tmp/got blk_sgio=1 cdbsz=$bytes fua=$fua bs=512 skip=$bytes count=16
		cmp /tmp/sent /tmp/got
	done
	reads_as 16 16 /tmp/sent
	sg_verify --lba=16 --count=16 --ndo=8192 --in=/tmp/sent "$ram"
	sg_sync "$file"
	sg_sync --16 "$file"
}
record transfers transfers
record miscompare sg_verify --lba=17 --count=16 --ndo=8192 --in=/tmp/sent "$ram"
record past_end sg_raw -r 512 "$ram" 28 00 ff ff ff ff 00 00 01 00

fills() {
	head -c 65536 /dev/zero | tr '\0' x >/tmp/pattern
	sg_write_same --10 --in=/tmp/pattern --xferlen=512 --lba=100 --num=100 "$ram"
	reads_as 100 100 /tmp/pattern
	sg_write_same --16 --unmap --lba=100 --num=8 "$ram"
	sg_unmap --force --lba=108,112 --num=4,8 "$ram"
	reads_as 100 20 /dev/zero
	reads_as 120 80 /tmp/pattern
}
record fills fills

read_one() { sg_raw -r 512 -o /dev/null "$1" 28 00 00 00 00 00 00 00 01 00; }
write_one() { sg_raw -s 512 -i /dev/zero "$1" 2a 00 00 00 00 00 00 00 01 00; }
persist() { sg_persist --no-inquiry "$@"; }

record reserve sg_raw "$ram" 16 00 00 00 00 00
record read_reserved read_one "$twin"
record release sg_raw "$ram" 57 00 00 00 00 00 00 00 00 00
record read_released read_one "$twin"

persist --out --register --param-sark=a "$ram"
persist --out --register-ignore --param-aptpl --param-sark=b "$twin"
persist --out --reserve --param-rk=a --prout-type=1 "$ram"
record capabilities persist --report-capabilities "$twin"
record full_status persist --read-full-status "$twin"
record write_excluded write_one "$twin"
record preempt persist --out --preempt-abort --param-rk=b --param-sark=a --prout-type=3 "$twin"
record preempted sg_requests "$ram"
record reservation persist --read-reservation "$ram"
record clear persist --out --clear --param-rk=b "$twin"
record keys persist --read-keys "$ram"

record reset sg_reset --no-esc --device "$ram"
record after_reset sg_requests "$twin"

verify() {
	fio --name=verify --filename="$ram:$file" --direct=1 --ioengine=libaio --iodepth=16 \
		--rw=randwrite --bsrange=4k-256k --size="$FIO_SIZE" --verify=crc32c --verify_fatal=1 \
		--verify_state_save=0 --output-format=json
}
record fio verify

file_system() {
	mkfs.ext4 -q -F "$file"
	mkdir /tmp/mount
	mount "$file" /tmp/mount
	cp /tmp/sent /tmp/mount/kept
	dd if=/dev/zero of=/tmp/mount/large bs=1M count=16 conv=fsync status=none
	host before_trim
	rm /tmp/mount/large
	sync
	fstrim /tmp/mount
	umount /tmp/mount
	host after_trim
	fsck.ext4 -n -f "$file"
	debugfs -R 'cat kept' "$file" 2>/dev/null | cmp - /tmp/sent
}
record ext4 file_system

hot_plug() {
	local plugged
	host plug
	plugged=$(await disk 10 7)
	has_bytes "$plugged" $((8 << 20))
	host resize
	await has_bytes "$plugged" $((24 << 20))
	dd if="$plugged" of=/dev/null iflag=direct bs=1M skip=23 count=1 status=none
	host unplug
	await is_gone 10 7
	host plug
	await disk 10 7
	host delete_disk
	await is_gone 10 7
}
record hot_plug hot_plug
record kernel_log dmesg
