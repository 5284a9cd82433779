/* How vhostload attaches to a back end, and the memory that it shares with it. */
#pragma once

#include "vhost_wire.h"

#include <fcntl.h>
#include <unistd.h>

#define F_PROTOCOL (1ull << 30)
#define PROTOCOL_F_MQ (1ull << 0)
#define PROTOCOL_F_CONFIG (1ull << 9)

enum { PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20, PROTOCOL_VERSION = 1 };

/* The VM that is being attached. */
static struct {
	int sock;
	uint64_t protocol_features;
	char *memory;
	size_t used_bytes;
} vm;

static inline void *guest_alloc(size_t bytes)
{
	void *start = vm.memory + vm.used_bytes;

	vm.used_bytes += (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
	return start;
}

/* Sends a message, with a descriptor unless `fd` is negative. */
static inline void tell(uint32_t request, void *payload, uint32_t size, int fd)
{
	struct message_header header = { request, PROTOCOL_VERSION, size };
	struct iovec iov[] = { { &header, sizeof(header) }, { payload, size } };
	union one_descriptor control = { .h = { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = iov,
				  .msg_iovlen = 2,
				  .msg_control = &control,
				  .msg_controllen = fd < 0 ? 0 : sizeof(control) };

	memcpy(CMSG_DATA(&control.h), &fd, sizeof(fd));
	if (sendmsg(vm.sock, &message, MSG_NOSIGNAL) < 0)
		die("vhost-user request %u: %s", request, strerror(errno));
}

/* Returns the descriptor that came with the reply, or -1. */
static inline int hear(void *payload, uint32_t size)
{
	struct message_header header;
	union one_descriptor control;
	struct msghdr message = { .msg_iov = &(struct iovec){ &header, sizeof(header) },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	int fd = -1;

	if (recvmsg(vm.sock, &message, MSG_WAITALL) != sizeof(header) || header.size != size ||
	    recv(vm.sock, payload, size, MSG_WAITALL) != size)
		die("bad or missing vhost-user reply");
	if (message.msg_controllen)
		memcpy(&fd, CMSG_DATA(&control.h), sizeof(fd));
	return fd;
}

static inline uint64_t ask(uint32_t request)
{
	uint64_t value;

	tell(request, NULL, 0, -1);
	hear(&value, sizeof(value));
	return value;
}

/* Shares at least that much memory, on huge pages if there are some. */
static inline void share_memory(size_t bytes)
{
	int memfd = memfd_create("guest", MFD_HUGETLB);

	bytes = bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES + HUGE_PAGE_BYTES;
	if (memfd < 0 || fallocate(memfd, 0, 0, bytes))
		memfd = memfd_create("guest", 0);
	if (ftruncate(memfd, bytes))
		die("guest memory: %s", strerror(errno));
	vm.memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, memfd, 0);
	if (vm.memory == MAP_FAILED)
		die("guest memory: %s", strerror(errno));

	struct memory_table table = { 1, .bytes = bytes,
				      .front_end_address = (uintptr_t)vm.memory };

	tell(SET_MEM_TABLE, &table, sizeof(table), memfd);
}

/* Connects, and takes those of the wanted features that the back end offers. */
static inline void attach(const char *path, uint64_t wanted_features)
{
	struct sockaddr_un to = unix_address(path);
	struct timeval patience = { .tv_sec = 10 };

	vm.used_bytes = 0;
	vm.sock = socket(AF_UNIX, SOCK_STREAM, 0);
	setsockopt(vm.sock, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	if (connect(vm.sock, (void *)&to, sizeof(to)))
		die("%s: %s", path, strerror(errno));

	uint64_t features = ask(GET_FEATURES) & (wanted_features | F_PROTOCOL);

	vm.protocol_features = ask(GET_PROTOCOL_FEATURES) &
			       (PROTOCOL_F_MQ | PROTOCOL_F_CONFIG | PROTOCOL_F_INFLIGHT);
	tell(SET_PROTOCOL_FEATURES, &vm.protocol_features, sizeof(vm.protocol_features), -1);
	tell(SET_OWNER, NULL, 0, -1);
	tell(SET_FEATURES, &features, sizeof(features), -1);
}

/* Has the back end record its requests in flight, as QEMU does, if it can. */
static inline void track_inflight(unsigned rings)
{
	struct {
		uint64_t bytes, offset;
		uint16_t rings, ring_size;
		uint32_t padding;
	} records = { .rings = rings, .ring_size = RING_SIZE };

	if (!(vm.protocol_features & PROTOCOL_F_INFLIGHT))
		return;
	tell(GET_INFLIGHT_FD, &records, sizeof(records), -1);

	int fd = hear(&records, sizeof(records));
	tell(SET_INFLIGHT_FD, &records, sizeof(records), fd);
}

static inline void set_ring_state(uint32_t request, unsigned index, unsigned value)
{
	struct vhost_vring_state state = { index, value };

	tell(request, &state, sizeof(state), -1);
}

/* Hands a ring to the back end; returns the descriptor that kicks it. */
static inline int enable_ring(unsigned index, const struct vring *ring)
{
	struct vhost_vring_addr addresses = { .index = index,
					      .desc_user_addr = (uintptr_t)ring->desc,
					      .used_user_addr = (uintptr_t)ring->used,
					      .avail_user_addr = (uintptr_t)ring->avail };
	uint64_t which = index;
	int kick = eventfd(0, EFD_NONBLOCK);

	set_ring_state(SET_VRING_NUM, index, RING_SIZE);
	set_ring_state(SET_VRING_BASE, index, 0);
	tell(SET_VRING_ADDR, &addresses, sizeof(addresses), -1);
	tell(SET_VRING_KICK, &which, sizeof(which), kick);
	tell(SET_VRING_CALL, &which, sizeof(which), eventfd(0, EFD_NONBLOCK));
	set_ring_state(SET_VRING_ENABLE, index, 1);
	return kick;
}
