/* A buddy allocator of pages. Its records lie outside the memory, where no device can write. */
#pragma once

#include <pollux/iobuf.h>

enum {
	BUDDY_PAGE_SHIFT = 12,
	BUDDY_ORDERS = 11, /* a block of order N has 2^N pages */
};
_Static_assert((PLX_PAGE_BYTES << (BUDDY_ORDERS - 1)) == PLX_IOBUF_MAX_BYTES, "the top order");

struct buddy_page {
	struct plx_list link;	   /* while it begins a free block */
	struct buddy_page *cached; /* while it begins a cached one */
	unsigned order;
};

struct buddy {
	char *base;
	size_t bytes;
	struct buddy_page *pages;
	/* Blocks that were put back and not yet merged, the warmest first. */
	struct buddy_page *cache[BUDDY_ORDERS];
	struct plx_list free[BUDDY_ORDERS];
};

/* `bytes` is a multiple of PLX_IOBUF_MAX_BYTES, and `pages` has a zeroed record for each page. */
void buddy_init(struct buddy *buddy, char *base, size_t bytes, struct buddy_page *pages);
void *buddy_get(struct buddy *buddy, unsigned order);

static inline unsigned buddy_order(size_t bytes)
{
	return bytes <= PLX_PAGE_BYTES ? 0 : 64 - BUDDY_PAGE_SHIFT - __builtin_clzl(bytes - 1);
}

static inline bool buddy_owns(const struct buddy *buddy, const void *block)
{
	return (uintptr_t)block - (uintptr_t)buddy->base < buddy->bytes;
}

static inline void *buddy_address(const struct buddy *buddy, const struct buddy_page *page)
{
	return buddy->base + ((size_t)(page - buddy->pages) << BUDDY_PAGE_SHIFT);
}

static inline void *buddy_get_cached(struct buddy *buddy, unsigned order)
{
	struct buddy_page *page = buddy->cache[order];

	if (!page)
		return NULL;
	buddy->cache[order] = page->cached;
	return buddy_address(buddy, page);
}

static inline void buddy_put(struct buddy *buddy, void *block, unsigned order)
{
	struct buddy_page *page = &buddy->pages[((char *)block - buddy->base) >> BUDDY_PAGE_SHIFT];

	page->cached = buddy->cache[order];
	buddy->cache[order] = page;
}
