/* NVMe over RDMA: the private data of connection management, and the discovery log's values. */
#pragma once

#include <pollux/spec/nvme.h>

#define PLX_NVME_RDMA_RECFMT 0

struct plx_nvme_rdma_request {
	uint16_t recfmt, qid;
	uint16_t hrqsize; /* responses that the host can receive */
	uint16_t hsqsize; /* entries in its submission queue, 0-based */
	uint16_t cntlid;  /* of an I/O queue */
	uint8_t reserved[22];
};
PLX_NVME_ASSERT_SIZE(plx_nvme_rdma_request, 32);

struct plx_nvme_rdma_accept {
	uint16_t recfmt;
	uint16_t crqsize; /* commands that the controller can receive */
	uint8_t reserved[28];
};
PLX_NVME_ASSERT_SIZE(plx_nvme_rdma_accept, 32);

struct plx_nvme_rdma_reject {
	uint16_t recfmt, status;
};

enum plx_nvme_rdma_status {
	PLX_NVME_RDMA_INVALID_LENGTH = 1,
	PLX_NVME_RDMA_INVALID_RECFMT,
	PLX_NVME_RDMA_INVALID_QID,
	PLX_NVME_RDMA_INVALID_HSQSIZE,
	PLX_NVME_RDMA_INVALID_HRQSIZE,
	PLX_NVME_RDMA_NO_RESOURCES,
	PLX_NVME_RDMA_INVALID_IRD,
	PLX_NVME_RDMA_INVALID_ORD,
	PLX_NVME_RDMA_INVALID_CNTLID,
};

static inline const char *plx_nvme_rdma_status_text(uint16_t status)
{
	static const char *const texts[] = {
		[PLX_NVME_RDMA_INVALID_LENGTH] = "the private data is too short",
		[PLX_NVME_RDMA_INVALID_RECFMT] = "the private data has an unknown format",
		[PLX_NVME_RDMA_INVALID_QID] = "the queue ID is out of range",
		[PLX_NVME_RDMA_INVALID_HSQSIZE] = "the queue's size is out of range",
		[PLX_NVME_RDMA_INVALID_HRQSIZE] = "the host's receive queue is too small",
		[PLX_NVME_RDMA_NO_RESOURCES] = "the target is out of resources",
		[PLX_NVME_RDMA_INVALID_IRD] = "the host accepts too few RDMA reads",
		[PLX_NVME_RDMA_INVALID_ORD] = "the host wants too many RDMA reads",
		[PLX_NVME_RDMA_INVALID_CNTLID] = "the controller ID is unknown",
	};

	return status && status <= PLX_NVME_RDMA_INVALID_CNTLID ? texts[status] : "no known reason";
}

/* An SGL descriptor that points to a list of keyed ones in the capsule. */
#define PLX_NVME_SGL_LAST_SEGMENT_OFFSET (PLX_NVME_SGL_LAST_SEGMENT | PLX_NVME_SGL_DATA_OFFSET)

/* For `tsas.rdma` in a discovery entry. */
enum {
	PLX_NVME_RDMA_QPTYPE_CONNECTED = 1,
	PLX_NVME_RDMA_PRTYPE_UNSPECIFIED = 1,
	PLX_NVME_RDMA_CMS_IP = 1,
};
