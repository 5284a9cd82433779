/* One reactor's part of the budget. */
#pragma once

#include "buddy.h"

enum { IOBUF_CLASSES = PLX_IOBUF_NESTED + 1 };

/* Each class's reserve holds one buffer of the largest size. */
#define IOBUF_RESERVED_BYTES (IOBUF_CLASSES * PLX_IOBUF_MAX_BYTES)

struct iobuf_counts {
	uint64_t cache, main, retry;
};

struct iobuf_pool {
	struct plx_flush serve;
	struct plx_list waiting; /* users, in the order of their turns */
	size_t share_bytes, in_use_bytes;
	uint64_t wait_ticks, waits_ended;
	struct iobuf_counts counts[BUDDY_ORDERS];
	struct buddy common, reserves[IOBUF_CLASSES];
	/* A waiting user is first in line for this reserve, so that small requests cannot starve
	 * it. */
	bool is_reserve_awaited[IOBUF_CLASSES];
	struct buddy_page pages[];
};

/* On the pool's reactor: makes it the one that this reactor uses. */
void iobuf_pool_start(struct iobuf_pool *pool, char *memory, size_t bytes);
