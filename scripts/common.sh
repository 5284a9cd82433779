# shellcheck shell=bash disable=SC2034
# What the scripts here share. Source it from the top of the tree.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/pollux
venv=$cache/venv

say() {
	echo "${0##*/}: $*"
}

die() {
	say "$@" >&2
	exit 1
}

# build_in FOLDER TARGET...: a folder that is configured already keeps its options.
build_in() {
	[[ -f $1/config.mk ]] || ./configure --build-dir="$1" >/dev/null
	say "building in $1"
	make -s -j "$(nproc)" BUILD="$1" "${@:2}" >/dev/null
}
