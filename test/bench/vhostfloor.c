/*
 * The least that can answer vhostload as virtio-blk: walk the ring, copy, publish once a batch.
 * Its rate is the practical limit of a vhost-user back end on a core. It is no target: it trusts
 * its input.
 */
#include "floor.h"
#include "vhost_wire.h"

#include <unistd.h>

enum { BATCH = 16, MAX_QUEUES = 64, TURNS_PER_MESSAGE = 4096 };

struct __attribute__((packed)) message {
	struct message_header h;
	union {
		uint64_t u64;
		struct memory_table table;
		struct vhost_vring_addr addresses;
		struct blk_config config;
	};
};

static struct queue {
	struct vring ring;
	uint16_t next;
	int call;
} queues[MAX_QUEUES];
static unsigned queue_count;
static char *guest;
static struct memory_table table;

static void start_ring(struct queue *q, uint64_t front_end_address)
{
	vring_init(&q->ring, RING_SIZE, guest + (front_end_address - table.front_end_address),
		   RING_ALIGNMENT);
	q->ring.used->flags = VRING_USED_F_NO_NOTIFY;
	q->next = 0;
}

static void handle_message(int sock, struct message *m, int fd)
{
	switch (m->h.request) {
	case GET_FEATURES:
	case GET_PROTOCOL_FEATURES:
		m->h.size = sizeof(m->u64);
		m->u64 = m->h.request == GET_FEATURES ? ~0ull : ~PROTOCOL_F_INFLIGHT;
		send(sock, m, sizeof(m->h) + m->h.size, MSG_NOSIGNAL);
		break;
	case GET_CONFIG:
		m->config.sectors = disk.bytes / SECTOR_BYTES;
		send(sock, m, sizeof(m->h) + m->h.size, MSG_NOSIGNAL);
		break;
	case SET_MEM_TABLE:
		table = m->table;
		guest = mmap(NULL, table.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
			     fd, 0);
		close(fd);
		break;
	case SET_VRING_ADDR:
		start_ring(&queues[m->addresses.index], m->addresses.desc_user_addr);
		break;
	case SET_VRING_KICK:
		close(fd);
		break;
	case SET_VRING_CALL:
		queues[queue_count++].call = fd;
		break;
	default:
		break;
	}
}

/* Handles a message if there is one; returns false once the front end has gone. */
static bool poll_socket(int sock)
{
	struct message m = { 0 };
	union one_descriptor control = { 0 };
	struct msghdr header = { .msg_iov = &(struct iovec){ &m.h, sizeof(m.h) },
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = sizeof(control) };
	ssize_t got = recvmsg(sock, &header, MSG_DONTWAIT);
	int fd;

	if (got <= 0)
		return got < 0;
	if (m.h.size)
		recv(sock, (char *)&m + sizeof(m.h), m.h.size, MSG_WAITALL);
	memcpy(&fd, CMSG_DATA(&control.h), sizeof(fd));
	handle_message(sock, &m, fd);
	return true;
}

static void serve(struct queue *q)
{
	struct vring *r = &q->ring;
	uint16_t next = q->next;
	/* Pairs with the store of the available index in vhostload's publish(). */
	uint16_t count = __atomic_load_n(&r->avail->idx, __ATOMIC_ACQUIRE) - next;

	if (!count)
		return;
	for (count = count < BATCH ? count : BATCH; count--; next++) {
		uint16_t head = r->avail->ring[next % RING_SIZE];
		struct vring_desc *d = &r->desc[head];
		struct virtio_blk_outhdr *request = (void *)(guest + d[0].addr);

		if (!disk.is_null && request->type == VIRTIO_BLK_T_IN)
			memcpy(guest + d[1].addr, disk.data + request->sector * SECTOR_BYTES,
			       d[1].len);
		else if (!disk.is_null)
			memcpy(disk.data + request->sector * SECTOR_BYTES, guest + d[1].addr,
			       d[1].len);
		guest[d[2].addr] = VIRTIO_BLK_S_OK;
		r->used->ring[next % RING_SIZE].id = head;
	}
	q->next = next;
	/* Pairs with the load in vhostload's used_index(). */
	__atomic_store_n(&r->used->idx, next, __ATOMIC_RELEASE);
	if (!(r->avail->flags & VRING_AVAIL_F_NO_INTERRUPT))
		eventfd_write(q->call, 1);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		die("usage: vhostfloor SOCKET MIB   (MIB 0 is a null disk)");
	disk_create(argv[2]);

	struct sockaddr_un at = unix_address(argv[1]);
	int listener = socket(AF_UNIX, SOCK_STREAM, 0);

	if (bind(listener, (void *)&at, sizeof(at)) || listen(listener, 1))
		die("%s: %s", argv[1], strerror(errno));
	for (;;) {
		int sock = accept(listener, NULL, NULL);

		for (unsigned turn = 0; turn % TURNS_PER_MESSAGE || poll_socket(sock); turn++) {
			for (unsigned i = 0; i < queue_count; i++)
				serve(&queues[i]);
		}
		while (queue_count)
			close(queues[--queue_count].call);
		if (guest)
			munmap(guest, table.bytes);
		guest = NULL;
		close(sock);
	}
}
