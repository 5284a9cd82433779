# shellcheck shell=bash
# Completes the flags and subcommands of Pollux's programs, from their --help.

_pollux_flags() {
	"$@" --help 2>/dev/null | grep -E '^ +-' | grep -oE -- '[ ,]--?[a-zA-Z][a-zA-Z0-9-]*' | tr -d ' ,'
}

_pollux_subcommands() {
	"$1" --help 2>/dev/null | sed -nE 's/^  ([a-z][a-z0-9_]*)  .*/\1/p'
}

_pollux() {
	local program=$1 word=$2 choices='' subcommands subcommand=()

	if [[ ${program##*/} == pollux-rpc || ${program##*/} == pollux-setup ]]; then
		subcommands=$(_pollux_subcommands "$program")
		mapfile -t subcommand < <(printf '%s\n' "${COMP_WORDS[@]:1:COMP_CWORD-1}" | grep -m1 -xF "$subcommands")
		[[ ${subcommand[*]} || $3 == -[sptr] ]] || choices=$subcommands
	fi
	# pollux-setup has no flags, and must not be run with a subcommand.
	[[ $word == -* && ${program##*/} != pollux-setup ]] && choices=$(_pollux_flags "$program" "${subcommand[@]}")
	mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _pollux nvmf_tgt vhost pollux_tgt spdk_tgt nvme_perf spdk_nvme_perf bdevperf \
	pollux-rpc pollux-rpc-http-proxy pollux-setup
