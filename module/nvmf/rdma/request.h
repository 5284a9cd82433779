/* A command, as receiving (request.c) and sending (send.c) share it. */
#pragma once

#include "rdma.h"

#include <stdlib.h>

enum { RDMA_MAX_SPARE_REQUESTS = 2048 };

/* Where a request's data lies. */
enum rdma_store { RDMA_NOWHERE, RDMA_IN_CAPSULE, RDMA_IN_POOL, RDMA_ON_HEAP };

struct rdma_request {
	struct plx_nvmf_request nvmf;
	struct iovec data;
	union {
		struct rdma_request *next_spare;
		struct plx_list link;
	};
	uint32_t capsule;     /* the number of the receive buffer, while the data is in it */
	uint32_t position;    /* of its last work request in the send queue */
	uint32_t moved_bytes; /* by the pieces before `next_piece` */
	uint16_t status;
	uint8_t store; /* enum rdma_store */
	uint8_t next_piece;
	uint8_t reads; /* posted, and not yet complete */
	struct rdma_sgl sgl;
	struct plx_iobuf_wait wait;
};
_Static_assert(sizeof(struct rdma_request) <= 832, "a batch of requests should fit the L1 cache");

/* For a request that holds no data. */
static inline void rdma_request_put(struct rdma_queue *rdma, struct rdma_request *request)
{
	struct rdma_group *group = rdma->group;

	rdma->request_count--;
	if (plx_unlikely(group->spare_count == RDMA_MAX_SPARE_REQUESTS)) {
		free(request);
		return;
	}
	request->next_spare = group->spares;
	group->spares = request;
	group->spare_count++;
}
