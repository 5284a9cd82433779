/*
 * Jobs: I/O that the driver cannot take as it is. A job is cut into pieces that the driver can
 * take. That splits it, bounces its data, writes its zeroes, reads for its compare, and flushes for
 * its FUA. The driver never sees the job's own I/O, so the job lives in that I/O's scratch space.
 */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
	PIECE_SEGMENTS = 64,
	MAX_PIECES = 256,    /* on a channel */
	PIECES_PER_TURN = 8, /* of one job, before another job or poller has a turn */
	TURNS_PER_PASS = 32,
};
#define PIECE_MAX_BYTES PLX_MIB
/* Where segments would cut a piece shorter than this, copying costs less than more pieces. */
#define PIECE_MIN_BYTES (16 * PLX_KIB)

struct job {
	uint64_t cut_blocks;
	uint32_t pieces;	   /* that have not ended */
	enum plx_io_status status; /* the first failure, after which no more are cut */
	bool must_bounce, must_flush, is_queued;
};
_Static_assert(sizeof(struct job) <= PLX_IO_SCRATCH_BYTES, "a job fits the scratch space");

struct piece {
	struct plx_bdev_io io;
	struct plx_bdev_io *parent;
	struct plx_iobuf_wait wait;
	void *buffer; /* if it is bounced */
	struct iovec iov[PIECE_SEGMENTS];
};

void *bdev_zeroes;

static struct job *job_of(struct plx_bdev_io *io)
{
	return (struct job *)io->scratch;
}

static size_t bytes_of(const struct plx_bdev_io *io, uint64_t blocks)
{
	return blocks * io->channel->bdev->info.block_size;
}

/* ---- Pieces ---- */

static struct piece *piece_get(struct plx_bdev_channel *channel)
{
	struct piece *piece = plx_list_pop(&channel->spare_pieces, struct piece, io.link);

	if (!piece && channel->piece_count < MAX_PIECES && (piece = malloc(sizeof(*piece))))
		channel->piece_count++;
	return piece;
}

/* Where its data begins in its parent's. */
static size_t piece_offset_bytes(const struct piece *piece)
{
	return bytes_of(&piece->io, piece->io.offset_blocks - piece->parent->offset_blocks);
}

static bool piece_matches(const struct piece *piece)
{
	const struct plx_bdev_io *parent = piece->parent;
	size_t offset = piece_offset_bytes(piece), left = piece->iov[0].iov_len;
	const char *data = piece->buffer;

	for (uint32_t i = 0; i < parent->iov_count && left; i++) {
		size_t skip = plx_min(offset, parent->iov[i].iov_len);
		size_t bytes = plx_min(left, parent->iov[i].iov_len - skip);

		if (bytes && memcmp((const char *)parent->iov[i].iov_base + skip, data, bytes) != 0)
			return false;
		offset -= skip;
		data += bytes;
		left -= bytes;
	}
	return true;
}

static enum plx_io_status piece_deliver(const struct piece *piece)
{
	const struct plx_bdev_io *parent = piece->parent;

	if (parent->type == PLX_IO_COMPARE)
		return piece_matches(piece) ? PLX_IO_OK : PLX_IO_MISCOMPARE;
	plx_iov_scatter(parent->iov, parent->iov_count, piece_offset_bytes(piece), piece->buffer,
			piece->iov[0].iov_len);
	return PLX_IO_OK;
}

static void piece_end(struct piece *piece, enum plx_io_status status)
{
	struct plx_bdev_channel *channel = piece->io.channel;
	struct job *job = job_of(piece->parent);

	if (piece->buffer) {
		if (status == PLX_IO_OK && piece->io.type == PLX_IO_READ)
			status = piece_deliver(piece);
		plx_iobuf_put(&channel->buffers, piece->buffer, piece->iov[0].iov_len);
	}
	if (status == PLX_IO_NVME_ERROR && job->status == PLX_IO_OK)
		piece->parent->nvme_status = piece->io.nvme_status;
	/* A driver that cannot reach even DMA memory can do nothing for it. */
	if (job->status == PLX_IO_OK)
		job->status = status == PLX_IO_BOUNCE ? PLX_IO_FAILED : status;
	job->pieces--;
	plx_list_prepend(&channel->spare_pieces, &piece->io.link);
}

static enum plx_io_status piece_offer_in(struct piece *piece, void *buffer)
{
	const struct plx_bdev_io *parent = piece->parent;
	size_t bytes = bytes_of(parent, piece->io.num_blocks);

	piece->buffer = buffer;
	piece->iov[0] = (struct iovec){ buffer, bytes };
	piece->io.iov_count = 1;
	piece->io.flags &= ~PLX_IO_OWN_BUFFER;
	if (piece->io.type != PLX_IO_READ)
		plx_iov_gather(buffer, parent->iov, parent->iov_count, piece_offset_bytes(piece),
			       bytes);
	return bdev_offer(piece->io.channel, &piece->io);
}

static void piece_granted(struct plx_iobuf_wait *wait, void *buffer)
{
	struct piece *piece = plx_container_of(wait, struct piece, wait);

	plx_list_remove(&piece->io.link);
	enum plx_io_status status = piece_offer_in(piece, buffer);
	if (status != PLX_IO_PENDING)
		bdev_piece_done(&piece->io, status);
}

/* If `status` asks for it and the piece has the caller's data, offers it again in a buffer. */
static enum plx_io_status piece_bounce_if(struct piece *piece, enum plx_io_status status)
{
	struct plx_bdev_channel *channel = piece->io.channel;

	if (status != PLX_IO_BOUNCE || piece->buffer || piece->io.type == PLX_IO_FLUSH ||
	    !(BDEV_DATA_TYPES & PLX_IO_BIT(piece->parent->type)))
		return status;
	piece->wait.granted = piece_granted;
	void *buffer = plx_iobuf_get(&channel->buffers, bytes_of(&piece->io, piece->io.num_blocks),
				     &piece->wait);
	if (buffer)
		return piece_offer_in(piece, buffer);
	plx_list_append(&channel->pieces_without_buffer, &piece->io.link);
	return PLX_IO_PENDING;
}

/* ---- Cutting ---- */

static enum plx_io_type piece_type(const struct plx_bdev_io *io)
{
	if (io->channel->bdev->limits.types & PLX_IO_BIT(io->type))
		return io->type;
	return io->type == PLX_IO_COMPARE ? PLX_IO_READ : PLX_IO_WRITE;
}

/* Points the piece at its parent's own memory, perhaps shortening it. False if it must bounce. */
static bool piece_slice(struct piece *piece)
{
	const struct plx_bdev_io *parent = piece->parent;
	const struct plx_bdev *bdev = parent->channel->bdev;
	size_t offset = piece_offset_bytes(piece), wanted = bytes_of(parent, piece->io.num_blocks);
	uint32_t count = plx_iov_slice(piece->iov, PIECE_SEGMENTS, parent->iov, parent->iov_count,
				       offset, wanted);

	count = bdev_usable_segments(&bdev->limits, piece->iov, count);
	uint64_t blocks = plx_iov_bytes(piece->iov, count) / bdev->info.block_size;
	size_t bytes = bytes_of(parent, blocks);

	if (bytes < plx_min(wanted, PIECE_MIN_BYTES))
		return false;
	piece->io.num_blocks = blocks;
	piece->io.iov_count =
		plx_iov_slice(piece->iov, count, parent->iov, parent->iov_count, offset, bytes);
	return true;
}

/* Makes the piece the next of its job. False if it must bounce. */
static bool piece_cut(struct piece *piece)
{
	struct plx_bdev_io *parent = piece->parent, *io = &piece->io;
	const struct plx_bdev *bdev = parent->channel->bdev;
	const struct job *job = job_of(parent);

	io->type = piece_type(parent);
	io->flags = job->must_flush ? parent->flags & ~PLX_IO_FUA : parent->flags;
	io->offset_blocks = parent->offset_blocks + job->cut_blocks;
	io->num_blocks = plx_min(parent->num_blocks - job->cut_blocks,
				 bdev_max_blocks(bdev, io->type, io->offset_blocks));
	if (io->type == PLX_IO_COMPARE_AND_WRITE) {
		io->iov = parent->iov;
		io->iov_count = parent->iov_count;
	}
	if (!(BDEV_DATA_TYPES & PLX_IO_BIT(io->type)))
		return true;
	if (parent->type == PLX_IO_WRITE_ZEROES) {
		io->num_blocks = plx_min(io->num_blocks, BDEV_ZEROES_BYTES / bdev->info.block_size);
		piece->iov[0] = (struct iovec){ bdev_zeroes, bytes_of(io, io->num_blocks) };
		io->iov_count = 1;
		return true;
	}
	io->num_blocks = plx_min(io->num_blocks, PIECE_MAX_BYTES / bdev->info.block_size);
	return io->type == parent->type && !job->must_bounce && piece_slice(piece);
}

static void piece_start(struct piece *piece, struct plx_bdev_io *parent)
{
	struct job *job = job_of(parent);
	bool can_offer = true;

	piece->io = (struct plx_bdev_io){ .type = PLX_IO_FLUSH,
					  .iov = piece->iov,
					  .done = bdev_piece_done,
					  .channel = parent->channel };
	piece->parent = parent;
	piece->buffer = NULL;
	if (job->cut_blocks < parent->num_blocks)
		can_offer = piece_cut(piece);
	else
		job->must_flush = false;
	job->cut_blocks += piece->io.num_blocks;
	job->pieces++;

	enum plx_io_status status = piece_bounce_if(
		piece, can_offer ? bdev_offer(parent->channel, &piece->io) : PLX_IO_BOUNCE);
	if (status != PLX_IO_PENDING)
		piece_end(piece, status);
}

/* ---- Jobs ---- */

/* Its flush comes after every other piece has ended. */
static bool job_can_cut(struct plx_bdev_io *io)
{
	const struct job *job = job_of(io);

	return job->status == PLX_IO_OK &&
	       (job->cut_blocks < io->num_blocks || (job->must_flush && !job->pieces));
}

/* Queues it if there is more to cut. Gives its final status once there is nothing to wait for. */
static enum plx_io_status job_review(struct plx_bdev_io *io)
{
	struct job *job = job_of(io);
	bool can_cut = job_can_cut(io);

	if (can_cut && !job->is_queued)
		plx_list_append(&io->channel->jobs, &io->link);
	else if (!can_cut && job->is_queued)
		plx_list_remove(&io->link);
	job->is_queued = can_cut;
	return can_cut || job->pieces ? PLX_IO_PENDING : job->status;
}

static enum plx_io_status job_take_turn(struct plx_bdev_io *io)
{
	struct piece *piece;

	for (int i = 0; i < PIECES_PER_TURN && job_can_cut(io) && (piece = piece_get(io->channel));
	     i++)
		piece_start(piece, io);
	return job_review(io);
}

static bool can_take_turn(struct plx_bdev_channel *channel)
{
	if (plx_list_is_empty(&channel->jobs))
		return false;
	struct piece *piece = piece_get(channel);

	if (piece)
		plx_list_prepend(&channel->spare_pieces, &piece->io.link);
	return piece;
}

/* With no piece to be had, the end of one brings the next turn instead. */
static void go_on_next_pass(struct plx_bdev_channel *channel)
{
	if (!channel->next_pass.is_pending && can_take_turn(channel))
		plx_timer_start(&channel->next_pass, 0);
}

static struct plx_bdev_io *job_dequeue(struct plx_list *jobs)
{
	struct plx_bdev_io *io = plx_list_pop(jobs, struct plx_bdev_io, link);

	if (io)
		job_of(io)->is_queued = false;
	return io;
}

void bdev_jobs_run(struct plx_bdev_channel *channel)
{
	for (int turn = 0; turn < TURNS_PER_PASS && can_take_turn(channel); turn++) {
		struct plx_bdev_io *io = job_dequeue(&channel->jobs);
		bool is_alone = plx_list_is_empty(&channel->jobs);

		bdev_settle(io, job_take_turn(io));
		if (is_alone)
			break;
	}
	go_on_next_pass(channel);
}

enum plx_io_status bdev_job_start(struct plx_bdev_channel *channel, struct plx_bdev_io *io,
				  bool must_bounce)
{
	bool must_flush = io->flags & PLX_IO_FUA && channel->flushed_types & PLX_IO_BIT(io->type);

	*job_of(io) = (struct job){ .must_bounce = must_bounce, .must_flush = must_flush };
	enum plx_io_status status =
		plx_list_is_empty(&channel->jobs) ? job_take_turn(io) : job_review(io);
	go_on_next_pass(channel);
	return status;
}

void bdev_piece_done(struct plx_bdev_io *io, enum plx_io_status status)
{
	struct piece *piece = plx_container_of(io, struct piece, io);
	struct plx_bdev_io *parent = piece->parent;
	struct plx_bdev_channel *channel = io->channel;

	status = piece_bounce_if(piece, status);
	if (status == PLX_IO_PENDING)
		return;
	piece_end(piece, status);
	status = job_review(parent);
	if (!plx_list_is_empty(&channel->jobs))
		plx_flush_request(&channel->resume);
	bdev_settle(parent, status);
}

void bdev_jobs_abort(struct plx_bdev_channel *channel, enum plx_io_status status)
{
	for (struct plx_bdev_io *io; (io = job_dequeue(&channel->jobs));) {
		job_of(io)->status = status;
		bdev_settle(io, job_review(io));
	}
	for (struct piece *piece;
	     (piece = plx_list_pop(&channel->pieces_without_buffer, struct piece, io.link));) {
		plx_iobuf_cancel(&channel->buffers, &piece->wait);
		bdev_piece_done(&piece->io, status);
	}
}

static void run_next_pass(struct plx_timer *timer)
{
	bdev_jobs_run(plx_container_of(timer, struct plx_bdev_channel, next_pass));
}

/* A channel always has one piece, so that its jobs go on even when no more can be allocated. */
int bdev_jobs_init(struct plx_bdev_channel *channel)
{
	plx_list_init(&channel->jobs);
	plx_list_init(&channel->spare_pieces);
	plx_list_init(&channel->pieces_without_buffer);
	plx_iobuf_user_init(&channel->buffers, PLX_IOBUF_NESTED);
	channel->next_pass.fire = run_next_pass;

	struct piece *piece = piece_get(channel);
	if (!piece)
		return -ENOMEM;
	plx_list_append(&channel->spare_pieces, &piece->io.link);
	return 0;
}

void bdev_jobs_fini(struct plx_bdev_channel *channel)
{
	for (struct piece *piece;
	     (piece = plx_list_pop(&channel->spare_pieces, struct piece, io.link));)
		free(piece);
}
