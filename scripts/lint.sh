#!/usr/bin/env bash
# Runs every linter, and reports all that they find.
set -euo pipefail
top=$(realpath "$(dirname "$0")/..")

usage() {
	cat <<-END
		usage: scripts/lint.sh [--fix] [FILE|FOLDER]...

		Checks the given files, or all that git tracks or would track.
		  --fix  reformat them first, and apply ruff's safe fixes

		clang-tidy takes its flags from \$BUILD (build), which is configured if need be.
	END
}

fix='' paths=()
for argument; do
	case $argument in
	-h | --help) usage && exit ;;
	--fix) fix=y ;;
	-*) usage >&2 && exit 2 ;;
	*) paths+=("$(realpath -e --relative-to="$top" "$argument")") ;;
	esac
done
cd "$top"
source scripts/common.sh
scripts/pkgdep.sh --lint
build=${BUILD:-build}

c_files=() python_files=() typed_files=() shell_files=()
while IFS= read -r -d '' file; do
	[[ -f $file && ! -L $file ]] || continue
	read -r -n 80 first_line <"$file" || true
	case $file:$first_line in
	*.[ch]:*) c_files+=("$file") ;;
	*/test_*.py:* | */conftest.py:*) python_files+=("$file") ;;
	*.py:* | *:'#!'*python*) python_files+=("$file") typed_files+=("$file") ;;
	*.sh:* | *:'#!'*sh) shell_files+=("$file") ;;
	esac
done < <(git ls-files -z --cached --others --exclude-standard -- "${paths[@]}")

failed=()
# check NAME COMMAND...
check() {
	"${@:2}" || failed+=("$1")
}

clang_tidy() {
	[[ -f $build/config.mk ]] || ./configure --build-dir="$build" >/dev/null || return
	make -s BUILD="$build" compile-commands || return
	# A source that this configuration leaves out has no flags, and may lack its headers.
	local file
	for file in "${c_files[@]}"; do
		if grep -qF "\"$file\"" "$build/compile_commands.json"; then
			printf '%s\0' "$file"
		fi
	done | xargs -0 -r -n 2 -P "$(nproc)" clang-tidy --quiet -p "$build" 2>&1 |
		sed -E '/^[0-9]+ warnings? (generated|treated as errors?)\.?$/d'
}

if ((${#c_files[@]})); then
	[[ $fix ]] && clang-format -i "${c_files[@]}"
	check clang-format clang-format --dry-run --Werror "${c_files[@]}"
	check clang-tidy clang_tidy
fi
if ((${#python_files[@]})); then
	if [[ $fix ]]; then
		"$venv/bin/ruff" check --quiet --fix-only "${python_files[@]}"
		"$venv/bin/ruff" format --quiet "${python_files[@]}"
	fi
	check ruff "$venv/bin/ruff" check --quiet --output-format=concise "${python_files[@]}"
	check "ruff format" "$venv/bin/ruff" format --quiet --diff "${python_files[@]}"
fi
if ((${#typed_files[@]})); then
	check mypy "$venv/bin/mypy" --no-error-summary "${typed_files[@]}"
fi
if ((${#shell_files[@]})); then
	check shellcheck shellcheck --external-sources --format=gcc "${shell_files[@]}"
fi

((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
say "$((${#c_files[@]} + ${#python_files[@]} + ${#shell_files[@]})) files are clean"
