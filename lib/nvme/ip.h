/* What the transports that use IP addresses share. */
#pragma once

#include "fabrics.h"

#include <pollux/sock.h>

struct nvme_ip_ctrlr {
	struct nvme_fabrics_ctrlr fabrics;
	/* Found anew for each admin queue, so that a name cannot lead its I/O queues elsewhere. */
	union plx_sock_address to, from;
};

static inline struct nvme_ip_ctrlr *nvme_ip_ctrlr_of(struct plx_nvme_ctrlr *ctrlr)
{
	return plx_container_of(ctrlr, struct nvme_ip_ctrlr, fabrics.base);
}

/* Fills in `to` and `from`. May yield. */
int nvme_ip_resolve(struct plx_nvme_ctrlr *ctrlr, struct plx_error *error);
/* Where a queue is to connect from; false if the user left that to the system. */
bool nvme_ip_source(const struct plx_nvme_qpair *qpair, union plx_sock_address *from);
