/* How tcpload connects: one blocking command at a time. */
#pragma once

#include "die.h"
#include "tcp_wire.h"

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
	uint16_t cntlid;
} target = { .subnqn = "nqn.2016-06.io.spdk:cnode1", .port = 4420 };

static inline void send_all(int fd, const void *buffer, size_t length)
{
	if (length && send(fd, buffer, length, MSG_NOSIGNAL) != (ssize_t)length)
		die("connection lost during set-up");
}

static inline void receive_all(int fd, void *buffer, size_t length)
{
	if (length && recv(fd, buffer, length, MSG_WAITALL) != (ssize_t)length)
		die("connection lost during set-up");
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
static inline uint64_t execute(int fd, struct command c, const void *out, void *in, unsigned bytes)
{
	frame_command(&c, bytes, out);
	send_all(fd, &c, sizeof(c));
	send_all(fd, out, out ? bytes : 0);
	for (;;) {
		union short_pdu pdu;
		char padding[256];

		receive_all(fd, &pdu, sizeof(pdu));
		if (pdu.h.type == CAPSULE_RESP) {
			if (pdu.response.status >> 1)
				die("opcode %#x failed with status %#x", c.opcode,
				    pdu.response.status >> 1);
			return pdu.response.result;
		}
		if (pdu.h.type != C2H_DATA || !in || pdu.h.pdo < sizeof(pdu) ||
		    pdu.data.offset + (uint64_t)pdu.data.length > bytes)
			die("unexpected PDU type %u during set-up", pdu.h.type);
		receive_all(fd, padding, pdu.h.pdo - sizeof(pdu));
		receive_all(fd, (char *)in + pdu.data.offset, pdu.data.length);
		if (pdu.h.flags & SUCCESS)
			return 0;
	}
}

static inline int open_connection(void)
{
	struct sockaddr_in to = loopback(target.port);
	struct ic_pdu ic = { .h = { ICREQ, 0, sizeof(ic), 0, sizeof(ic) } };
	struct timeval patience = { .tv_sec = 10 };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	if (connect(fd, (void *)&to, sizeof(to)))
		die("connect to port %u: %s", target.port, strerror(errno));
	send_all(fd, &ic, sizeof(ic));
	receive_all(fd, &ic, sizeof(ic));
	if (ic.h.type != ICRESP)
		die("no ICResp");
	target.max_h2c_bytes = ic.max_data;
	return fd;
}

static inline int connect_queue(unsigned qid, unsigned entries)
{
	struct {
		char hostid[16];
		uint16_t cntlid;
		char reserved[238], subnqn[256], hostnqn[256], reserved2[256];
	} data = { "tcpload", target.cntlid, .hostnqn = "nqn.2016-06.org.example:tcpload" };
	struct command c = { .opcode = OP_FABRICS,
			     .nsid = CONNECT,
			     .cdw = { qid << 16, (entries - 1) | NO_SQ_FLOW_CONTROL << 16 } };
	int fd = open_connection();

	snprintf(data.subnqn, sizeof(data.subnqn), "%s", target.subnqn);
	target.cntlid = execute(fd, c, &data, NULL, sizeof(data));
	return fd;
}

static inline uint64_t access_property(int admin, unsigned how, unsigned offset, unsigned value)
{
	struct command c = { .opcode = OP_FABRICS, .nsid = how, .cdw = { 0, offset, value } };

	return execute(admin, c, NULL, NULL, 0);
}

static inline void identify(int admin, unsigned cns, unsigned nsid, union identify *page)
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
	int admin = connect_queue(0, 32);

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
