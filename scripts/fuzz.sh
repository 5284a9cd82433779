#!/usr/bin/env bash
# Installs what fuzzing needs, builds the targets in test/fuzz, and runs them one at a time.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

build=${BUILD:-build}/fuzz
# The product's files that each target is meant to reach, as a pattern. Its coverage is of these.
declare -A aims=(
	[dhchap]='lib/auth/(dhchap|crypto)'
	[gpt]='module/bdev/gpt/'
	[handover]='lib/handover/(image|record)'
	[ini]='lib/rpc/ini'
	[initiator]='lib/nvme/(discovery|fabrics|ns|start)\.'
	[names]='lib/nvme/trid|lib/auth/(psk|secret)'
	[nvme_commands]='lib/nvmf/(auth|commands|connect|copy|discovery|features|fused|identify|io|log|registers|request|reservation|reservation_rules)\.'
	[pdu]='lib/pdu/parse'
	[reservation_files]='lib/nvmf/reservation_file|lib/scsi/persist'
	[rpc]='lib/rpc/(decode|encode|json)'
	[scsi]='lib/scsi/(block|dispatch|fill|inquiry|manage|mode|reservation|sense)'
	[state]='lib/rpc/state_text'
	[tcp_host]='lib/nvme/tcp_io'
	[tcp_target]='module/nvmf/tcp/(queue|request)'
	[tls_record]='lib/sock/tls_record'
	[vfio_user]='module/nvmf/vfio_user/[^h]'
	[vhost]='lib/vhost/(chain|inflight|messages|packed|queue|request|rings|split)|module/vhost/(blk/request|scsi/(command|control\.|event))'
)
mapfile -t known < <(printf '%s\n' "${!aims[@]}" | sort)

usage() {
	cat <<-END
		usage: scripts/fuzz.sh [-t SECONDS] [TARGET]...

		Runs these targets, or all of them, for SECONDS each (20):
		$(echo "${known[*]}" | fold -s -w 90 | sed 's/^/  /')

		It builds in $build, where each target also keeps its corpus, log and findings.
		SEED replaces the fixed seed, and JOBS the number of compilers that run at once.
	END
}

seconds=20 targets=()
while (($#)); do
	case $1 in
	-h | --help) usage && exit ;;
	-t)
		[[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "-t takes a number of seconds"
		seconds=$2
		shift
		;;
	*)
		[[ $1 && ${aims[$1]+known} ]] || die "unknown target or option $1; see --help"
		targets+=("$1")
		;;
	esac
	shift
done
((${#targets[@]})) || targets=("${known[@]}")

scripts/pkgdep.sh --fuzz --without-fio
# Without optimisation it builds in a fraction of the time, and no bad access is optimised away.
./configure --build-dir="$build" --enable-asan --enable-ubsan --without-{aio,uring,rdma,rbd,fio} \
	CC=clang-14 CFLAGS='-O0 -gline-tables-only -fsanitize=fuzzer-no-link -fprofile-instr-generate -fcoverage-mapping' \
	LDFLAGS=-fprofile-instr-generate >/dev/null
say "building in $build"
programs=("${targets[@]/#/$build/test/fuzz/}")
make -s -j "${JOBS:-$(nproc)}" BUILD="$build" "${programs[@]/%/_fuzz}" >/dev/null
PYTHONPATH="test" python3 -B test/fuzz/seeds.py "$build/seeds"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# coverage TARGET PROGRAM FOLDER: leaves the figures for each file in FOLDER/coverage.txt.
coverage() {
	local files
	mapfile -t files < <(find lib module -name '*.[ch]' | grep -E "^(${aims[$1]})")
	llvm-profdata-14 merge -o "$3/profile" "$scratch/$1.profraw"
	llvm-cov-14 report "$2" -instr-profile="$3/profile" "${files[@]}" >"$3/coverage.txt"
	awk '$1 == "TOTAL" { print $10, "of", $8, "lines" }' "$3/coverage.txt"
}

failures=0
for target in "${targets[@]}"; do
	program=$build/test/fuzz/${target}_fuzz folder=$build/runs/$target
	mkdir -p "$folder/corpus"
	if TMPDIR=$scratch LLVM_PROFILE_FILE=$scratch/$target.profraw UBSAN_OPTIONS=print_stacktrace=1 \
		"$program" -seed="${SEED:-1}" -max_total_time="$seconds" -timeout=30 -max_len=20000 \
		-print_funcs=0 -print_final_stats=1 -artifact_prefix="$folder/" \
		"$folder/corpus" "$build/seeds/$target" >"$folder/log" 2>&1; then
		printf '%-18s %8d inputs  %s\n' "$target" \
			"$(awk '/number_of_executed_units/ { print $2 }' "$folder/log")" \
			"$(coverage "$target" "$program" "$folder")"
	else
		printf '%-18s FAILED: see %s\n' "$target" "$folder/log"
		grep -E 'ERROR|runtime error|^SUMMARY|Test unit written' "$folder/log" || true
		failures=$((failures + 1))
	fi
done
echo "$((${#targets[@]} - failures)) passed, $failures failed"
((failures == 0))
