/* Turns a command's PRPs or SGL into a vector over the guest's memory. No system calls. */
#include "queue.h"

#include <stdlib.h>
#include <string.h>

/* In one command, with those that lead to segments. It bounds a list that loops. */
enum { MAX_DESCRIPTORS = 4096 };

#define UNREACHABLE (PLX_NVME_DATA_TRANSFER_ERROR | PLX_NVME_DNR)
#define BAD_OFFSET (PLX_NVME_INVALID_PRP_OFFSET | PLX_NVME_DNR)
#define BAD_SEGMENT (PLX_NVME_INVALID_SGL_SEGMENT | PLX_NVME_DNR)

struct walk {
	struct vfio_request *request;
	const struct plx_guest_map *map;
	uint32_t left; /* bytes that are not yet described */
};

void vfio_data_shrink(struct vfio_request *request)
{
	if (request->iov != request->small_iov)
		free(request->iov);
	request->iov = request->small_iov;
	request->iov_room = PLX_COUNT_OF(request->small_iov);
}

static bool grow(struct vfio_request *request)
{
	uint32_t room = 4 * request->iov_room;
	struct iovec *larger = malloc(room * sizeof(*larger));

	if (!larger)
		return false;
	memcpy(larger, request->iov, request->iov_count * sizeof(*larger));
	vfio_data_shrink(request);
	request->iov = larger;
	request->iov_room = room;
	return true;
}

static bool append(struct vfio_request *request, char *host, size_t bytes)
{
	if (request->iov_count) {
		struct iovec *last = &request->iov[request->iov_count - 1];

		if ((char *)last->iov_base + last->iov_len == host) {
			last->iov_len += bytes;
			return true;
		}
	}
	if (request->iov_count == request->iov_room && !grow(request))
		return false;
	request->iov[request->iov_count++] = (struct iovec){ host, bytes };
	return true;
}

/* Takes as much of the range as the command still needs. */
static uint16_t add_range(struct walk *walk, uint64_t address, uint64_t bytes)
{
	bool is_written = walk->request->nvmf.direction == PLX_NVME_TO_HOST;

	bytes = plx_min(bytes, walk->left);
	walk->left -= bytes;
	while (bytes) {
		const struct plx_guest_region *region = plx_guest_find(walk->map, address);

		if (!region || (is_written && region->is_read_only))
			return UNREACHABLE;

		uint64_t offset = address - region->guest_address;
		uint64_t piece = plx_min(bytes, region->bytes - offset);
		if (!append(walk->request, region->host + offset, piece))
			return PLX_NVME_INTERNAL_ERROR;
		address += piece;
		bytes -= piece;
	}
	return PLX_NVME_SUCCESS;
}

/* ---- PRPs ---- */

static uint16_t add_page(struct walk *walk, uint64_t address)
{
	return address % PLX_PAGE_BYTES ? BAD_OFFSET : add_range(walk, address, PLX_PAGE_BYTES);
}

/* A list's last entry in a page leads on to a whole page of entries, so each step gains ground. */
static uint16_t follow_prp_list(struct walk *walk, uint64_t list)
{
	uint64_t entries[PLX_PAGE_BYTES / sizeof(uint64_t)];
	uint16_t status = list % sizeof(uint64_t) ? BAD_OFFSET : PLX_NVME_SUCCESS;

	while (!status && walk->left) {
		size_t needed = plx_round_up(walk->left, PLX_PAGE_BYTES) / PLX_PAGE_BYTES;
		size_t room = (PLX_PAGE_BYTES - list % PLX_PAGE_BYTES) / sizeof(uint64_t);
		size_t count = plx_min(needed, room);

		if (!plx_guest_read(walk->map, list, entries, count * sizeof(uint64_t)))
			return UNREACHABLE;
		if (needed > room) {
			list = entries[--count];
			status = list % PLX_PAGE_BYTES ? BAD_OFFSET : PLX_NVME_SUCCESS;
		}
		for (size_t i = 0; !status && i < count; i++)
			status = add_page(walk, entries[i]);
	}
	return status;
}

static uint16_t follow_prps(struct walk *walk, uint64_t first, uint64_t second)
{
	if (first % sizeof(uint32_t))
		return BAD_OFFSET;

	uint16_t status = add_range(walk, first, PLX_PAGE_BYTES - first % PLX_PAGE_BYTES);
	if (status || !walk->left)
		return status;
	return walk->left <= PLX_PAGE_BYTES ? add_page(walk, second)
					    : follow_prp_list(walk, second);
}

/* ---- SGLs ---- */

/* The command's own descriptor is read as a segment of one. */
static uint16_t follow_sgl(struct walk *walk, struct plx_nvme_sgl descriptor)
{
	uint64_t next = 0;
	uint32_t unread = 0; /* descriptors of the present segment */
	bool is_last_segment = false;

	for (unsigned count = 0; count < MAX_DESCRIPTORS; count++) {
		if (descriptor.type == PLX_NVME_SGL_DATA) {
			uint16_t status = add_range(walk, descriptor.address, descriptor.length);

			if (status || !walk->left)
				return status;
		} else if (descriptor.type == PLX_NVME_SGL_SEGMENT ||
			   descriptor.type == PLX_NVME_SGL_LAST_SEGMENT) {
			if (unread || is_last_segment || !descriptor.length ||
			    descriptor.length % sizeof(descriptor))
				return BAD_SEGMENT;
			next = descriptor.address;
			unread = descriptor.length / sizeof(descriptor);
			is_last_segment = descriptor.type == PLX_NVME_SGL_LAST_SEGMENT;
		} else {
			return PLX_NVME_INVALID_SGL_TYPE | PLX_NVME_DNR;
		}
		if (!unread)
			return PLX_NVME_INVALID_SGL_LENGTH | PLX_NVME_DNR;
		if (!plx_guest_read(walk->map, next, &descriptor, sizeof(descriptor)))
			return UNREACHABLE;
		next += sizeof(descriptor);
		unread--;
	}
	return PLX_NVME_INVALID_SGL_COUNT | PLX_NVME_DNR;
}

uint16_t vfio_data_find(struct vfio_request *request, const struct plx_guest_map *map)
{
	const struct plx_nvme_sqe *sqe = &request->nvmf.sqe;
	struct walk walk = { request, map, request->nvmf.length };
	uint8_t kind = sqe->flags & PLX_NVME_SQE_PSDT_MASK;

	request->iov_count = 0;
	if (!walk.left)
		return PLX_NVME_SUCCESS;
	if (!kind)
		return follow_prps(&walk, sqe->prp1, sqe->prp2);
	/* Over PCI, admin commands have only PRPs. */
	if (kind == PLX_NVME_SQE_PSDT_MASK || !request->nvmf.queue->is_io)
		return PLX_NVME_INVALID_FIELD | PLX_NVME_DNR;
	return follow_sgl(&walk, sqe->sgl);
}
