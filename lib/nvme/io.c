/*
 * The data path: command ids, waiting for one, and splitting.
 *
 * Requests wait only while no slot is free. A request that is split keeps its place in the fields
 * that it has no other use for: `result` counts the blocks not yet sent, `bytes` is how much of
 * `iov[0]` has been, and `call` holds the next block's address.
 */
#include "core.h"

_Static_assert(sizeof(struct plx_nvme_request) == 96, "the size that nvme.h gives");

static inline struct nvme_slot *take_slot(struct plx_nvme_qpair *qpair,
					  struct plx_nvme_request *request, uint8_t opcode)
{
	struct nvme_slot *slot = qpair->free_slots;

	qpair->free_slots = slot->next_free;
	qpair->outstanding++;
	slot->request = request;
	slot->opcode = opcode;
	slot->timeouts = 0;
	slot->submitted_ticks = plx_now();
	return slot;
}

static inline void set_data(struct nvme_slot *slot, const struct iovec *iov, uint32_t iov_count,
			    uint32_t skip, uint32_t bytes)
{
	slot->iov = iov;
	slot->iov_count = iov_count;
	slot->skip = skip;
	slot->bytes = bytes;
}

static inline struct plx_nvme_call block_call(uint8_t opcode, uint32_t nsid, uint64_t lba,
					      uint32_t blocks, uint16_t control)
{
	return (struct plx_nvme_call){ .opcode = opcode,
				       .nsid = nsid,
				       .cdw10 = (uint32_t)lba,
				       .cdw11 = (uint32_t)(lba >> 32),
				       .cdw12 = (uint32_t)control << 16 | (blocks - 1) };
}

static uint32_t next_part_blocks(const struct plx_nvme_request *request, uint64_t lba)
{
	const struct plx_nvme_ns *ns = request->split_ns;
	uint32_t most = ns->max_blocks;

	if (request->call.opcode == PLX_NVME_IO_DSM)
		most = ns->max_unmap_blocks;
	else if (request->call.opcode == PLX_NVME_IO_WRITE_ZEROES)
		most = ns->max_zeroes_blocks;
	else if (ns->boundary_blocks)
		most = plx_min(most, ns->boundary_blocks - (lba & (ns->boundary_blocks - 1)));
	return plx_min(request->result, most);
}

static void take_data(struct plx_nvme_request *request, struct nvme_slot *slot, uint32_t bytes)
{
	set_data(slot, request->iov, request->iov_count, request->bytes, bytes);
	request->bytes += bytes;
	while (request->iov_count > 1 && request->bytes >= request->iov->iov_len) {
		request->bytes -= request->iov->iov_len;
		request->iov++;
		request->iov_count--;
	}
}

static void send_part(struct plx_nvme_qpair *qpair, struct plx_nvme_request *request,
		      struct nvme_slot *slot)
{
	struct plx_nvme_call call = request->call;
	uint64_t lba = (uint64_t)call.cdw11 << 32 | call.cdw10;
	uint32_t blocks = next_part_blocks(request, lba);

	if (call.opcode == PLX_NVME_IO_DSM) {
		struct nvme_unmap *unmap = &qpair->unmaps[nvme_slot_index(slot)];

		unmap->range = (struct plx_nvme_dsm_range){ .num_blocks = blocks, .slba = lba };
		unmap->iov = (struct iovec){ &unmap->range, sizeof(unmap->range) };
		set_data(slot, &unmap->iov, 1, 0, sizeof(unmap->range));
		call.cdw10 = 0;
		call.cdw11 = PLX_NVME_DSM_DEALLOCATE;
	} else {
		take_data(request, slot,
			  request->iov ? blocks << request->split_ns->block_shift : 0);
		call.cdw12 |= blocks - 1;
	}
	request->call.cdw10 = (uint32_t)(lba + blocks);
	request->call.cdw11 = (uint32_t)((lba + blocks) >> 32);
	request->result -= blocks;
	request->parts++;
	/* To the back, so that one huge request does not hold up the rest. */
	if (request->result)
		plx_list_append(&qpair->waiting, &request->link);
	qpair->submit(qpair, slot, &call);
}

/* A fused pair is split in two as well, and its second part stays at the front of the line. */
static void send_half(struct plx_nvme_qpair *qpair, struct plx_nvme_request *request,
		      struct nvme_slot *slot)
{
	struct plx_nvme_call call = request->call;
	uint32_t blocks = (call.cdw12 & UINT16_MAX) + 1;

	take_data(request, slot, blocks << request->split_ns->block_shift);
	request->result -= blocks;
	request->parts++;
	if (request->result) {
		request->call.opcode = PLX_NVME_IO_WRITE;
		request->call.fuse = PLX_NVME_SQE_FUSE_SECOND;
		plx_list_prepend(&qpair->waiting, &request->link);
	}
	qpair->submit(qpair, slot, &call);
}

/* A lone free slot is put aside, so that nothing overtakes the pair and the next one wakes it. */
static bool find_two_slots(struct plx_nvme_qpair *qpair)
{
	struct nvme_slot *saved = qpair->saved_slot;

	qpair->saved_slot = NULL;
	if (saved) {
		saved->next_free = qpair->free_slots;
		qpair->free_slots = saved;
	} else if (!qpair->free_slots->next_free) {
		qpair->saved_slot = qpair->free_slots;
		qpair->free_slots = NULL;
	}
	return qpair->free_slots;
}

static void send_waiting(struct plx_nvme_qpair *qpair)
{
	while (qpair->free_slots && qpair->gate != NVME_GATE_CLOSED) {
		struct plx_nvme_request *request =
			plx_list_first(&qpair->waiting, struct plx_nvme_request, link);

		if (!request ||
		    (request->call.fuse == PLX_NVME_SQE_FUSE_FIRST && !find_two_slots(qpair)))
			return;
		plx_list_remove(&request->link);
		if (qpair->needs_timer)
			nvme_timeouts_start(qpair);
		struct nvme_slot *slot = take_slot(qpair, request, request->call.opcode);
		if (plx_unlikely(request->call.fuse)) {
			send_half(qpair, request, slot);
		} else if (request->split_ns) {
			send_part(qpair, request, slot);
		} else {
			set_data(slot, request->iov, request->iov_count, 0, request->bytes);
			qpair->submit(qpair, slot, &request->call);
		}
	}
}

void nvme_qpair_enqueue(struct plx_nvme_qpair *qpair, struct plx_nvme_request *request,
			const struct plx_nvme_call *call, const struct iovec *iov,
			uint32_t iov_count, uint32_t bytes)
{
	request->split_ns = NULL;
	request->call = *call;
	request->iov = iov;
	request->iov_count = iov_count;
	request->bytes = bytes;
	plx_list_append(&qpair->waiting, &request->link);
	send_waiting(qpair);
}

static bool enqueue_parts(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
			  struct plx_nvme_request *request, const struct plx_nvme_call *call,
			  const struct iovec *iov, uint32_t iov_count, uint64_t blocks)
{
	if (qpair->gate != NVME_GATE_OPEN)
		return false;
	request->split_ns = ns;
	request->call = *call;
	request->iov = iov;
	request->iov_count = iov_count;
	request->bytes = 0;
	request->result = blocks;
	request->parts = 0;
	request->status = PLX_NVME_SUCCESS;
	plx_list_append(&qpair->waiting, &request->link);
	send_waiting(qpair);
	return true;
}

/* The general way for any command on a range of blocks, even if one part will do. */
static __attribute__((noinline)) bool
enqueue_split(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
	      struct plx_nvme_request *request, const struct iovec *iov, uint32_t iov_count,
	      uint64_t lba, uint64_t blocks, uint16_t control, uint8_t opcode)
{
	struct plx_nvme_call call = block_call(opcode, ns->id, lba, 1, control);

	return enqueue_parts(qpair, ns, request, &call, iov, iov_count, blocks);
}

static inline bool fits_one_command(const struct plx_nvme_ns *ns, uint64_t lba, uint32_t blocks)
{
	/* With no boundary the mask is all ones, and the comparison cannot fail. */
	return blocks <= ns->max_blocks &&
	       (lba ^ (lba + blocks - 1)) <= (uint64_t)ns->boundary_blocks - 1;
}

static inline __attribute__((always_inline)) bool
transfer(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
	 struct plx_nvme_request *request, const struct iovec *iov, uint32_t iov_count,
	 uint64_t lba, uint32_t blocks, uint16_t control, uint8_t opcode)
{
	if (plx_unlikely(qpair->gate != NVME_GATE_OPEN || !qpair->free_slots ||
			 qpair->needs_timer || !fits_one_command(ns, lba, blocks)))
		return enqueue_split(qpair, ns, request, iov, iov_count, lba, blocks, control,
				     opcode);
	struct nvme_slot *slot = take_slot(qpair, request, opcode);
	struct plx_nvme_call call = block_call(opcode, ns->id, lba, blocks, control);

	request->split_ns = NULL;
	set_data(slot, iov, iov_count, 0, blocks << ns->block_shift);
	qpair->submit(qpair, slot, &call);
	return true;
}

bool plx_nvme_read(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
		   struct plx_nvme_request *request, const struct iovec *iov, uint32_t iov_count,
		   uint64_t lba, uint32_t blocks, uint16_t control)
{
	return transfer(qpair, ns, request, iov, iov_count, lba, blocks, control, PLX_NVME_IO_READ);
}

bool plx_nvme_write(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
		    struct plx_nvme_request *request, const struct iovec *iov, uint32_t iov_count,
		    uint64_t lba, uint32_t blocks, uint16_t control)
{
	return transfer(qpair, ns, request, iov, iov_count, lba, blocks, control,
			PLX_NVME_IO_WRITE);
}

bool plx_nvme_compare(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
		      struct plx_nvme_request *request, const struct iovec *iov, uint32_t iov_count,
		      uint64_t lba, uint32_t blocks)
{
	return enqueue_split(qpair, ns, request, iov, iov_count, lba, blocks, 0,
			     PLX_NVME_IO_COMPARE);
}

bool plx_nvme_compare_and_write(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
				struct plx_nvme_request *request, const struct iovec iov[2],
				uint64_t lba, uint32_t blocks, uint16_t control)
{
	struct plx_nvme_call call = block_call(PLX_NVME_IO_COMPARE, ns->id, lba, blocks, control);

	call.fuse = PLX_NVME_SQE_FUSE_FIRST;
	return enqueue_parts(qpair, ns, request, &call, iov, 2, 2 * (uint64_t)blocks);
}

bool plx_nvme_write_zeroes(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
			   struct plx_nvme_request *request, uint64_t lba, uint64_t blocks,
			   uint16_t control)
{
	return enqueue_split(qpair, ns, request, NULL, 0, lba, blocks, control,
			     PLX_NVME_IO_WRITE_ZEROES);
}

bool plx_nvme_unmap(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
		    struct plx_nvme_request *request, uint64_t lba, uint64_t blocks)
{
	return enqueue_split(qpair, ns, request, NULL, 0, lba, blocks, 0, PLX_NVME_IO_DSM);
}

bool plx_nvme_submit(struct plx_nvme_qpair *qpair, struct plx_nvme_request *request,
		     const struct plx_nvme_call *call, const struct iovec *iov, uint32_t iov_count,
		     uint32_t bytes)
{
	if (qpair->gate != NVME_GATE_OPEN)
		return false;
	nvme_qpair_enqueue(qpair, request, call, iov, iov_count, bytes);
	return true;
}

bool plx_nvme_flush(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
		    struct plx_nvme_request *request)
{
	struct plx_nvme_call call = { .opcode = PLX_NVME_IO_FLUSH, .nsid = ns->id };

	return plx_nvme_submit(qpair, request, &call, NULL, 0, 0);
}

/* The first failure is the request's, and the parts that were not yet sent never are. */
static void fail_split(struct plx_nvme_request *request, uint16_t status)
{
	/* But a fused half that failed only because the other did is not the cause. */
	if (request->status &&
	    (request->status & PLX_NVME_STATUS_MASK) != PLX_NVME_ABORTED_FAILED_FUSED)
		return;
	request->status = status;
	request->result = 0;
	plx_list_remove(&request->link);
}

static __attribute__((noinline)) void complete_slowly(struct plx_nvme_qpair *qpair,
						      struct plx_nvme_request *request,
						      uint16_t status, uint64_t result)
{
	bool is_over = true;

	if (request->split_ns) {
		if (status)
			fail_split(request, status);
		status = request->status;
		is_over = !--request->parts && !request->result;
	} else {
		request->result = result;
	}
	/* Before the callback, which could otherwise take the slot out of turn. */
	send_waiting(qpair);
	if (is_over)
		request->done(request, status);
}

void nvme_slot_complete(struct plx_nvme_qpair *qpair, struct nvme_slot *slot, uint16_t status,
			uint64_t result)
{
	struct plx_nvme_request *request = slot->request;

	slot->request = NULL;
	slot->cid += 1u << NVME_SLOT_INDEX_BITS;
	slot->next_free = qpair->free_slots;
	qpair->free_slots = slot;
	qpair->outstanding--;
	if (plx_unlikely(request->split_ns || !slot->next_free)) {
		complete_slowly(qpair, request, status, result);
		return;
	}
	request->result = result;
	request->done(request, status);
}

void nvme_qpair_end_io(struct plx_nvme_qpair *qpair)
{
	for (unsigned i = 0; i + 1 < qpair->entries; i++) {
		if (qpair->slots[i].request)
			nvme_slot_complete(qpair, &qpair->slots[i], PLX_NVME_PATH_DOWN, 0);
	}
	for (struct plx_nvme_request *request;
	     (request = plx_list_pop(&qpair->waiting, struct plx_nvme_request, link));)
		request->done(request, PLX_NVME_PATH_DOWN);
}
