# shellcheck shell=bash
# What every script run by the `guest` fixture starts with.
set -Eeuo pipefail
trap 'echo "failed with status $?: $BASH_COMMAND" >&2' ERR

# record NAME COMMAND...: keeps the command's output and status for the test, and carries on.
# The command runs in a subshell; if it is a function, its first failure ends it.
record() {
	local - name=$1
	shift
	echo "<<< $name"
	set +e
	(
		set -e
		"$@" 2>&1
	)
	printf '\n>>> %d\n' $?
}

# await COMMAND...: repeats the command until it succeeds, for a minute at most.
await() {
	local deadline=$((SECONDS + 60))
	until "$@"; do
		if ((SECONDS > deadline)); then
			echo "timed out waiting for: $*" >&2
			return 1
		fi
		sleep 0.05
	done
}

# namespace_device CONTROLLER NSID: prints its device. Linux names them in the order that it finds them.
namespace_device() {
	local file
	file=$(grep -lx "$2" /sys/block/"$1"n*/nsid) && basename "${file%/nsid}" | sed 's|^|/dev/|'
}

# host NAME: has the test run its hook of that name, and waits for it.
host() {
	# Over 9p, creating a file fails if the host removes it straight away.
	: >"$SHARE/$1.new"
	mv "$SHARE/$1.new" "$SHARE/$1.request"
	await test ! -e "$SHARE/$1.request"
}
