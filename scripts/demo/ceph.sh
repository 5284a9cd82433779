# shellcheck shell=bash disable=SC2154,SC2034
# start a one-node Ceph cluster, and serve one image through two gateways, on PORT and PORT+1

pkgdep_options+=(--ceph)
nqn=nqn.2016-06.io.spdk:ceph

start_ceph() {
	local word=''
	mkdir "$work/ceph"
	mkfifo "$work/ceph/ready"
	test/tools/ceph-node "$work/ceph" >"$work/ceph/ready" &
	helpers+=($!)
	read -r word <"$work/ceph/ready" || true
	[[ $word == ready ]] || die "Ceph did not start"
	export CEPH_CONF=$work/ceph/ceph.conf
}

# start_gateway NUMBER: with a port and a thousand controller ids of its own.
start_gateway() {
	local port=$((port + $1 - 1))
	say "starting gateway $1"
	start_daemon nvmf_tgt --state "$work/state.json"
	step nvmf_create_transport -t TCP
	step bdev_rbd_create -b Ceph0 rbd demo 4096
	step nvmf_create_subsystem $nqn -a -s POLLUXDEMO --min-cntlid $(($1 * 1000)) --max-cntlid $(($1 * 1000 + 999))
	step nvmf_subsystem_add_ns $nqn Ceph0
	step nvmf_subsystem_add_listener $nqn -t tcp -a 127.0.0.1 -s "$port" ||
		die "cannot listen on port $port; choose another with --port"
}

start_other_gateway() {
	mkdir "$work/other"
	work=$work/other start_gateway 2
	helpers+=("$daemon")
}

run_demo() {
	local each figures
	grep -q 'CONFIG_RBD := y' "$build/config.mk" ||
		die "$build was configured without Ceph; run ./configure --with-rbd"

	say "starting a Ceph monitor and an OSD, with an image of 32 MiB in memory"
	start_ceph
	rbd create demo --size 32 --image-feature layering
	start_other_gateway
	start_gateway 1

	for each in "$port" $((port + 1)); do
		figures=$("$build/test/bench/tcpload" -p "$each" -n $nqn -V -q32 -r70 -t0.5)
		say "through port $each every read was verified: $(sed -E 's/.*"iops": ([0-9]+).*/\1/' <<<"$figures") IOPS at 4 KiB"
	done

	say "to attach the image to this machine, as one disk with two paths:"
	echo "    sudo modprobe nvme-tcp"
	echo "    sudo nvme connect -t tcp -a 127.0.0.1 -s $port -n $nqn"
	echo "    sudo nvme connect -t tcp -a 127.0.0.1 -s $((port + 1)) -n $nqn"
	say "to look at the cluster: rbd -c $CEPH_CONF status demo"
}
