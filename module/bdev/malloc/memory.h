/* The memory of a RAM disk: a memfd of its own, so that another process can be given it. */
#pragma once

#include <pollux/env.h>

struct ram {
	struct plx_mem_region region;
	int fd;
};

/* Zeroed, and registered for DMA. All block: call them without the control lock. */
int ram_create(struct ram *ram, uint64_t bytes, int numa_node, struct plx_error *error);
/* Another daemon's, which is still in use. Takes `fd`. */
int ram_adopt(struct ram *ram, int fd, uint64_t bytes, struct plx_error *error);
void ram_destroy(struct ram *ram);
