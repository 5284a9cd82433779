/*
 * The data path. A reactor hands I/O to librbd, whose calls only queue it. librbd's threads put
 * what has finished on the channel's list, and whoever finds that empty sends the one message that
 * collects it all. There is no poller, so a reactor that is only waiting for Ceph sleeps.
 */
#include "internal.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* librbd counts the bytes of a request in an int, and holds a request for each object. */
#define MAX_RANGE_BYTES (1024 * PLX_MIB)
/* Its default rbd_discard_granularity_bytes: it ignores what is smaller. */
#define DISCARD_BYTES (64 * PLX_KIB)

struct channel {
	struct disk *disk;
	struct plx_reactor *reactor;
	struct plx_message collect;
	_Atomic(struct request *) finished; /* the newest first */
};

/* In the I/O's scratch space. */
struct request {
	struct request *next;
	struct channel *channel;
	/*
	 * Where a read lands. librbd's threads block SIGBUS, so they must not touch the memory of a
	 * VM, which may be taken away. Writes are copied during the call, on the reactor.
	 */
	char *buffer;
	ssize_t result;
	uint64_t mismatch_offset;
};

_Static_assert(sizeof(struct request) <= PLX_IO_SCRATCH_BYTES, "a request fits the scratch space");

void io_set_limits(struct disk *disk)
{
	struct plx_bdev_info *info = &disk->bdev.info;
	uint64_t range_blocks = MAX_RANGE_BYTES / info->block_size;

	/* Without a cache every write is durable when it ends. With one, a flush follows FUA. */
	disk->bdev.limits = (struct plx_bdev_limits){
		.types = PLX_IO_READ_WRITE | PLX_IO_BIT(PLX_IO_UNMAP) |
			 PLX_IO_BIT(PLX_IO_WRITE_ZEROES) | PLX_IO_BIT(PLX_IO_COMPARE_AND_WRITE) |
			 (info->has_write_cache ? PLX_IO_BIT(PLX_IO_FLUSH) : 0),
		.max_bytes = MAX_RANGE_BYTES / 16,
		.max_unmap_blocks = range_blocks,
		.max_zeroes_blocks = range_blocks,
		.max_compare_and_write_blocks = plx_max(disk->stripe_bytes / info->block_size, 1),
	};
	if (DISCARD_BYTES % info->block_size == 0)
		info->preferred_unmap_alignment = info->preferred_unmap_granularity =
			DISCARD_BYTES / info->block_size;
}

static bool dirties_cache(const struct disk *disk, const struct plx_bdev_io *io)
{
	return disk->bdev.info.has_write_cache && io->type != PLX_IO_READ &&
	       io->type != PLX_IO_FLUSH;
}

static enum plx_io_status status_of(const struct disk *disk, ssize_t result)
{
	switch (result) {
	case -EILSEQ:
		return PLX_IO_MISCOMPARE;
	case -ENOSPC:
	case -EDQUOT:
		return PLX_IO_NO_SPACE;
	case -EROFS:
		return PLX_IO_READ_ONLY;
	default:
		plx_log_limited(PLX_LOG_ERROR, "I/O to the image %s/%s failed: %s",
				IMAGE_NAME(disk),
				result == -ESHUTDOWN ? "Ceph has blocklisted this client"
						     : strerror((int)-result));
		return PLX_IO_FAILED;
	}
}

static enum plx_io_status finish(struct disk *disk, struct plx_bdev_io *io, struct request *request)
{
	enum plx_io_status status =
		request->result < 0 ? status_of(disk, request->result) : PLX_IO_OK;
	size_t bytes = io->num_blocks * disk->bdev.info.block_size;

	if (io->type == PLX_IO_READ && status == PLX_IO_OK) {
		/* It is short if the image has just shrunk. */
		if ((size_t)request->result == bytes)
			plx_iov_scatter(io->iov, io->iov_count, 0, request->buffer, bytes);
		else
			status = PLX_IO_OUT_OF_RANGE;
	}
	free(request->buffer);
	if (dirties_cache(disk, io))
		disk->writes_ended++;
	return status;
}

static void collect(struct plx_message *message)
{
	struct channel *channel = plx_container_of(message, struct channel, collect);
	struct request *oldest = NULL, *next;

	for (struct request *each = atomic_exchange(&channel->finished, NULL); each; each = next) {
		next = each->next;
		each->next = oldest;
		oldest = each;
	}
	for (; oldest; oldest = next) {
		struct plx_bdev_io *io = plx_container_of(oldest, struct plx_bdev_io, scratch);

		next = oldest->next;
		plx_bdev_complete(io, finish(channel->disk, io, oldest));
	}
}

/* On one of librbd's threads. The channel lasts until the request is collected. */
static void on_completion(rbd_completion_t completion, void *arg)
{
	struct request *request = arg, *newest = NULL;
	struct channel *channel = request->channel;

	request->result = ceph.rbd_aio_get_return_value(completion);
	ceph.rbd_aio_release(completion);
	do
		request->next = newest;
	while (!atomic_compare_exchange_weak(&channel->finished, &newest, request));
	if (!newest)
		plx_reactor_send(channel->reactor, &channel->collect);
}

static ssize_t start(const struct disk *disk, struct plx_bdev_io *io, struct request *request,
		     rbd_completion_t completion)
{
	uint64_t offset = io->offset_blocks * disk->bdev.info.block_size;
	uint64_t bytes = io->num_blocks * disk->bdev.info.block_size;
	rbd_image_t image = disk->image;

	switch (io->type) {
	case PLX_IO_READ:
		request->buffer = malloc(bytes);
		return request->buffer ? ceph.rbd_aio_read(image, offset, bytes, request->buffer,
							   completion)
				       : -ENOMEM;
	case PLX_IO_WRITE:
		return ceph.rbd_aio_writev(image, io->iov, (int)io->iov_count, offset, completion);
	case PLX_IO_FLUSH:
		return ceph.rbd_aio_flush(image, completion);
	case PLX_IO_UNMAP:
		return ceph.rbd_aio_discard(image, offset, bytes, completion);
	case PLX_IO_WRITE_ZEROES:
		return ceph.rbd_aio_write_zeroes(
			image, offset, bytes, completion,
			io->flags & PLX_IO_MAY_UNMAP ? 0 : RBD_WRITE_ZEROES_FLAG_THICK_PROVISION,
			0);
	default:
		return ceph.rbd_aio_compare_and_write(image, offset, bytes, io->iov[0].iov_base,
						      io->iov[1].iov_base, completion,
						      &request->mismatch_offset, 0);
	}
}

/* An OSD compares and writes within one object. Other I/O need not be split at those bounds. */
static bool can_be_atomic(const struct disk *disk, const struct plx_bdev_io *io)
{
	uint32_t block_size = disk->bdev.info.block_size;
	uint64_t unit_bytes = ceph.compares_one_sector ? CEPH_SECTOR_BYTES : disk->stripe_bytes;

	return io->offset_blocks * block_size % unit_bytes + io->num_blocks * block_size <=
	       unit_bytes;
}

enum plx_io_status io_submit_to_ceph(void *context, struct plx_bdev_io *io)
{
	struct channel *channel = context;
	struct disk *disk = channel->disk;
	struct request *request = (struct request *)io->scratch;
	rbd_completion_t completion;

	if (io->type == PLX_IO_COMPARE_AND_WRITE && !can_be_atomic(disk, io))
		return PLX_IO_UNSUPPORTED;
	*request = (struct request){ .channel = channel };
	if (ceph.rbd_aio_create_completion(request, on_completion, &completion))
		return PLX_IO_FAILED;
	if (dirties_cache(disk, io))
		disk->writes_begun++;
	ssize_t result = start(disk, io, request, completion);
	if (result >= 0)
		return PLX_IO_PENDING;
	ceph.rbd_aio_release(completion);
	request->result = result;
	return finish(disk, io, request);
}

int io_open_channel(struct plx_bdev *bdev, struct plx_reactor *reactor,
		    struct plx_bdev_channel *own, void **context, struct plx_error *error)
{
	struct channel *channel = malloc(sizeof(*channel));

	if (!channel)
		return plx_fail_no_memory(error);
	*channel = (struct channel){ disk_of(bdev), reactor, { .run = collect } };
	*context = channel;
	return 0;
}

void io_close_channel(struct plx_bdev *bdev, struct plx_reactor *reactor, void *context)
{
	free(context);
}
