/* What a host sends, checked: its connection request, and a command's data pointer. */
#pragma once

#include <pollux/nvmf_transport.h>
#include <pollux/spec/nvme_rdma.h>

enum { RDMA_MAX_DESCRIPTORS = 16 };

struct rdma_piece {
	uint64_t address;
	uint32_t bytes, key;
};

struct rdma_sgl {
	uint8_t count; /* 0 if the data is in the capsule, at `offset` */
	bool invalidates;
	union {
		uint32_t offset;
		uint32_t key_to_invalidate;
	};
	/* None is empty, and they add up to the command's length. */
	struct rdma_piece pieces[RDMA_MAX_DESCRIPTORS];
};

/* Returns 0 and the queue's depth, or the status to reject the connection with. */
uint16_t nvmf_rdma_parse_request(const void *data, size_t bytes,
				 const struct plx_nvmf_transport_options *options, uint32_t *depth);
/* For a prepared command that has data; `body` follows it in the capsule. Returns a status. */
uint16_t nvmf_rdma_parse_sgl(const struct plx_nvmf_request *nvmf, const void *body,
			     uint32_t body_bytes, struct rdma_sgl *sgl);
