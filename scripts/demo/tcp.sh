# shellcheck shell=bash disable=SC2154
# serve a RAM disk over NVMe/TCP, and check it with a short I/O run

run_demo() {
	local nqn=nqn.2016-06.io.spdk:cnode1 figures

	say "starting nvmf_tgt with a RAM disk of 64 MiB"
	start_daemon nvmf_tgt
	step nvmf_create_transport -t TCP
	step bdev_malloc_create -b Malloc0 64 512
	step nvmf_create_subsystem $nqn -a -s POLLUXDEMO
	step nvmf_subsystem_add_ns $nqn Malloc0
	step nvmf_subsystem_add_listener $nqn -t tcp -a 127.0.0.1 -s "$port" ||
		die "cannot listen on port $port; choose another with --port"

	say "writing every block, then reading and writing at random for a second"
	figures=$("$build/test/bench/tcpload" -p "$port" -n $nqn -V -c2 -q32 -r70 -t1)
	say "every read was verified: $(sed -E 's/.*"iops": ([0-9]+).*/\1/' <<<"$figures") IOPS at 4 KiB"

	say "to attach the disk to this machine while it is served:"
	echo "    sudo modprobe nvme-tcp"
	echo "    sudo nvme connect -t tcp -a 127.0.0.1 -s $port -n $nqn"
}
