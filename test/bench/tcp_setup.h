/* How tcpload connects: one blocking command at a time. */
#pragma once

#include "die.h"
#include "tcp_tls.h"
#include "tcp_wire.h"

#include <isa-l/crc.h>
#include <stdbool.h>
#include <unistd.h>

enum { PROPERTY_SET = 0, CONNECT = 1, PROPERTY_GET = 4 };
enum { REGISTER_CC = 0x14, REGISTER_CSTS = 0x1c, CC_ENABLED = 0x460001, CSTS_READY = 1 };
enum { CNS_NAMESPACE, CNS_CONTROLLER, FEATURE_QUEUE_COUNT = 7 };
enum { USES_SGL = 0x40, SGL_IN_CAPSULE = 0x01, SGL_TRANSPORT = 0x5a };
/* This attribute of Connect lets a target use the SUCCESS flag in place of a response. */
enum { NO_SQ_FLOW_CONTROL = 4 };
enum { ANY_CONTROLLER = 0xffff };

static struct {
	const char *subnqn;
	unsigned port, lba_bytes, in_capsule_bytes, max_h2c_bytes;
	unsigned digest_bytes; /* 4 with both digests, or 0 */
	uint16_t cntlid;
} target = { .subnqn = "nqn.2016-06.io.spdk:cnode1", .port = 4420 };

struct link {
	int fd;
	SSL *tls;
};

/* Start with 0, and pass each result on to continue. */
static inline uint32_t digest_of(uint32_t crc, const void *data, size_t bytes)
{
	return ~crc32_iscsi((unsigned char *)data, (int)bytes, ~crc);
}

/* Makes a header that was framed without digests announce them, and returns its own. */
static inline uint32_t add_digests(struct pdu_header *h)
{
	h->flags |= HEADER_DIGEST | (h->pdo ? DATA_DIGEST : 0);
	h->plen += h->pdo ? 2 * target.digest_bytes : target.digest_bytes;
	h->pdo += h->pdo ? target.digest_bytes : 0;
	return digest_of(0, h, h->hlen);
}

static inline void send_all(struct link link, const void *buffer, size_t length)
{
	if (link.tls)
		tls_write_all(link.tls, buffer, length);
	else if (length && send(link.fd, buffer, length, MSG_NOSIGNAL) != (ssize_t)length)
		die("connection lost during set-up");
}

static inline void receive_all(struct link link, void *buffer, size_t length)
{
	for (ssize_t got; length; length -= got, buffer = (char *)buffer + got) {
		got = link.tls ? SSL_read(link.tls, buffer, (int)length)
			       : recv(link.fd, buffer, length, 0);
		if (got <= 0)
			die("connection lost during set-up");
	}
}

/* Fills in the header and the descriptor of a command that moves `bytes`. */
static inline void frame_command(struct command *c, unsigned bytes, bool in_capsule)
{
	c->h = (struct pdu_header){ CAPSULE_CMD, 0, sizeof(*c), in_capsule ? sizeof(*c) : 0,
				    sizeof(*c) + (in_capsule ? bytes : 0) };
	c->flags = USES_SGL;
	c->sgl_length = bytes;
	c->sgl_type = in_capsule ? SGL_IN_CAPSULE : SGL_TRANSPORT;
}

/* Runs a command that sends `out` or receives `in`; returns its result. */
static inline uint64_t execute(struct link link, struct command c, const void *out, void *in,
			       unsigned bytes)
{
	frame_command(&c, bytes, out);

	uint32_t digest = target.digest_bytes ? add_digests(&c.h) : 0;

	send_all(link, &c, sizeof(c));
	send_all(link, &digest, target.digest_bytes);
	if (out) {
		send_all(link, out, bytes);
		send_all(link, &(uint32_t){ digest_of(0, out, bytes) }, target.digest_bytes);
	}
	for (;;) {
		union short_pdu pdu;
		char padding[256];

		receive_all(link, &pdu, sizeof(pdu));
		if (pdu.h.type == CAPSULE_RESP) {
			receive_all(link, padding, target.digest_bytes);
			if (pdu.response.status >> 1)
				die("opcode %#x failed with status %#x", c.opcode,
				    pdu.response.status >> 1);
			return pdu.response.result;
		}
		if (pdu.h.type != C2H_DATA || !in || pdu.h.pdo < sizeof(pdu) ||
		    pdu.data.offset + (uint64_t)pdu.data.length > bytes)
			die("unexpected PDU type %u during set-up", pdu.h.type);
		receive_all(link, padding, pdu.h.pdo - sizeof(pdu));
		receive_all(link, (char *)in + pdu.data.offset, pdu.data.length);
		receive_all(link, padding, target.digest_bytes);
		if (pdu.h.flags & SUCCESS)
			return 0;
	}
}

static inline struct link open_connection(void)
{
	struct sockaddr_in to = loopback(target.port);
	struct ic_pdu ic = { .h = { ICREQ, 0, sizeof(ic), 0, sizeof(ic) },
			     .digests = target.digest_bytes ? HEADER_DIGEST | DATA_DIGEST : 0 };
	struct timeval patience = { .tv_sec = 10 };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	if (connect(fd, (void *)&to, sizeof(to)))
		die("connect to port %u: %s", target.port, strerror(errno));

	struct link link = { fd, start_tls(fd) };

	send_all(link, &ic, sizeof(ic));
	receive_all(link, &ic, sizeof(ic));
	if (ic.h.type != ICRESP || !ic.digests != !target.digest_bytes)
		die("no ICResp, or one with other digests");
	target.max_h2c_bytes = ic.max_data;
	return link;
}

static inline struct link connect_queue(unsigned qid, unsigned entries)
{
	struct {
		char hostid[16];
		uint16_t cntlid;
		char reserved[238], subnqn[256], hostnqn[256], reserved2[256];
	} data = { "tcpload", target.cntlid, .hostnqn = "nqn.2016-06.org.example:tcpload" };
	struct command c = { .opcode = OP_FABRICS,
			     .nsid = CONNECT,
			     .cdw = { qid << 16, (entries - 1) | NO_SQ_FLOW_CONTROL << 16 } };
	struct link link = open_connection();

	snprintf(data.subnqn, sizeof(data.subnqn), "%s", target.subnqn);
	target.cntlid = execute(link, c, &data, NULL, sizeof(data));
	return link;
}

static inline uint64_t access_property(struct link admin, unsigned how, unsigned offset,
				       unsigned value)
{
	struct command c = { .opcode = OP_FABRICS, .nsid = how, .cdw = { 0, offset, value } };

	return execute(admin, c, NULL, NULL, 0);
}

static inline void identify(struct link admin, unsigned cns, unsigned nsid, union identify *page)
{
	struct command c = { .opcode = OP_IDENTIFY, .nsid = nsid, .cdw = { cns } };

	execute(admin, c, NULL, page, sizeof(*page));
}

/* Connects and enables a controller; returns the size of namespace 1 in bytes. */
static inline uint64_t start_controller(unsigned io_queues)
{
	struct command ask_for_queues = {
		.opcode = OP_SET_FEATURES, .cdw = { FEATURE_QUEUE_COUNT, (io_queues - 1) * 0x10001 }
	};
	union identify page = { 0 };
	struct link admin = connect_queue(0, 32);

	access_property(admin, PROPERTY_SET, REGISTER_CC, CC_ENABLED);
	for (int ms = 0; !(access_property(admin, PROPERTY_GET, REGISTER_CSTS, 0) & CSTS_READY);
	     ms++) {
		if (ms == 5000)
			die("the controller never became ready");
		usleep(1000);
	}
	identify(admin, CNS_CONTROLLER, 0, &page);
	target.in_capsule_bytes = page.controller.capsule_units * 16 - SQE_BYTES;
	execute(admin, ask_for_queues, NULL, NULL, 0);
	identify(admin, CNS_NAMESPACE, 1, &page);
	target.lba_bytes = 1u << page.ns.formats[page.ns.format & 15].block_shift;
	return page.ns.blocks * target.lba_bytes;
}
