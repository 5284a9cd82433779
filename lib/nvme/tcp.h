/* NVMe/TCP: what connecting (tcp.c) and the data path (tcp_io.c) share. */
#pragma once

#include "fabrics.h"

#include <pollux/pdu.h>

/* The most data in one PDU of ours. Under a data digest, each has to be copied. */
#define TCP_MAX_PDU_DATA_BYTES (128 * PLX_KIB)

/* Goes with the slot of the same index. It has one PDU at a time on the way out. */
struct tcp_command {
	struct plx_pdu_out out;
	union {
		struct plx_tcp_command capsule;
		struct plx_tcp_transfer transfer;
	};
	struct tcp_qpair *queue;
	struct iovec stable_copy; /* of the PDU's data; its base is NULL when there is none */
	uint32_t moved_bytes;	  /* received, or handed to the stream */
	uint32_t asked_bytes;	  /* where the last R2T ends */
	uint16_t failure;	  /* the status to end with, once nothing is on the way out */
	bool is_sending, is_answered, is_read;
};

struct tcp_qpair {
	struct plx_nvme_qpair base;
	struct tcp_command *commands;
	uint32_t in_capsule_bytes, max_h2c_bytes;
	struct plx_pdu_stream stream;

	struct plx_pdu_out ic_out;
	struct plx_tcp_ic ic_request, ic_response;
	_Atomic bool has_ic_response;
};

static inline struct tcp_qpair *tcp_qpair_of(struct plx_nvme_qpair *qpair)
{
	return plx_container_of(qpair, struct tcp_qpair, base);
}

extern const struct plx_pdu_stream_ops nvme_tcp_stream_ops;

/* The ways in which a TLS identity and key may be derived, in order of preference. */
enum { TCP_PSK_FORMS = 4 };

/* Yields. On a socket that has just connected. -EKEYREJECTED means that another form may do. */
int nvme_tcp_start_tls(struct tcp_qpair *queue, unsigned form, struct plx_error *error);

void nvme_tcp_command_init(struct tcp_command *command, struct tcp_qpair *queue);
void nvme_tcp_submit(struct plx_nvme_qpair *qpair, struct nvme_slot *slot,
		     const struct plx_nvme_call *call);
