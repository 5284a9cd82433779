#include "wire.h"

#include <string.h>

uint16_t nvmf_rdma_parse_request(const void *data, size_t bytes,
				 const struct plx_nvmf_transport_options *options, uint32_t *depth)
{
	struct plx_nvme_rdma_request request;

	if (bytes < sizeof(request))
		return PLX_NVME_RDMA_INVALID_LENGTH;
	memcpy(&request, data, sizeof(request));
	*depth = request.hsqsize + 1U;
	if (request.recfmt != PLX_NVME_RDMA_RECFMT)
		return PLX_NVME_RDMA_INVALID_RECFMT;
	if (request.qid > options->max_io_queues)
		return PLX_NVME_RDMA_INVALID_QID;
	if (!request.hsqsize ||
	    *depth > (request.qid ? options->max_queue_depth : options->max_aq_depth))
		return PLX_NVME_RDMA_INVALID_HSQSIZE;
	/* A queue holds one command fewer than it has entries, and some hosts count on that. */
	return request.hrqsize < request.hsqsize ? PLX_NVME_RDMA_INVALID_HRQSIZE : 0;
}

static bool is_keyed(uint8_t type)
{
	return type == PLX_NVME_SGL_KEYED || type == PLX_NVME_SGL_KEYED_INVALIDATE;
}

/* Takes as much of it as the command still wants. A response can invalidate one key. */
static inline void add_piece(struct rdma_sgl *sgl, const struct plx_nvme_keyed_sgl *descriptor,
			     uint32_t *wanted)
{
	uint32_t bytes = plx_min(descriptor->length, *wanted);

	if (!bytes)
		return;
	sgl->pieces[sgl->count++] =
		(struct rdma_piece){ descriptor->address, bytes, descriptor->key };
	*wanted -= bytes;
	if (descriptor->type == PLX_NVME_SGL_KEYED_INVALIDATE) {
		sgl->invalidates = true;
		sgl->key_to_invalidate = descriptor->key;
	}
}

static uint16_t check_length(const struct plx_nvmf_request *nvmf, uint32_t bytes)
{
	return plx_nvmf_request_fits_sgl(nvmf, bytes) ? 0 : PLX_NVME_INVALID_SGL_LENGTH;
}

static uint16_t check_inside(const struct plx_nvme_sgl *descriptor, uint32_t body_bytes)
{
	if (descriptor->address > body_bytes)
		return PLX_NVME_INVALID_SGL_OFFSET;
	return descriptor->length > body_bytes - descriptor->address ? PLX_NVME_INVALID_SGL_LENGTH
								     : 0;
}

static __attribute__((noinline)) uint16_t parse_list(const struct plx_nvmf_request *nvmf,
						     const char *body, uint32_t body_bytes,
						     struct rdma_sgl *sgl)
{
	const struct plx_nvme_sgl *segment = &nvmf->sqe.sgl;
	struct plx_nvme_keyed_sgl descriptor;
	uint32_t wanted = nvmf->length, described = 0;

	if (!segment->length || segment->length % sizeof(descriptor))
		return PLX_NVME_INVALID_SGL_SEGMENT;
	if (segment->length > RDMA_MAX_DESCRIPTORS * sizeof(descriptor))
		return PLX_NVME_INVALID_SGL_COUNT;
	uint16_t status = check_inside(segment, body_bytes);
	if (status)
		return status;
	for (size_t at = 0; at < segment->length; at += sizeof(descriptor)) {
		memcpy(&descriptor, body + segment->address + at, sizeof(descriptor));
		if (!is_keyed(descriptor.type))
			return PLX_NVME_INVALID_SGL_TYPE;
		described += descriptor.length;
		add_piece(sgl, &descriptor, &wanted);
	}
	return check_length(nvmf, described);
}

uint16_t nvmf_rdma_parse_sgl(const struct plx_nvmf_request *nvmf, const void *body,
			     uint32_t body_bytes, struct rdma_sgl *sgl)
{
	const struct plx_nvme_sqe *sqe = &nvmf->sqe;
	uint32_t wanted = nvmf->length;

	sgl->count = 0;
	sgl->invalidates = false;
	if (is_keyed(sqe->sgl.type)) {
		add_piece(sgl, &sqe->keyed_sgl, &wanted);
		return check_length(nvmf, sqe->keyed_sgl.length);
	}
	if (sqe->sgl.type == PLX_NVME_SGL_DATA_OFFSET &&
	    nvmf->direction == PLX_NVME_TO_CONTROLLER) {
		sgl->offset = (uint32_t)sqe->sgl.address;
		return check_length(nvmf, sqe->sgl.length) ?: check_inside(&sqe->sgl, body_bytes);
	}
	if (sqe->sgl.type == PLX_NVME_SGL_LAST_SEGMENT_OFFSET)
		return parse_list(nvmf, body, body_bytes, sgl);
	return PLX_NVME_INVALID_SGL_TYPE;
}
