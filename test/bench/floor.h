/* The disk behind a floor. */
#pragma once

#include "die.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>

enum { NULL_DISK_MIB = 256, HUGE_PAGE_BYTES = 2 << 20 };

static struct {
	char *data;
	uint64_t bytes;
	bool is_null; /* it keeps nothing, and every read comes from the start of `data` */
} disk;

/* A size of 0 asks for a null disk. */
static inline void disk_create(const char *mib_text)
{
	uint64_t mib = number_or_die("MIB", mib_text, 0, 1 << 20);

	disk.is_null = !mib;
	disk.bytes = (mib ?: NULL_DISK_MIB) << 20;
	disk.data = aligned_alloc(HUGE_PAGE_BYTES, disk.bytes);
	if (!disk.data)
		die("out of memory");
	madvise(disk.data, disk.bytes, MADV_HUGEPAGE);
	memset(disk.data, 1, disk.is_null ? HUGE_PAGE_BYTES : disk.bytes);
}
