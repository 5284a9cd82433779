#!/usr/bin/env bash
# From a fresh Debian 12 to a running Pollux, in one command.
#
# Each demo is a file in scripts/demo. Its second line describes it, and it defines `run_demo`,
# which returns once it has proved that what it serves works. It may add to `pkgdep_options`.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

usage() {
	cat <<-END
		usage: scripts/demo.sh [DEMO] [--once] [--port PORT]

		Installs what is missing, builds in \$BUILD (build), runs a demo, and serves until Ctrl-C.
		  --once       exit as soon as the demo has proved itself
		  --port PORT  listen there, on 127.0.0.1 (4420)

		Demos (the default is tcp):
	END
	local file
	for file in scripts/demo/*.sh; do
		printf '  %-12s %s\n' "$(basename "$file" .sh)" "$(sed -n '2s/^# //p' "$file")"
	done
}

demo=tcp once='' port=4420
while (($#)); do
	case $1 in
	-h | --help) usage && exit ;;
	--once) once=y ;;
	--port)
		[[ ${2:-} =~ ^[1-9][0-9]{0,4}$ && $2 -le 65535 ]] || die "--port needs a number from 1 to 65535"
		port=$2 && shift
		;;
	*)
		[[ $1 =~ ^[a-z]+$ && -f scripts/demo/$1.sh ]] || die "unknown option or demo $1; see --help"
		demo=$1
		;;
	esac
	shift
done

build=${BUILD:-build}
daemon=''
helpers=() # a demo's other processes, which end after the daemon, the last first

# start_daemon PROGRAM [FLAG]...: returns once it answers. Its socket and log are in $work.
start_daemon() {
	"$build/bin/$1" -r "$work/rpc.sock" --disable-cpumask-locks "${@:2}" >"$work/log" 2>&1 &
	daemon=$!
	local deadline=$((SECONDS + 60))
	until [[ -S $work/rpc.sock ]] && rpc framework_wait_init 2>/dev/null; do
		kill -0 "$daemon" 2>/dev/null || die "$1 did not start"
		((SECONDS < deadline)) || die "$1 does not answer"
		sleep 0.05
	done
}

rpc() {
	scripts/rpc.py -s "$work/rpc.sock" "$@" >/dev/null
}

# step METHOD [ARGUMENT]...: makes a call, and shows it as a user would type it.
step() {
	echo "    scripts/rpc.py $*"
	rpc "$@"
}

finish() {
	local status=$?
	trap '' INT TERM
	if [[ $daemon ]]; then
		kill "$daemon" 2>/dev/null || true
		wait "$daemon" || status=$?
		((status == 0)) || cat "$work/log" >&2
	fi
	while ((${#helpers[@]})); do
		kill "${helpers[-1]}" 2>/dev/null || true
		wait "${helpers[-1]}" || true
		unset 'helpers[-1]'
	done
	rm -rf "$work"
	exit $status
}

pkgdep_options=()
# shellcheck source=scripts/demo/tcp.sh
source "scripts/demo/$demo.sh"
scripts/pkgdep.sh "${pkgdep_options[@]}"
build_in "$build" all

work=$(mktemp -d -t pollux-demo.XXXXXX)
trap finish EXIT
run_demo
[[ $once ]] && exit

trap 'exit 0' INT TERM
say "serving until Ctrl-C. To look inside: scripts/rpc.py -s $work/rpc.sock bdev_get_iostat"
wait "$daemon"
