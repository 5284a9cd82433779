# shellcheck shell=bash
# The guest's side of test_security.py, which puts the keys and their subsystems in the environment.

# attach SUBSYSTEM PORT [FLAG]...
attach() {
	"$NVME" connect -t tcp -a 10.0.2.2 -n "$1" -s "$2" --hostnqn "$HOST_NQN" \
		--hostid 0b0c7a52-36d1-4c7e-9d0a-5f6e7a8b9c0d --nr-io-queues 1 "${@:3}"
}

verify() {
	await test -b /dev/nvme0n1
	fio --name=verify --filename=/dev/nvme0n1 --ioengine=libaio --direct=1 --iodepth=16 \
		--rw=randwrite --bssplit=4k/50:32k/30:128k/20 --size=4m --verify=crc32c \
		--verify_fatal=1 --verify_state_save=0 --thread
}

compare() {
	await test -b /dev/nvme0n1
	dd if="$SHARE/data" of=/dev/nvme0n1 bs=256k oflag=direct status=none
	dd if=/dev/nvme0n1 bs=256k count=2 iflag=direct status=none | cmp - "$SHARE/data"
}

detach() {
	echo 1 >/sys/class/nvme/nvme0/delete_controller
	await test ! -e /sys/class/nvme/nvme0
	await test ! -e /dev/nvme0n1
}

# use CHECK SUBSYSTEM PORT [FLAG]...
use() {
	attach "${@:2}"
	trap detach EXIT
	"$1"
}

rotate() {
	verify
	host rotate
	echo -n "$NEW_SECRET" >/sys/class/nvme/nvme0/dhchap_secret
	host rotated
	compare
}

# with_own_key SUBSYSTEM IDENTITY HEX CHECK [FLAG]...
with_own_key() {
	keyctl clear %:.nvme
	keyctl padd -x psk "$2" %:.nvme <<<"$3"
	use "$4" "$1" "$TLS_PORT" --tls "${@:5}"
}

# with_cli_key IDENTITY_VERSION
with_cli_key() {
	keyctl clear %:.nvme
	"$NVME" check-tls-key --keydata "$PSK" --hostnqn "$HOST_NQN" --subsysnqn "$TLS_NQN" \
		--identity "$1" --insert
	use compare "$TLS_NQN" "$TLS_PORT" --tls
}

modprobe -a nvme-tcp tls
printf '[authenticate]\nkeyrings=.nvme\n' >/tmp/tlshd.conf
keyctl link %:.nvme @s
"$TLSHD" -s -c /tmp/tlshd.conf >"$SHARE/tlshd.log" 2>&1 &

record one_way use compare "$NQN" "$PORT" --dhchap-secret "$SECRET"
record mutual use rotate "$NQN" "$PORT" --dhchap-secret "$SECRET" --dhchap-ctrl-secret "$CTRL_SECRET"
record wrong_secret attach "$NQN" "$PORT" --dhchap-secret "$SECRET"
record wrong_ctrl_secret attach "$NQN" "$PORT" --dhchap-secret "$NEW_SECRET" --dhchap-ctrl-secret "$SECRET"
record no_secret attach "$NQN" "$PORT"

record version_0 with_own_key "$TLS_NQN" "$IDENTITY_0" "$KEY_0" verify
record version_1 with_own_key "$BOTH_NQN" "$IDENTITY_1" "$KEY_1" compare --dhchap-secret "$SECRET"
record cli_version_1 with_cli_key 1
record cli_version_0 with_cli_key 0

modprobe -a configfs nvmet-tcp brd rdma_rxe rdma_ucm nvme-rdma
rdma link add rxe0 type rxe netdev eth0
ulimit -l unlimited
mount -t configfs none /sys/kernel/config
record initiator env PYTHONPATH=test python3 -B test/guest/security_steps.py
