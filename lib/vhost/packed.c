/*
 * Packed rings (Virtio 1.2, section 2.8).
 *
 * Used entries overwrite descriptors that may still be in flight, so the in-flight records keep
 * copies. Which of them are in use is kept apart, where the front end cannot change it.
 */
#include "chain.h"

enum {
	WRAP = 1 << VRING_PACKED_EVENT_F_WRAP_CTR,
	AVAILABLE = 1 << VRING_PACKED_DESC_F_AVAIL,
	USED = 1 << VRING_PACKED_DESC_F_USED,
	/* In `record_links`: free, or else the next record of the request plus one, or the last. */
	LINK_FREE = 0,
	LINK_LAST = 0xffff,
};

static uint16_t index_of(uint16_t position)
{
	return position & (WRAP - 1);
}

static struct vring_packed_desc *slot_at(const struct vhost_queue *queue, uint16_t position)
{
	return (struct vring_packed_desc *)queue->areas[VHOST_AREA_DESCRIPTORS] +
	       index_of(position);
}

/* `count` is at most the ring's size. */
static uint16_t advance(const struct vhost_queue *queue, uint16_t position, uint16_t count)
{
	position += count;
	return index_of(position) < queue->size ? position : (position - queue->size) ^ WRAP;
}

static bool is_available(const struct vhost_queue *queue, uint16_t position)
{
	/* Pairs with the driver's barrier between a chain and the flags of its first descriptor. */
	uint16_t flags = __atomic_load_n(&slot_at(queue, position)->flags, __ATOMIC_ACQUIRE);

	return (flags & (AVAILABLE | USED)) == (position & WRAP ? AVAILABLE : USED);
}

static uint16_t flags_of(struct vhost_descriptor descriptor)
{
	return (uint16_t)(descriptor.rest >> 48);
}

static bool measure(unsigned size, struct vhost_area areas[VHOST_AREA_COUNT])
{
	size_t event_bytes = sizeof(struct vring_packed_desc_event);

	areas[VHOST_AREA_DESCRIPTORS] =
		(struct vhost_area){ size * sizeof(struct vring_packed_desc),
				     VRING_DESC_ALIGN_SIZE };
	areas[VHOST_AREA_DRIVER] = areas[VHOST_AREA_DEVICE] =
		(struct vhost_area){ event_bytes, event_bytes };
	return true;
}

static bool begin(struct vhost_queue *queue, uint16_t base)
{
	queue->next_available = queue->next_used = base;
	return index_of(base) < queue->size;
}

VHOST_INLINE bool add_buffer(struct vhost_queue *queue, struct vhost_chain *chain,
			     struct vhost_descriptor descriptor)
{
	return vhost_chain_add(queue, chain, descriptor.address, (uint32_t)descriptor.rest,
			       flags_of(descriptor) & VRING_DESC_F_WRITE);
}

/* Adds a descriptor of the ring itself, which may stand for a table. */
VHOST_INLINE bool add(struct vhost_queue *queue, struct vhost_chain *chain,
		      struct vhost_descriptor descriptor)
{
	uint32_t bytes = (uint32_t)descriptor.rest;

	chain->request->id = (uint16_t)(descriptor.rest >> 32);
	chain->request->descriptor_count++;
	if (!(flags_of(descriptor) & VRING_DESC_F_INDIRECT))
		return add_buffer(queue, chain, descriptor);

	const void *table = vhost_chain_table(queue, descriptor.address, bytes);
	for (size_t i = 0; table && i < bytes / sizeof(descriptor); i++) {
		if (!add_buffer(queue, chain, vhost_descriptor_read(table, i)))
			return false;
	}
	return table;
}

/* One is free, since the records in use are as many as the descriptors that we hold. */
static uint16_t claim_record(struct vhost_queue *queue)
{
	uint16_t record = queue->next_record;

	while (queue->record_links[record] != LINK_FREE)
		record = record + 1 < queue->size ? record + 1 : 0;
	queue->record_links[record] = LINK_LAST;
	queue->next_record = record;
	return record;
}

static void release_records(struct vhost_queue *queue, uint16_t record)
{
	for (uint16_t link = record + 1; link != LINK_LAST;) {
		record = link - 1;
		link = queue->record_links[record];
		queue->record_links[record] = LINK_FREE;
	}
}

/* Copies a descriptor into a record that follows `previous`, and returns that record. */
static uint16_t keep(struct vhost_queue *queue, struct plx_vhost_request *request,
		     uint16_t previous, struct vhost_descriptor descriptor)
{
	uint16_t record = claim_record(queue);

	queue->inflight->records[record].descriptor = descriptor;
	if (previous == VHOST_NO_RECORD) {
		request->record = record;
	} else {
		queue->inflight->records[previous].next = record;
		queue->record_links[previous] = record + 1;
	}
	return record;
}

static void hold(struct vhost_queue *queue, const struct plx_vhost_request *request)
{
	queue->held_descriptors += request->descriptor_count;
	queue->next_available = advance(queue, queue->next_available, request->descriptor_count);
}

VHOST_INLINE bool walk(struct vhost_queue *queue, struct plx_vhost_request *request)
{
	struct vhost_chain chain = vhost_chain_begin(request);
	uint16_t position = queue->next_available, record = VHOST_NO_RECORD;
	struct vhost_descriptor descriptor;

	request->descriptor_count = 0;
	do {
		if (plx_unlikely(queue->held_descriptors + request->descriptor_count >=
				 queue->size))
			return vhost_queue_break(queue, "a chain of descriptors overruns the ring");
		descriptor = vhost_descriptor_read(slot_at(queue, position), 0);
		position = advance(queue, position, 1);
		if (queue->inflight)
			record = keep(queue, request, record, descriptor);
		if (!add(queue, &chain, descriptor))
			return false;
	} while (flags_of(descriptor) & VRING_DESC_F_NEXT);
	return vhost_chain_end(queue, &chain);
}

static unsigned fetch(struct vhost_queue *queue, struct plx_vhost_request **batch, unsigned limit)
{
	unsigned taken = 0;

	for (; limit && is_available(queue, queue->next_available); limit--) {
		struct plx_vhost_request *request = vhost_queue_spare(queue);

		if (!walk(queue, request))
			break;
		if (queue->inflight) {
			struct vhost_inflight_record *first =
				&queue->inflight->records[request->record];

			first->count = request->descriptor_count;
			vhost_inflight_store(first->sequence, ++queue->sequence);
		}
		hold(queue, request);
		if (vhost_request_take(queue, request))
			batch[taken++] = request;
	}
	return taken;
}

static void publish_one(struct vhost_queue *queue, const struct plx_vhost_request *request)
{
	struct vring_packed_desc *slot = slot_at(queue, queue->next_used);
	uint16_t flags = (queue->next_used & WRAP ? AVAILABLE | USED : 0) |
			 (request->written_bytes ? VRING_DESC_F_WRITE : 0);

	slot->id = request->id;
	slot->len = request->written_bytes;
	/* Pairs with the driver's barrier between these flags and the rest. */
	__atomic_store_n(&slot->flags, flags, __ATOMIC_RELEASE);
	vhost_queue_dirty(queue, slot, sizeof(*slot));
	queue->next_used = advance(queue, queue->next_used, request->descriptor_count);
	queue->held_descriptors -= request->descriptor_count;
	queue->unannounced += request->descriptor_count;
}

static void publish(struct vhost_queue *queue)
{
	struct vhost_inflight_ring *inflight = queue->inflight;

	for (unsigned i = 0; i < queue->public.completed_count; i++) {
		const struct plx_vhost_request *request = queue->public.completed[i];

		if (inflight)
			vhost_inflight_progress(inflight, queue->next_used, request->record);
		publish_one(queue, request);
		if (inflight) {
			vhost_inflight_store(inflight->records[request->record].sequence, 0);
			release_records(queue, request->record);
		}
	}
	if (inflight)
		vhost_inflight_progress(inflight, queue->next_used, VHOST_NO_RECORD);
}

/* A slot keeps the flags that the driver gave it until we publish there. */
static bool settle(struct vhost_queue *queue)
{
	uint32_t progress = vhost_load(queue->inflight->progress);
	uint16_t position = (uint16_t)progress, record = (uint16_t)(progress >> 16);

	if (index_of(position) >= queue->size)
		return false;
	if (record != VHOST_NO_RECORD && !is_available(queue, position)) {
		if (record >= queue->size)
			return false;

		uint16_t count = vhost_load(queue->inflight->records[record].count);
		if (count > queue->size)
			return false;
		vhost_inflight_store(queue->inflight->records[record].sequence, 0);
		position = advance(queue, position, count);
	}
	vhost_inflight_progress(queue->inflight, position, VHOST_NO_RECORD);
	return begin(queue, position);
}

static bool refetch(struct vhost_queue *queue, uint16_t record, struct plx_vhost_request *request)
{
	struct vhost_chain chain = vhost_chain_begin(request);

	request->record = record;
	request->descriptor_count = 0;
	while (record < queue->size && queue->record_links[record] == LINK_FREE) {
		const struct vhost_inflight_record *kept = &queue->inflight->records[record];
		struct vhost_descriptor descriptor = vhost_descriptor_read(&kept->descriptor, 0);
		uint16_t next = vhost_load(kept->next);

		if (!add(queue, &chain, descriptor))
			return false;
		if (!(flags_of(descriptor) & VRING_DESC_F_NEXT)) {
			queue->record_links[record] = LINK_LAST;
			hold(queue, request);
			return vhost_chain_end(queue, &chain);
		}
		queue->record_links[record] = next < queue->size ? next + 1 : LINK_LAST;
		record = next;
	}
	return vhost_queue_break(queue, "its in-flight records are damaged");
}

static bool wants_interrupt(const struct vhost_queue *queue, uint32_t count)
{
	uint32_t event = vhost_load(*(const uint32_t *)queue->areas[VHOST_AREA_DRIVER]);
	uint16_t wanted = (uint16_t)event, flags = (event >> 16) & 3;

	if (flags != VRING_PACKED_EVENT_FLAG_DESC || !queue->has_event_index)
		return flags != VRING_PACKED_EVENT_FLAG_DISABLE;

	/* How far the used position has gone past the one that the driver waits for. */
	int past = index_of(queue->next_used) - index_of(wanted);
	if ((wanted ^ queue->next_used) & WRAP)
		past += queue->size;
	return count >= queue->size || (past > 0 && (uint32_t)past <= count);
}

static void ask_for_kicks(struct vhost_queue *queue, bool is_wanted)
{
	struct vring_packed_desc_event *event = queue->areas[VHOST_AREA_DEVICE];

	__atomic_store_n(&event->flags,
			 is_wanted ? VRING_PACKED_EVENT_FLAG_ENABLE
				   : VRING_PACKED_EVENT_FLAG_DISABLE,
			 __ATOMIC_RELAXED);
	vhost_queue_dirty(queue, event, sizeof(*event));
}

const struct vhost_layout vhost_packed_layout = {
	.measure = measure,
	.begin = begin,
	.settle = settle,
	.refetch = refetch,
	.fetch = fetch,
	.publish = publish,
	.wants_interrupt = wants_interrupt,
	.ask_for_kicks = ask_for_kicks,
};
