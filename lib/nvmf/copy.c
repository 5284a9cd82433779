/*
 * Copy, within one namespace, on the queue's reactor. It reads and writes through one buffer, and
 * makes one I/O a pass, so that a long one on a RAM disk does not hold up its reactor. Each I/O is
 * admitted afresh, so a host that is fenced off stops copying.
 */
#include "io.h"
#include "sharing.h"

#include <pollux/iobuf.h>

#define CHUNK_BYTES (128 * PLX_KIB) /* no block is longer */
#define HEAP_CHUNK_BYTES (8 * PLX_KIB)
#define MAX_COPY_BYTES (32 * PLX_MIB)

struct copy {
	struct plx_nvmf_request *request;
	struct plx_iobuf_user buffers;
	uint32_t buffer_bytes;
	bool is_on_heap;
	struct iovec chunk;
	uint64_t destination;
	uint8_t write_flags;
	uint32_t index, count; /* of the range in hand, and of all */
	struct range {
		uint64_t first;
		uint32_t blocks;
	} ranges[]; /* what is left of each */
};

static uint32_t max_blocks(const struct nvmf_namespace *ns)
{
	return MAX_COPY_BYTES >> ns->block_shift;
}

static uint32_t max_range_blocks(const struct nvmf_namespace *ns)
{
	return plx_min(max_blocks(ns), UINT16_MAX);
}

void nvmf_copy_identify(const struct nvmf_namespace *ns, struct plx_nvme_id_ns *id)
{
	id->mssrl = max_range_blocks(ns);
	id->mcl = max_blocks(ns);
	id->msrc = PLX_NVME_COPY_MAX_RANGES - 1;
}

static uint32_t range_count(const struct plx_nvmf_request *request)
{
	return PLX_NVME_COPY_RANGES(request->sqe.cdw12);
}

uint16_t nvmf_copy_prepare(struct plx_nvmf_request *request)
{
	const struct nvmf_namespace *ns;

	if (PLX_NVME_COPY_FORMAT(request->sqe.cdw12))
		return NVMF_BAD_FIELD;
	request->length = range_count(request) * sizeof(struct plx_nvme_copy_range);
	return admit(request, &ns);
}

/* ---- Copying ---- */

static struct copy *copy_of(const struct plx_nvmf_request *request)
{
	return plx_container_of(request->io.iov, struct copy, chunk);
}

/* A failure's result is the first range that was not wholly copied. */
static void finish(struct copy *copy, uint16_t status)
{
	struct plx_nvmf_request *request = copy->request;

	request->result = status ? copy->index : 0;
	if (copy->is_on_heap)
		free(copy->chunk.iov_base);
	else
		plx_iobuf_put(&copy->buffers, copy->chunk.iov_base, copy->buffer_bytes);
	free(copy);
	nvmf_request_complete(request, status);
}

static void step_ended(struct copy *copy, uint16_t status)
{
	struct plx_nvmf_request *request = copy->request;
	struct range *range = &copy->ranges[copy->index];
	uint64_t blocks = request->io.num_blocks;

	if (!status && request->io.type == PLX_IO_WRITE) {
		copy->destination += blocks;
		range->first += blocks;
		range->blocks -= blocks;
		copy->index += !range->blocks;
	}
	if (status || copy->index == copy->count)
		finish(copy, status);
	else
		plx_reactor_send(request->queue->reactor, &request->message);
}

static void disk_done(struct plx_bdev_io *io, enum plx_io_status status)
{
	step_ended(plx_container_of(io->iov, struct copy, chunk), settle(io, status));
}

static uint16_t start_step(struct copy *copy)
{
	struct plx_nvmf_request *request = copy->request;
	const struct range *range = &copy->ranges[copy->index];
	struct nvmf_namespace *ns = readmit(request);
	struct plx_bdev_io *io = &request->io;
	bool has_read = io->type == PLX_IO_READ;

	if (request->queue->state == NVMF_QUEUE_CLOSED)
		return PLX_NVME_ABORTED_SQ_DELETION;
	if (!ns)
		return nvmf_why_not_readmitted(request);
	io->type = has_read ? PLX_IO_WRITE : PLX_IO_READ;
	io->flags = has_read ? copy->write_flags : 0;
	io->offset_blocks = has_read ? copy->destination : range->first;
	io->num_blocks = plx_min(range->blocks, copy->buffer_bytes >> ns->block_shift);
	copy->chunk.iov_len = io->num_blocks << ns->block_shift;
	return submit(request, ns, disk_done);
}

static void step(struct plx_message *message)
{
	struct copy *copy = copy_of(plx_container_of(message, struct plx_nvmf_request, message));
	uint16_t status = start_step(copy);

	if (status != PLX_NVMF_PENDING)
		step_ended(copy, status);
}

/* The command already holds a buffer, so waiting for another could leave the pool stuck. */
static bool take_buffer(struct copy *copy, const struct nvmf_namespace *ns)
{
	plx_iobuf_user_init(&copy->buffers, PLX_IOBUF_DATA);
	copy->buffer_bytes = CHUNK_BYTES;
	copy->chunk.iov_base = plx_iobuf_get(&copy->buffers, CHUNK_BYTES, NULL);
	copy->is_on_heap = !copy->chunk.iov_base;
	if (copy->is_on_heap) {
		copy->buffer_bytes = plx_max(HEAP_CHUNK_BYTES, 1U << ns->block_shift);
		copy->chunk.iov_base = aligned_alloc(PLX_PAGE_BYTES, copy->buffer_bytes);
	}
	return copy->chunk.iov_base;
}

/* ---- Checking: one bad range fails the command before any block is written ---- */

static uint16_t load_ranges(struct copy *copy, const struct nvmf_namespace *ns)
{
	uint64_t total = 0;

	for (uint32_t i = 0; i < copy->count; i++) {
		struct plx_nvme_copy_range given = { 0 };

		nvmf_request_get(copy->request, i * sizeof(given), &given, sizeof(given));
		copy->ranges[i] = (struct range){ given.slba, given.nlb + 1U };
		total += copy->ranges[i].blocks;
		if (copy->ranges[i].blocks > max_range_blocks(ns) || total > max_blocks(ns))
			return PLX_NVME_SIZE_LIMIT_EXCEEDED | PLX_NVME_DNR;
	}
	if (!is_in_range(ns, copy->destination, total))
		return PLX_NVME_LBA_OUT_OF_RANGE | PLX_NVME_DNR;
	for (const struct range *range = copy->ranges; range < copy->ranges + copy->count;
	     range++) {
		if (!is_in_range(ns, range->first, range->blocks))
			return PLX_NVME_LBA_OUT_OF_RANGE | PLX_NVME_DNR;
		if (range->first < copy->destination + total &&
		    copy->destination < range->first + range->blocks)
			return PLX_NVME_OVERLAPPING_RANGE | PLX_NVME_DNR;
	}
	return PLX_NVME_SUCCESS;
}

uint16_t nvmf_copy_execute(struct plx_nvmf_request *request)
{
	const struct nvmf_namespace *ns = readmit(request);
	bool is_forced =
		request->sqe.rw.control & PLX_NVME_RW_FUA || request->io.flags & PLX_IO_FUA;

	if (!ns)
		return nvmf_why_not_readmitted(request);
	struct copy *copy = calloc(1, sizeof(*copy) + range_count(request) * sizeof(struct range));
	if (!copy)
		return PLX_NVME_INTERNAL_ERROR;
	copy->request = request;
	copy->destination = request->sqe.rw.slba;
	copy->write_flags = is_forced ? PLX_IO_FUA : 0;
	copy->count = range_count(request);

	uint16_t status = load_ranges(copy, ns);
	if (!status && !take_buffer(copy, ns))
		status = PLX_NVME_INTERNAL_ERROR;
	if (status) {
		free(copy);
		return status;
	}
	request->queue->tally.other_io++;
	request->io.iov = &copy->chunk;
	request->io.iov_count = 1;
	request->message.run = step;
	plx_reactor_send(request->queue->reactor, &request->message);
	return PLX_NVMF_PENDING;
}
