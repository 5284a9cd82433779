/* Splitting and merging of blocks. Merging is put off until a request cannot be met without it. */
#include "buddy.h"

static void list_free(struct buddy *buddy, struct buddy_page *page, unsigned order)
{
	page->order = order;
	plx_list_prepend(&buddy->free[order], &page->link);
}

void buddy_init(struct buddy *buddy, char *base, size_t bytes, struct buddy_page *pages)
{
	*buddy = (struct buddy){ .base = base, .bytes = bytes, .pages = pages };
	for (unsigned order = 0; order < BUDDY_ORDERS; order++)
		plx_list_init(&buddy->free[order]);
	for (size_t left = bytes; left; left -= PLX_IOBUF_MAX_BYTES)
		list_free(buddy, &pages[(left - PLX_IOBUF_MAX_BYTES) >> BUDDY_PAGE_SHIFT],
			  BUDDY_ORDERS - 1);
}

static void merge(struct buddy *buddy, size_t index, unsigned order)
{
	for (; order < BUDDY_ORDERS - 1; order++) {
		size_t span = (size_t)1 << order;
		struct buddy_page *other = &buddy->pages[index ^ span];

		if (!plx_list_is_linked(&other->link) || other->order != order)
			break;
		plx_list_remove(&other->link);
		index &= ~span;
	}
	list_free(buddy, &buddy->pages[index], order);
}

static void merge_cached(struct buddy *buddy)
{
	for (unsigned order = 0; order < BUDDY_ORDERS; order++) {
		for (struct buddy_page *page = buddy->cache[order]; page; page = page->cached)
			merge(buddy, (size_t)(page - buddy->pages), order);
		buddy->cache[order] = NULL;
	}
}

static void *split(struct buddy *buddy, unsigned order)
{
	for (unsigned found = order; found < BUDDY_ORDERS; found++) {
		struct buddy_page *page =
			plx_list_pop(&buddy->free[found], struct buddy_page, link);

		if (!page)
			continue;
		for (unsigned half = order; half < found; half++)
			list_free(buddy, page + ((size_t)1 << half), half);
		return buddy_address(buddy, page);
	}
	return NULL;
}

void *buddy_get(struct buddy *buddy, unsigned order)
{
	void *block = buddy_get_cached(buddy, order);

	if (!block)
		block = split(buddy, order);
	if (block)
		return block;
	merge_cached(buddy);
	return split(buddy, order);
}
