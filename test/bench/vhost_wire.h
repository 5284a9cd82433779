/* As much of vhost-user as vhostload and vhostfloor need, sharing nothing with what they measure.
 */
#pragma once

#include "die.h"

#include <linux/vhost_types.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_ring.h>
#include <stdint.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

enum {
	GET_FEATURES = 1,
	SET_FEATURES,
	SET_OWNER,
	SET_MEM_TABLE = 5,
	SET_VRING_NUM = 8,
	SET_VRING_ADDR,
	SET_VRING_BASE,
	SET_VRING_KICK = 12,
	SET_VRING_CALL,
	GET_PROTOCOL_FEATURES = 15,
	SET_PROTOCOL_FEATURES,
	SET_VRING_ENABLE = 18,
	GET_CONFIG = 24,
	GET_INFLIGHT_FD = 31,
	SET_INFLIGHT_FD,
};
#define PROTOCOL_F_INFLIGHT (1ull << 12)

enum { RING_SIZE = 512, RING_ALIGNMENT = 4096, SECTOR_BYTES = 512 };

struct message_header {
	uint32_t request, flags, size;
};

/* A table of one region. */
struct memory_table {
	uint64_t count, guest_address, bytes, front_end_address, file_offset;
};

/* The first field of virtio-blk's configuration. */
struct __attribute__((packed)) blk_config {
	uint32_t offset, size, flags;
	uint64_t sectors;
};

union one_descriptor {
	struct cmsghdr h;
	char space[CMSG_SPACE(sizeof(int))];
};

static inline struct sockaddr_un unix_address(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	if (strlen(path) >= sizeof(address.sun_path))
		die("%s: too long for a socket's name", path);
	memcpy(address.sun_path, path, strlen(path));
	return address;
}
