/* Begins a ring's in-flight records, or resumes from those of a process that died. */
#include "chain.h"

#include <stdlib.h>

struct survivor {
	uint64_t sequence;
	uint16_t record;
};

static bool is_packed(const struct vhost_queue *queue)
{
	return queue->layout == &vhost_packed_layout;
}

void vhost_inflight_begin(struct vhost_queue *queue)
{
	struct vhost_inflight_ring *ring = queue->inflight;

	vhost_inflight_store(ring->version, 0);
	memset(ring->records, 0, queue->size * sizeof(ring->records[0]));
	ring->size = queue->size;
	ring->is_packed = is_packed(queue);
	vhost_inflight_progress(ring, queue->next_used, VHOST_NO_RECORD);
	vhost_inflight_store(ring->version, VHOST_INFLIGHT_VERSION);
}

static int by_age(const void *a, const void *b)
{
	const struct survivor *left = a, *right = b;

	return (left->sequence > right->sequence) - (left->sequence < right->sequence);
}

static unsigned find_survivors(const struct vhost_queue *queue, struct survivor *survivors)
{
	unsigned count = 0;

	for (uint16_t i = 0; i < queue->size; i++) {
		uint64_t sequence = vhost_load(queue->inflight->records[i].sequence);

		if (sequence)
			survivors[count++] = (struct survivor){ sequence, i };
	}
	qsort(survivors, count, sizeof(*survivors), by_age);
	return count;
}

static void resubmit(struct vhost_queue *queue, const struct survivor *survivors, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		struct plx_vhost_request *request = vhost_queue_spare(queue);

		if (!queue->layout->refetch(queue, survivors[i].record, request))
			return;
		queue->sequence = survivors[i].sequence;
		if (vhost_request_take(queue, request))
			queue->type->handle(&queue->public, &request, 1);
	}
	if (count)
		plx_log_notice("vhost %s: queue %u resumes %u requests that were in flight",
			       queue->public.session->controller->name, queue->public.index, count);
}

void vhost_inflight_recover(struct vhost_queue *queue)
{
	const struct vhost_inflight_ring *ring = queue->inflight;
	struct survivor *survivors = malloc(queue->size * sizeof(*survivors));

	if (!survivors)
		vhost_queue_break(queue, "the process is out of memory");
	else if (ring->version != VHOST_INFLIGHT_VERSION)
		vhost_queue_break(queue, "its in-flight records are in another program's format");
	else if (ring->size != queue->size || ring->is_packed != is_packed(queue) ||
		 !queue->layout->settle(queue))
		vhost_queue_break(queue, "its in-flight records do not match the ring");
	else
		resubmit(queue, survivors, find_survivors(queue, survivors));
	free(survivors);
}
