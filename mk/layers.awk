# Reads a compiler's dependency file and fails on a header from a library that `folder` may not use.
# `allowed` lists the folders that it may.
BEGIN {
	split(allowed, list)
	for (i in list)
		may_use[list[i]] = 1
}
{
	for (i = 1; i <= NF; i++) {
		if ($i ~ /^include\/pollux\/[a-z0-9_]+\.h$/) {
			library = substr($i, 16)
			sub(/[_.].*/, "", library)
			if (!(("lib/" library) in may_use))
				refuse($i, "lib/" library " is not among its uses")
		} else if ($i ~ /\.\.\/.*\.h$/ && $i !~ /^\// && folder ~ /^(lib|module)\//) {
			refuse($i, "that is another folder's private header")
		}
	}
}
END {
	exit failed
}
function refuse(header, why) {
	printf "%s may not include %s: %s (see mk/libraries.mk)\n", folder, header, why >"/dev/stderr"
	failed = 1
}
