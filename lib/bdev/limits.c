/* What a driver's limits allow in one I/O. */
#include "internal.h"

bool bdev_has_data_limits(const struct plx_bdev_limits *limits)
{
	return limits->alignment > 1 || limits->max_segments || limits->max_bytes ||
	       limits->boundary_blocks || limits->needs_page_list;
}

static uint64_t or_unlimited(uint64_t limit)
{
	return limit ? limit : UINT64_MAX;
}

uint64_t bdev_max_blocks(const struct plx_bdev *bdev, enum plx_io_type type, uint64_t offset_blocks)
{
	const struct plx_bdev_limits *limits = &bdev->limits;

	if (type == PLX_IO_UNMAP)
		return or_unlimited(limits->max_unmap_blocks);
	if (type == PLX_IO_WRITE_ZEROES)
		return or_unlimited(limits->max_zeroes_blocks);
	uint64_t most = limits->max_bytes ? limits->max_bytes / bdev->info.block_size : UINT64_MAX;
	uint32_t boundary = limits->boundary_blocks;

	if (type == PLX_IO_COMPARE_AND_WRITE)
		most = or_unlimited(limits->max_compare_and_write_blocks);
	return boundary ? plx_min(most, boundary - offset_blocks % boundary) : most;
}

static bool is_aligned(const struct iovec *segment, uint32_t alignment)
{
	return !alignment || !(((uintptr_t)segment->iov_base | segment->iov_len) & (alignment - 1));
}

static bool meet_on_page_boundary(const struct iovec *first, const struct iovec *second)
{
	uintptr_t end = (uintptr_t)first->iov_base + first->iov_len;

	return !((end | (uintptr_t)second->iov_base) % PLX_PAGE_BYTES);
}

uint32_t bdev_usable_segments(const struct plx_bdev_limits *limits, const struct iovec *iov,
			      uint32_t count)
{
	uint32_t most = plx_min(count, or_unlimited(limits->max_segments));

	for (uint32_t i = 0; i < most; i++) {
		if (!iov[i].iov_len || !is_aligned(&iov[i], limits->alignment) ||
		    (i && limits->needs_page_list && !meet_on_page_boundary(&iov[i - 1], &iov[i])))
			return i;
	}
	return most;
}

bool bdev_fits(const struct plx_bdev_channel *channel, const struct plx_bdev_io *io)
{
	const struct plx_bdev *bdev = channel->bdev;

	if (!(bdev->limits.types & PLX_IO_BIT(io->type)))
		return false;
	if (io->type == PLX_IO_FLUSH)
		return true;
	if (io->num_blocks > bdev_max_blocks(bdev, io->type, io->offset_blocks))
		return false;
	return !channel->has_data_limits || !(BDEV_DATA_TYPES & PLX_IO_BIT(io->type)) ||
	       bdev_usable_segments(&bdev->limits, io->iov, io->iov_count) == io->iov_count;
}
