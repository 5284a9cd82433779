/* A command in the NVMe/TCP transport. */
#pragma once

#include "tcp.h"

struct tcp_request {
	struct plx_nvmf_request nvmf;
	struct iovec data;
	void *buffer; /* NULL while it holds none */
	uint32_t buffer_bytes, received_bytes;
	bool is_on_heap, is_solicited;
	uint16_t status; /* a fault to report once the host has sent all its data */
	union {
		struct tcp_request *next_spare;
		struct plx_list link;
	};
	struct plx_tcp_transfer transfer; /* an R2T or a C2HData */
	struct plx_tcp_response response;
	struct plx_pdu_out transfer_out, response_out;
	struct plx_iobuf_wait wait;
};
_Static_assert(sizeof(struct tcp_request) <= 832, "a batch of requests should fit the L1 cache");

/* For a takeover, on the reactor. The first gives NULL, and the second false, without memory. */
struct tcp_request *tcp_request_new(struct tcp_queue *tcp);
bool tcp_request_hold_data(struct tcp_request *request, uint32_t bytes);
/* Answers a deferred request that has a status, executes one that has its data, or gets a buffer.
 */
void tcp_request_proceed(struct tcp_request *request);
