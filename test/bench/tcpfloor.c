/*
 * The least that can answer tcpload: one recv and one sendmsg a batch, no checks, no block layer.
 * Its rate is the practical limit of kernel TCP sockets on a core. It is no target: it trusts its
 * input, and listens on loopback only.
 */
#include "floor.h"
#include "tcp_wire.h"

#include <unistd.h>

enum { BLOCK_SHIFT = 12, MAX_CONNECTIONS = 8192, MAX_BATCH = 256, POLLS_PER_ACCEPT = 4096 };

struct connection {
	int fd;
	unsigned fill;
	char *rx;
};

static union short_pdu replies[MAX_BATCH];
static struct iovec iov[2 * MAX_BATCH];
static unsigned reply_count, iov_count;

static void push(void *base, size_t length)
{
	iov[iov_count++] = (struct iovec){ base, length };
}

static union short_pdu *push_reply(void)
{
	push(&replies[reply_count], sizeof(*replies));
	return &replies[reply_count++];
}

static void reply_data(uint16_t cid, void *data, uint32_t length)
{
	enum { HLEN = sizeof(struct data_pdu) };

	push_reply()->data = (struct data_pdu){
		.h = { C2H_DATA, LAST_PDU | SUCCESS, HLEN, HLEN, HLEN + length },
		.cid = cid,
		.length = length,
	};
	push(data, length);
}

/* A result of 1 serves both as a controller's id and as its "ready" status. */
static void reply_success(uint16_t cid)
{
	enum { HLEN = sizeof(struct response) };

	push_reply()->response = (struct response){ .h = { CAPSULE_RESP, 0, HLEN, 0, HLEN },
						    .result = 1,
						    .cid = cid };
}

/* The fields that tcpload reads do not overlap, so one page serves both kinds of Identify. */
static void reply_identify(uint16_t cid)
{
	static union identify page;

	page.ns.blocks = disk.bytes >> BLOCK_SHIFT;
	page.ns.formats[0].block_shift = BLOCK_SHIFT;
	page.controller.capsule_units = (SQE_BYTES + MAX_IO_BYTES) / 16;
	reply_data(cid, &page, sizeof(page));
}

static void answer(const struct command *c)
{
	static struct ic_pdu icresp = { { ICRESP, 0, sizeof(icresp), 0, sizeof(icresp) },
					.max_data = 1 << 20 };
	char *media = disk.data + (disk.is_null ? 0 : (uint64_t)c->cdw[0] << BLOCK_SHIFT);

	if (c->h.type == ICREQ) {
		push(&icresp, sizeof(icresp));
	} else if (c->opcode == OP_READ) {
		reply_data(c->cid, media, (c->cdw[2] + 1) << BLOCK_SHIFT);
	} else if (c->opcode == OP_IDENTIFY) {
		reply_identify(c->cid);
	} else {
		if (c->opcode == OP_WRITE && !disk.is_null)
			memcpy(media, c + 1, c->h.plen - sizeof(*c));
		reply_success(c->cid);
	}
}

/* Returns false once the host has gone. */
static bool serve(struct connection *c)
{
	ssize_t got = recv(c->fd, c->rx + c->fill, RX_BYTES - c->fill, MSG_DONTWAIT);
	unsigned at = 0;

	if (got <= 0)
		return got < 0;
	c->fill += got;
	reply_count = iov_count = 0;
	while (c->fill - at >= sizeof(struct pdu_header)) {
		const struct command *next = (void *)(c->rx + at);

		if (next->h.plen > c->fill - at)
			break;
		answer(next);
		at += next->h.plen;
	}
	if (iov_count)
		sendmsg(c->fd, &(struct msghdr){ .msg_iov = iov, .msg_iovlen = iov_count },
			MSG_NOSIGNAL);
	c->fill -= at;
	if (at)
		memmove(c->rx, c->rx + at, c->fill);
	return true;
}

static int listen_on(uint16_t port)
{
	struct sockaddr_in at = loopback(port);
	int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);

	setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
	setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	if (bind(listener, (void *)&at, sizeof(at)) || listen(listener, 128))
		die("port %u: %s", port, strerror(errno));
	return listener;
}

int main(int argc, char **argv)
{
	static struct connection connections[MAX_CONNECTIONS];
	unsigned count = 0;

	if (argc != 3)
		die("usage: tcpfloor PORT MIB   (MIB 0 is a null disk)");
	disk_create(argv[2]);
	allow_many_files();

	int listener = listen_on(number_or_die("PORT", argv[1], 1, UINT16_MAX));

	for (unsigned polls = 0;;) {
		bool may_accept = polls >= POLLS_PER_ACCEPT && count < MAX_CONNECTIONS;
		int fd = may_accept ? accept(listener, NULL, NULL) : -1;

		polls = may_accept ? 0 : polls + count + 1;
		if (fd >= 0)
			connections[count++] =
				(struct connection){ fd, 0, zeroed_or_die(1, RX_BYTES) };
		for (unsigned i = 0; i < count; i++) {
			if (serve(&connections[i]))
				continue;
			close(connections[i].fd);
			free(connections[i].rx);
			connections[i] = connections[--count];
		}
	}
}
