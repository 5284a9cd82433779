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
