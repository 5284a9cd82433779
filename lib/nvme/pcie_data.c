/* Describes a command's data to the controller: as an SGL, as PRPs, or failing both as a copy. */
#include "pcie.h"

enum {
	MAX_PRP_ENTRIES = PLX_PAGE_BYTES / sizeof(uint64_t),
	MAX_SGL_ENTRIES = PLX_PAGE_BYTES / sizeof(struct plx_nvme_sgl),
};

/* Walks over data in pieces that are each in one place for the controller. */
struct walk {
	const struct plx_iova_map *map;
	const struct iovec *iov;
	size_t skip, left;
};

/* Returns the piece's size, or 0 if the controller cannot reach it. */
static size_t next_piece(struct walk *walk, uint64_t *address)
{
	size_t run;

	while (walk->skip >= walk->iov->iov_len)
		walk->skip -= walk->iov++->iov_len;
	*address = plx_iova_of(walk->map, (char *)walk->iov->iov_base + walk->skip, &run);
	if (*address == PLX_IOVA_NONE)
		return 0;
	run = plx_min(plx_min(run, walk->left), walk->iov->iov_len - walk->skip);
	walk->skip += run;
	walk->left -= run;
	return run;
}

static void *page_of(const struct pcie_qpair *queue, const struct nvme_slot *slot)
{
	return queue->pages + nvme_slot_index(slot) * PLX_PAGE_BYTES;
}

static bool build_sgl(const struct pcie_qpair *queue, struct plx_nvme_sgl *list, struct walk walk,
		      union pcie_data_pointer *data)
{
	struct plx_nvme_sgl last = { 0 };
	size_t count = 0;

	while (walk.left) {
		uint64_t address;
		size_t bytes = next_piece(&walk, &address);

		if (!bytes || (address | bytes) & queue->sgl_alignment_mask)
			return false;
		if (last.length && address != last.address + last.length) {
			if (count == MAX_SGL_ENTRIES - 1)
				return false;
			list[count++] = last;
			last.length = 0;
		}
		if (!last.length)
			last.address = address;
		last.length += bytes;
	}
	if (!count) {
		data->sgl = last;
		return true;
	}
	list[count++] = last;
	data->sgl = (struct plx_nvme_sgl){ .address = pcie_address(walk.map, list),
					   .length = count * sizeof(*list),
					   .type = PLX_NVME_SGL_LAST_SEGMENT };
	return true;
}

/* Only the first page may be entered, and only the last left, part of the way through. */
static bool build_prps(uint64_t *list, struct walk walk, union pcie_data_pointer *data)
{
	size_t count = 0, bytes = next_piece(&walk, &data->prp1);
	uint64_t page = (data->prp1 | (PLX_PAGE_BYTES - 1)) + 1, end = data->prp1 + bytes;

	if (!bytes || data->prp1 % 4)
		return false;
	for (;;) {
		for (; page < end; page += PLX_PAGE_BYTES) {
			if (count == MAX_PRP_ENTRIES)
				return false;
			list[count++] = page;
		}
		if (!walk.left)
			break;
		uint64_t address;
		bytes = next_piece(&walk, &address);
		if (!bytes || (address != end && (address | end) % PLX_PAGE_BYTES))
			return false;
		if (address != end)
			page = address;
		end = address + bytes;
	}
	data->prp2 = count > 1 ? pcie_address(walk.map, list) : count ? list[0] : 0;
	return true;
}

static bool post_in_place(struct pcie_qpair *queue, struct nvme_slot *slot,
			  const struct plx_nvme_call *call, const struct iovec *iov, size_t skip)
{
	struct walk walk = { queue->iova_map, iov, skip, slot->bytes };
	union pcie_data_pointer data;

	if (queue->has_sgl && build_sgl(queue, page_of(queue, slot), walk, &data))
		pcie_post(queue, slot, call, PLX_NVME_SQE_USE_SGL, data);
	else if (build_prps(page_of(queue, slot), walk, &data))
		pcie_post(queue, slot, call, 0, data);
	else
		return false;
	return true;
}

/* A buffer of one page needs no list, so the slot's page may be that buffer. */
static void post_bounced(struct plx_iobuf_wait *wait, void *buffer)
{
	struct pcie_bounce *bounce = plx_container_of(wait, struct pcie_bounce, wait);
	struct pcie_qpair *queue = bounce->qpair;
	struct nvme_slot *slot = &queue->qpair.slots[bounce - queue->bounces];

	bounce->state = PCIE_BOUNCED;
	bounce->buffer = buffer;
	if (slot->opcode & PLX_NVME_TO_CONTROLLER)
		plx_iov_gather(buffer, slot->iov, slot->iov_count, slot->skip, slot->bytes);
	if (!post_in_place(queue, slot, &bounce->call, &(struct iovec){ buffer, slot->bytes }, 0))
		nvme_qpair_fail(
			&queue->qpair,
			"it cannot reach the I/O buffers; raise the limit on locked memory");
}

void pcie_submit_scattered(struct pcie_qpair *queue, struct nvme_slot *slot,
			   const struct plx_nvme_call *call)
{
	if (post_in_place(queue, slot, call, slot->iov, slot->skip))
		return;
	struct pcie_bounce *bounce = &queue->bounces[nvme_slot_index(slot)];

	*bounce = (struct pcie_bounce){ .state = PCIE_AWAITING_BUFFER,
					.qpair = queue,
					.call = *call,
					.wait.granted = post_bounced };
	queue->bounce_count++;
	void *buffer = slot->bytes <= PLX_PAGE_BYTES
			       ? page_of(queue, slot)
			       : plx_iobuf_get(&queue->iobuf, slot->bytes, &bounce->wait);
	if (buffer)
		post_bounced(&bounce->wait, buffer);
}

bool pcie_unbounce(struct pcie_qpair *queue, struct nvme_slot *slot, bool has_succeeded)
{
	struct pcie_bounce *bounce = &queue->bounces[nvme_slot_index(slot)];
	bool was_posted = bounce->state != PCIE_AWAITING_BUFFER;

	if (bounce->state == PCIE_DIRECT)
		return true;
	if (!was_posted) {
		plx_iobuf_cancel(&queue->iobuf, &bounce->wait);
	} else {
		if (has_succeeded && slot->opcode & PLX_NVME_TO_HOST)
			plx_iov_scatter(slot->iov, slot->iov_count, slot->skip, bounce->buffer,
					slot->bytes);
		if (slot->bytes > PLX_PAGE_BYTES)
			plx_iobuf_put(&queue->iobuf, bounce->buffer, slot->bytes);
	}
	bounce->state = PCIE_DIRECT;
	queue->bounce_count--;
	return was_posted;
}
