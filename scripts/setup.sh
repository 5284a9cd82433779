#!/usr/bin/env bash
# Reserves huge pages, and moves NVMe drives between the kernel's driver and user space.
set -euo pipefail
shopt -s nullglob extglob

usage() {
	cat <<'EOF'
Usage: setup.sh [config|status|reset]

  config   Reserve huge pages, and bind the NVMe drives that nothing uses (the default)
  status   Show huge pages and drives, and what uses each drive
  reset    Give the drives back to the kernel; huge pages stay reserved

  HUGEMEM          MiB of huge pages to have (2048). More that are there already are kept
  NRHUGE           The same as a count of pages
  HUGENODE         NUMA nodes that each get that many, such as "0,1" (default: the kernel's choice)
  PCI_ALLOWED      The only drives to touch, such as "0000:60:00.0 0000:61:00.0", or "none"
  PCI_BLOCKED      Drives to leave alone
  DRIVER_OVERRIDE  vfio-pci, uio_pci_generic, or none to leave drives unbound
                   (default: vfio-pci behind an IOMMU, otherwise uio_pci_generic)
  TARGET_USER      Who may use vfio-pci drives without being root (default: who ran sudo)

The status is 1 if too few pages could be reserved, or a drive in PCI_ALLOWED was left as it was.
EOF
}

readonly DEVICES=/sys/bus/pci/devices NVME_CLASS=0x010802
status=0

complain() {
	echo "setup.sh: $*" >&2
	status=1
}

die() {
	complain "$@"
	exit 1
}

# ---- Choosing drives ----

# parse_addresses ARRAY NAME TEXT: puts each address of TEXT in the array, spelt as sysfs does.
parse_addresses() {
	local -n addresses=$1
	local word words pattern='^(([0-9a-f]{1,8})[:.])?([0-9a-f]{1,2})[:.]([0-9a-f]{1,2})\.([0-7])$'
	read -rd '' -a words <<<"${3//,/ }" || true
	for word in "${words[@],,}"; do
		if [[ $word =~ $pattern ]]; then
			printf -v word '%04x:%02x:%02x.%x' "0x${BASH_REMATCH[2]:-0}" \
				"0x${BASH_REMATCH[3]}" "0x${BASH_REMATCH[4]}" "${BASH_REMATCH[5]}"
		elif [[ $word != none ]]; then
			die "$2 holds '$word', which is not a PCI address such as 0000:60:00.0"
		fi
		addresses+=("$word")
	done
}

is_named() {
	[[ " ${allowed[*]} " == *" $1 "* ]]
}

# Prints why the user's lists exclude a drive, if they do.
exclusion() {
	if [[ " ${blocked[*]} " == *" $1 "* ]]; then
		echo "it is in PCI_BLOCKED"
	elif ((${#allowed[@]})) && ! is_named "$1"; then
		echo "it is not in PCI_ALLOWED"
	fi
}

find_drives() {
	local folder class
	drives=()
	for folder in "$DEVICES"/*; do
		if read -r class <"$folder/class" && [[ $class == "$NVME_CLASS" ]]; then
			drives+=("${folder##*/}")
		fi
	done
}

link_name() {
	local target
	target=$(readlink "$1") || target=none
	echo "${target##*/}"
}

# ---- What uses a drive ----

# The disks of a drive, and their partitions. A path to a shared namespace stands for its disk.
block_devices() {
	local path name device
	for path in "$DEVICES/$1"/nvme/nvme*/nvme*n*; do
		name=${path##*/}
		name=${name/c+([0-9])n/n}
		for device in /sys/class/block/"$name"{,p[0-9]*}; do
			[[ -e $device ]] || continue
			echo "${device##*/}"
		done
	done
}

# Prints where the device with these numbers is mounted, if it is.
mount_point() {
	local numbers point
	while read -r _ _ numbers _ point _; do
		if [[ $numbers == "$1" ]]; then
			echo "$point"
			return
		fi
	done </proc/self/mountinfo
}

block_device_use() {
	local point holders=("/sys/class/block/$1"/holders/*)
	point=$(mount_point "$(<"/sys/class/block/$1/dev")")
	if [[ $point ]]; then
		echo "$1 is mounted on $point"
	elif ((${#holders[@]})); then
		echo "$1 is part of ${holders[0]##*/}"
	elif grep -qs "^/dev/$1 " /proc/swaps; then
		echo "$1 is swap space"
	elif grep -qsx "/dev/$1" /dev/null /sys/block/loop*/loop/backing_file; then
		echo "$1 is behind a loop device"
	fi
}

# The kernel refuses an exclusive open for claims that show nowhere else: a mount in another
# namespace, or a member of a btrfs or ZFS pool. The shell cannot ask for one.
claim() {
	python3 -ISc '
import errno, os, sys
for name in sys.argv[1:]:
    try:
        os.close(os.open("/dev/" + name, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        if error.errno == errno.EBUSY:
            print(name, "is claimed, perhaps by a mount in another namespace or by a pool")
        else:
            print(name, "cannot be checked:", error.strerror)
        break
' "$@" || echo "it cannot be checked without python3"
}

# opener NODE...: names a process that has one of these open, each given relative to /dev.
opener() {
	local node found tests=(-false)
	for node; do
		tests+=(-o -lname "/dev/$node")
	done
	found=$(find /proc/[0-9]*/fd -maxdepth 1 \( "${tests[@]}" \) -printf '%l %h' -quit 2>/dev/null) || true
	if [[ $found =~ ^(.*)\ /proc/([0-9]+)/ ]]; then
		echo "process ${BASH_REMATCH[2]} has ${BASH_REMATCH[1]} open"
	fi
}

# Prints what uses a drive, or nothing.
use_of() {
	local folder=$DEVICES/$1 name group use='' disks nodes
	mapfile -t disks < <(block_devices "$1")
	for name in "${disks[@]}"; do
		use=${use:-$(block_device_use "$name")}
	done
	nodes=("$folder"/nvme/nvme* "$folder"/uio/uio*)
	nodes=("${nodes[@]##*/}" "${disks[@]}" "${disks[@]/#nvme/ng}")
	if [[ -d $folder/vfio-dev || $(link_name "$folder/driver") == vfio-pci ]]; then
		group=$(link_name "$folder/iommu_group")
		nodes+=("vfio/$group" "vfio/noiommu-$group")
		for name in "$folder"/vfio-dev/*; do
			nodes+=("vfio/devices/${name##*/}")
		done
	fi
	[[ $use ]] || ((${#nodes[@]} == 0)) || use=$(opener "${nodes[@]}")
	[[ $use ]] || ((${#disks[@]} == 0)) || use=$(claim "${disks[@]}")
	# Pollux holds this lock, which shows even from another container.
	[[ $use ]] || flock -n 3 3<"$folder/config" || use="another process has locked it"
	echo "$use"
}

# ---- Binding ----

driver_for() {
	local unsafe=/sys/module/vfio/parameters/enable_unsafe_noiommu_mode
	if [[ ${DRIVER_OVERRIDE:-} ]]; then
		echo "$DRIVER_OVERRIDE"
	elif [[ -e $DEVICES/$1/iommu_group ]] || grep -qsx Y "$unsafe"; then
		echo vfio-pci
	else
		echo uio_pci_generic
	fi
}

load_driver() {
	[[ $1 == none || -d /sys/bus/pci/drivers/$1 ]] || modprobe "$1"
}

# rebind ADDRESS OVERRIDE: an empty override lets the kernel choose; "none" matches no driver.
rebind() {
	local folder=$DEVICES/$1
	echo "$2" >"$folder/driver_override" || return
	if [[ -e $folder/driver ]]; then
		echo "$1" >"$folder/driver/unbind" || return
	fi
	echo "$1" >/sys/bus/pci/drivers_probe
}

# move ADDRESS DRIVER: binds the drive to the driver unless something uses it.
move() {
	local address=$1 wanted=$2 driver use
	driver=$(link_name "$DEVICES/$address/driver")
	if [[ $driver == "$wanted" ]]; then
		echo "$address: already bound to $driver"
		return
	fi
	use=$(use_of "$address")
	if [[ $use ]]; then
		echo "$address: left with $driver, because $use"
		! is_named "$address" || status=1
	elif ! load_driver "$wanted"; then
		complain "$address: left with $driver, because the kernel has no $wanted"
	elif rebind "$address" "${wanted#nvme}" &&
		[[ $(link_name "$DEVICES/$address/driver") == "$wanted" ]]; then
		echo "$address: $driver -> $wanted"
	else
		rebind "$address" "" || true
		complain "$address: $wanted refused it (dmesg says why), so the kernel has it back"
	fi
}

prepare_group() {
	local folder=$DEVICES/$1/iommu_group user=${TARGET_USER:-${SUDO_USER:-}} other driver node
	for other in "$folder"/devices/*; do
		driver=$(link_name "$other/driver")
		if [[ $driver != @(none|vfio-pci|pci-stub|pcieport) ]]; then
			echo "$1: unusable while ${other##*/}, in its IOMMU group, is bound to $driver"
		fi
	done
	node=/dev/vfio/$(link_name "$folder")
	if [[ $user && -e $node ]]; then
		chown -- "$user" "$node" || complain "cannot give $node to $user"
	fi
}

# Calls a function for each drive that the user's lists admit.
for_each_chosen() {
	local address reason
	for address in "${drives[@]}"; do
		reason=$(exclusion "$address")
		if [[ $reason ]]; then
			echo "$address: skipped, because $reason"
		else
			"$1" "$address"
		fi
	done
	for address in "${allowed[@]}"; do
		if [[ $address != none && " ${drives[*]} " != *" $address "* ]]; then
			complain "PCI_ALLOWED names $address, which is not an NVMe drive of this machine"
		fi
	done
}

take() {
	move "$1" "$(driver_for "$1")"
}

# Only once all are bound, since drives may share a group.
finish_groups() {
	local address
	for address in "${drives[@]}"; do
		if [[ $(link_name "$DEVICES/$address/driver") == vfio-pci && ! $(exclusion "$address") ]]; then
			prepare_group "$address"
		fi
	done
}

give_back() {
	move "$1" nvme
}

# ---- Huge pages ----

# reserve FILE COUNT
reserve() {
	if (($(<"$1") < $2)); then
		echo "$2" >"$1" || true
	fi
	if (($(<"$1") < $2)); then
		complain "only $(<"$1") of $2 huge pages could be reserved: free some memory, or lower HUGEMEM"
	fi
}

reserve_huge_pages() {
	local page_kib count node nodes file
	page_kib=$(sed -n 's/^Hugepagesize: *\([0-9]*\) kB/\1/p' /proc/meminfo)
	[[ $page_kib ]] || die "this kernel has no huge pages"
	count=${NRHUGE:-$(((10#${HUGEMEM:-2048} * 1024 + page_kib - 1) / page_kib))}
	count=$((10#$count))
	IFS=, read -ra nodes <<<"${HUGENODE:-}"
	((${#nodes[@]})) || reserve /proc/sys/vm/nr_hugepages "$count"
	for node in "${nodes[@]}"; do
		file=/sys/devices/system/node/node$node/hugepages/hugepages-${page_kib}kB/nr_hugepages
		[[ -e $file ]] || die "HUGENODE names node $node, which this machine lacks"
		reserve "$file" "$count"
	done
	echo "Huge pages: $(</proc/sys/vm/nr_hugepages) of $page_kib KiB"
	# Pollux needs no mount, but QEMU's memory-backend-file does.
	if ! grep -qw hugetlbfs /proc/mounts; then
		mkdir -p /dev/hugepages
		mount -t hugetlbfs nodev /dev/hugepages
	fi
}

# ---- Commands ----

show_status() {
	local folder node address disks format='%-14s %-11s %-5s %-16s %-14s %s\n'
	printf '%-8s %-11s %7s %7s\n' Node "Huge page" Free Total
	for folder in /sys/devices/system/node/node*/hugepages/*; do
		node=${folder%/hugepages/*}
		printf '%-8s %-11s %7d %7d\n' "${node##*/}" "${folder##*-}" \
			"$(<"$folder/free_hugepages")" "$(<"$folder/nr_hugepages")"
	done
	echo
	# shellcheck disable=SC2059 # the format is the constant above
	printf "$format" Drive ID Node Driver Disks "In use"
	for address in "${drives[@]}"; do
		folder=$DEVICES/$address
		disks=$(block_devices "$address" | paste -sd,)
		# shellcheck disable=SC2059
		printf "$format" "$address" "$(cut -c3- "$folder"/{vendor,device} | paste -sd:)" \
			"$(cat "$folder/numa_node" 2>/dev/null || echo -)" \
			"$(link_name "$folder/driver")" "${disks:--}" "$(use_of "$address")"
	done
}

check_settings() {
	local name
	for name in HUGEMEM NRHUGE; do
		[[ ${!name:-0} =~ ^[0-9]{1,9}$ ]] || die "$name is '${!name}', but must be a whole number"
	done
	[[ ${HUGENODE:-0} =~ ^[0-9]+(,[0-9]+)*$ ]] ||
		die "HUGENODE is '$HUGENODE', but must be a list of nodes such as 0,1"
	[[ ${DRIVER_OVERRIDE:-none} == @(vfio-pci|uio_pci_generic|none) ]] ||
		die "DRIVER_OVERRIDE is '$DRIVER_OVERRIDE', but must be vfio-pci, uio_pci_generic or none"
	allowed=() blocked=()
	parse_addresses allowed PCI_ALLOWED "${PCI_ALLOWED:-} ${PCI_WHITELIST:-}"
	parse_addresses blocked PCI_BLOCKED "${PCI_BLOCKED:-} ${PCI_BLACKLIST:-}"
}

main() {
	local command=${1:-config}
	if [[ $command == @(help|-h|--help) ]]; then
		usage
		return
	fi
	[[ $# -le 1 && $command == @(config|status|reset) ]] ||
		die "the command is config, status or reset, not '$*'; see setup.sh help"
	check_settings
	[[ $command == status || $EUID == 0 ]] || die "$command needs root"
	find_drives
	case $command in
	config)
		reserve_huge_pages
		for_each_chosen take
		finish_groups
		;;
	reset) for_each_chosen give_back ;;
	status) show_status ;;
	esac
	exit "$status"
}

main "$@"
