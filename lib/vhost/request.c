/* A request's buffers: the rare cases of building them, and the ways for a type to use them. */
#include "chain.h"

#include <stdlib.h>

enum { FIRST_LARGE_ROOM = 16 };

/* Makes room for `needed` elements and a free one, keeping the first `count`. */
static bool make_room(struct vhost_queue *queue, struct plx_vhost_request *request, uint32_t count,
		      uint32_t needed)
{
	if (needed < request->room)
		return true;
	if (needed > PLX_VHOST_MAX_SEGMENTS)
		return vhost_queue_break(queue, "a request has too many buffers");

	uint64_t room = plx_min(plx_max(2 * (uint64_t)needed, FIRST_LARGE_ROOM),
				PLX_VHOST_MAX_SEGMENTS + 1);
	struct iovec *vector = malloc(room * sizeof(*vector));

	if (!vector)
		return vhost_queue_break(queue, "the process is out of memory");
	memcpy(vector, request->vector, count * sizeof(*vector));
	vhost_request_shrink(request);
	request->vector = vector;
	request->room = (uint16_t)room;
	return true;
}

void vhost_request_shrink(struct plx_vhost_request *request)
{
	if (request->vector != request->small_vector)
		free(request->vector);
	request->vector = request->small_vector;
	request->room = PLX_COUNT_OF(request->small_vector);
}

/* Makes the region of `address` the recent one. True if it holds the whole range. */
static bool move_to_region(struct vhost_queue *queue, uint64_t address, uint32_t bytes)
{
	const struct plx_guest_region *region = plx_guest_find(queue->settings.map, address);

	if (region)
		queue->recent_region = *region;
	return vhost_is_recent(queue, address, bytes);
}

uint32_t vhost_chain_add_slowly(struct vhost_queue *queue, struct plx_vhost_request *request,
				uint32_t count, uint64_t address, uint32_t bytes)
{
	const struct plx_guest_map *map = queue->settings.map;
	bool is_whole = move_to_region(queue, address, bytes);
	int pieces = is_whole ? 1 : plx_guest_translate(map, address, bytes, NULL, 0);
	uint32_t needed = count + (pieces < 0 ? 1 : (uint32_t)pieces);

	if (!make_room(queue, request, count, needed))
		return 0;
	if (is_whole) {
		request->vector[count] = (struct iovec){ vhost_recent_host(queue, address), bytes };
	} else if (pieces > 0) {
		plx_guest_translate(map, address, bytes, request->vector + count, needed - count);
	} else {
		request->vector[count] = (struct iovec){ NULL, bytes };
		request->written_bytes = VHOST_REQUEST_IS_STRAY;
	}
	return needed;
}

const void *vhost_chain_table_slowly(struct vhost_queue *queue, uint64_t address, uint32_t bytes)
{
	if (move_to_region(queue, address, bytes))
		return vhost_recent_host(queue, address);
	if (!queue->table_copy)
		queue->table_copy = calloc(PLX_VHOST_MAX_SEGMENTS, sizeof(struct vhost_descriptor));
	if (!queue->table_copy)
		vhost_queue_break(queue, "the process is out of memory");
	else if (!plx_guest_read(queue->settings.map, address, queue->table_copy, bytes))
		vhost_queue_break(queue, "an indirect table is outside the guest's memory");
	else
		return queue->table_copy;
	return NULL;
}

bool plx_vhost_pull_pieces(struct plx_vhost_request *request, void *header, uint32_t bytes)
{
	if (request->out_bytes < bytes)
		return false;
	plx_iov_gather(header, request->out, request->out_count, 0, bytes);
	request->out_bytes -= bytes;
	for (; bytes && bytes >= request->out->iov_len; request->out++, request->out_count--)
		bytes -= (uint32_t)request->out->iov_len;
	if (bytes) {
		request->out->iov_base = (char *)request->out->iov_base + bytes;
		request->out->iov_len -= bytes;
	}
	return true;
}

uint32_t plx_vhost_cut(struct plx_vhost_request *request, uint32_t offset)
{
	struct iovec *in = request->in;
	uint32_t index = 0;

	for (; offset && offset >= in[index].iov_len; index++)
		offset -= (uint32_t)in[index].iov_len;
	if (!offset)
		return index;
	memmove(&in[index + 1], &in[index], (request->in_count++ - index) * sizeof(*in));
	in[index++].iov_len = offset;
	in[index].iov_base = (char *)in[index].iov_base + offset;
	in[index].iov_len -= offset;
	return index;
}

void plx_vhost_put(struct plx_vhost_request *request, uint32_t offset, const void *from,
		   uint32_t bytes)
{
	const char *next = from;

	for (uint32_t i = 0; bytes && i < request->in_count; i++) {
		const struct iovec *element = &request->in[i];
		uint32_t skipped = (uint32_t)plx_min(offset, element->iov_len);
		uint32_t copied = (uint32_t)plx_min(bytes, element->iov_len - skipped);

		if (element->iov_base)
			memcpy((char *)element->iov_base + skipped, next, copied);
		offset -= skipped;
		next += copied;
		bytes -= copied;
	}
}
