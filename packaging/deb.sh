#!/usr/bin/env bash
# deb.sh BUILD VERSION, for `make deb`: packs what was built into BUILD/deb/pollux_VERSION_amd64.deb.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

build=$1 version=$2
# debhelper writes beside debian/ and above it, so it gets a tree of its own.
tree=$build/deb/pollux
dpkg-checkbuilddeps packaging/debian/control || die "run scripts/pkgdep.sh --deb first"
rm -rf "$build/deb"
mkdir -p "$tree"
cp -r packaging/debian "$tree"
tail -n +2 /usr/share/doc/libdpdk-dev/copyright >>"$tree/debian/copyright"
cat >"$tree/debian/changelog" <<-END
	pollux ($version) unstable; urgency=medium

	  * See CHANGELOG.md.

	 -- $(sed -n 's/^Maintainer: //p' packaging/debian/control)  $(date -R -d "@${SOURCE_DATE_EPOCH:-$EPOCHSECONDS}")
END
export POLLUX_SOURCE=$PWD POLLUX_BUILD=$build
(cd "$tree" && MAKEFLAGS='' dpkg-buildpackage --build=binary --no-sign --no-pre-clean)
rm -rf "$tree"
say "made $(echo "$build"/deb/pollux_*.deb)"
