/* The files behind DMA memory, for sharing it with another process. */
#include <pollux/env.h>

#include <rte_memory.h>

/* The forms that take no lock, since an observer runs inside the allocator's. */
int plx_dma_file_of(const void *memory, uint64_t *offset)
{
	const struct rte_memseg *segment = rte_mem_virt2memseg(memory, NULL);
	size_t segment_offset;

	if (!segment || rte_memseg_get_fd_offset_thread_unsafe(segment, &segment_offset))
		return -1;
	*offset = segment_offset + ((uintptr_t)memory - (uintptr_t)segment->addr);

	int fd = rte_memseg_get_fd_thread_unsafe(segment);
	return fd < 0 ? -1 : fd;
}
