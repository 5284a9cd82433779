/* NVMe/RDMA: what connecting (rdma.c) and the data path (rdma_io.c) share. */
#pragma once

#include "ip.h"

#include <pollux/iobuf.h>
#include <pollux/rdma.h>
#include <pollux/spec/nvme_rdma.h>

enum { RDMA_MAX_DESCRIPTORS = 16 };

/* What the device reads, in DMA memory. The list is sent only for scattered data. */
struct rdma_capsule {
	struct plx_nvme_sqe sqe;
	struct plx_nvme_keyed_sgl list[RDMA_MAX_DESCRIPTORS];
};

/* Goes with the slot, and the capsule, of the same index. */
struct rdma_command {
	struct plx_list link;
	struct ibv_sge sges[PLX_RDMA_MAX_SGES];
	uint8_t sge_count;
	bool is_read, is_sent, is_answered;
	uint8_t fuse;
	uint16_t status;
	uint32_t position; /* in the send queue */
	uint64_t result;
	struct rdma_qpair *queue;
	void *bounce; /* a copy of data that the device cannot reach as it lies */
	struct plx_iobuf_wait wait;
	/* Only with `fuse`. */
	struct rdma_command *other_half;
	bool is_ready;
};

/* Zeroed for each connection. */
struct rdma_link {
	struct plx_rdma_connection connection;
	struct plx_rdma_cq cq;
	struct plx_rdma_receiver responses;
	struct plx_rdma_memory *memory;
	struct rdma_command *commands;
	struct rdma_capsule *capsules;
	uint32_t capsule_key, in_capsule_bytes, max_descriptors;
	/* Commands to be posted, and those that the device may still be reading, in order. */
	struct plx_list to_send, sending;
	struct plx_flush flush;
	struct plx_iobuf_user buffers;
	struct rdma_command *first_half; /* of the fused pair that is being submitted */

	/* In control tasks: the last event of connection management. */
	bool has_event, is_established, has_ended;
	enum rdma_cm_event_type event;
	union {
		struct plx_nvme_rdma_accept accept;
		struct plx_nvme_rdma_reject reject;
	};
};

struct rdma_qpair {
	struct plx_nvme_qpair base;
	struct rdma_link link;
};

static inline struct rdma_qpair *rdma_qpair_of(struct plx_nvme_qpair *qpair)
{
	return plx_container_of(qpair, struct rdma_qpair, base);
}

/* On the reactor. */
void nvme_rdma_submit(struct plx_nvme_qpair *qpair, struct nvme_slot *slot,
		      const struct plx_nvme_call *call);
void nvme_rdma_send(struct plx_flush *flush);
void nvme_rdma_handle(struct plx_rdma_cq *cq, const struct ibv_wc *completions, unsigned count);
/* Takes a `struct rdma_qpair`, once its connection has gone. */
void nvme_rdma_forget_commands(void *arg);
