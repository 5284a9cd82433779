/* The control path of a controller with rings: its registers, and making and deleting queues. */
#include "pcie.h"

#include <errno.h>
#include <stdlib.h>

enum {
	/* What one page of PRPs covers, however the data is aligned. */
	MAX_TRANSFER_BYTES = 2 * PLX_MIB,
	READY_UNIT_MS = 500,
	QUEUE_IS_CONTIGUOUS = 1,
	SHADOW_DWORDS = PLX_PAGE_BYTES / sizeof(uint32_t),
};

/* ---- Registers ---- */

static uint32_t read_32(struct pcie_ctrlr *pcie, uint32_t offset)
{
	return pcie->remote ? pcie->remote->read(pcie, offset) : *pcie_register(pcie, offset);
}

static void write_32(struct pcie_ctrlr *pcie, uint32_t offset, uint32_t value)
{
	if (pcie->remote)
		pcie->remote->write(pcie, offset, value);
	else
		*pcie_register(pcie, offset) = value;
}

/* In halves, which every controller and bridge takes. */
static uint64_t read_64(struct pcie_ctrlr *pcie, uint32_t offset)
{
	uint32_t low = read_32(pcie, offset);

	return (uint64_t)read_32(pcie, offset + 4) << 32 | low;
}

static void write_64(struct pcie_ctrlr *pcie, uint32_t offset, uint64_t value)
{
	write_32(pcie, offset, (uint32_t)value);
	write_32(pcie, offset + 4, (uint32_t)(value >> 32));
}

static uint32_t read_status(struct pcie_ctrlr *pcie)
{
	return read_32(pcie, PLX_NVME_REG_CSTS);
}

static int check_presence(struct pcie_ctrlr *pcie, struct plx_error *error)
{
	if (read_status(pcie) != PCIE_GONE)
		return 0;
	nvme_ctrlr_remove(&pcie->ctrlr, "it has gone from the bus");
	return plx_fail(error, -ENODEV, "controller_removed", NULL,
			"NVMe controller %s has gone from the bus.", pcie->ctrlr.info.trid.traddr);
}

static int get_register(struct plx_nvme_ctrlr *ctrlr, uint32_t offset, unsigned bytes,
			uint64_t *value, struct plx_error *error)
{
	struct pcie_ctrlr *pcie = pcie_ctrlr_of(ctrlr);

	*value = bytes == 8 ? read_64(pcie, offset) : read_32(pcie, offset);
	return (uint32_t)*value == PCIE_GONE ? check_presence(pcie, error) : 0;
}

static int set_register(struct plx_nvme_ctrlr *ctrlr, uint32_t offset, uint32_t value,
			struct plx_error *error)
{
	write_32(pcie_ctrlr_of(ctrlr), offset, value);
	return 0;
}

/* ---- Stopping ---- */

static bool has_finished_starting(void *arg)
{
	return read_status(arg) & (PLX_NVME_CSTS_READY | PLX_NVME_CSTS_FATAL);
}

static bool is_disabled(void *arg)
{
	uint32_t csts = read_status(arg);

	return csts == PCIE_GONE || !(csts & PLX_NVME_CSTS_READY);
}

static int disable(struct pcie_ctrlr *pcie)
{
	uint64_t cap = read_64(pcie, PLX_NVME_REG_CAP);
	uint64_t timeout_ms = (PLX_NVME_CAP_TO(cap) + UINT64_C(1)) * READY_UNIT_MS;
	uint32_t cc = read_32(pcie, PLX_NVME_REG_CC);

	/* What disabling does to a controller that is still starting is undefined. */
	if (cc & PLX_NVME_CC_ENABLE)
		plx_task_wait_until(has_finished_starting, pcie, timeout_ms);
	write_32(pcie, PLX_NVME_REG_CC, cc & ~(PLX_NVME_CC_ENABLE | PLX_NVME_CC_SHUTDOWN_MASK));
	return plx_task_wait_until(is_disabled, pcie, timeout_ms);
}

static int stop(struct plx_nvme_ctrlr *ctrlr)
{
	struct pcie_ctrlr *pcie = pcie_ctrlr_of(ctrlr);
	uint32_t csts = read_status(pcie);
	/* One that has shut down is left so, ready for the power to go. */
	bool is_quiet = (csts & PLX_NVME_CSTS_SHUTDOWN_MASK) == PLX_NVME_CSTS_SHUTDOWN_DONE ||
			!(csts & PLX_NVME_CSTS_READY) || !disable(pcie);
	int result = pcie->allow_dma(pcie, false);

	check_presence(pcie, NULL);
	pcie->is_stopped = is_quiet || !result;
	return pcie->is_stopped ? 0 : result;
}

/* ---- A queue's memory ---- */

/* An `align` of at least `bytes` keeps it within one huge page, and so in one piece. */
static void *allocate(struct pcie_ctrlr *pcie, size_t bytes, size_t align)
{
	char *memory = plx_dma_zalloc(bytes, align, pcie->ctrlr.info.numa_node);

	if (!memory || (pcie_address(pcie->iova_map, memory) != PLX_IOVA_NONE &&
			pcie_address(pcie->iova_map, memory + bytes - 1) != PLX_IOVA_NONE))
		return memory;
	plx_dma_free(memory);
	return NULL;
}

static void *allocate_ring(struct pcie_ctrlr *pcie, size_t bytes)
{
	size_t align = PLX_PAGE_BYTES;

	while (align < bytes)
		align *= 2;
	return allocate(pcie, bytes, align);
}

static int fail_to_allocate(struct pcie_ctrlr *pcie, struct plx_error *error)
{
	return plx_fail(error, -ENOMEM, "out_of_memory", NULL,
			"There is no memory that NVMe controller %s can reach. Reserve more huge "
			"pages, or raise the limit on locked memory (ulimit -l).",
			pcie->ctrlr.info.trid.traddr);
}

static struct pcie_doorbell make_doorbell(struct pcie_ctrlr *pcie, unsigned number)
{
	size_t at = (size_t)number * pcie->doorbell_stride;
	struct pcie_doorbell doorbell = { .offset =
						  PLX_NVME_REG_DOORBELLS + at * sizeof(uint32_t) };
	bool is_admin = number < 2;

	if (pcie->registers)
		doorbell.real = pcie_register(pcie, doorbell.offset);
	/* Controllers differ on which of the admin queue's doorbells they heed, so it rings both.
	 */
	if (at >= SHADOW_DWORDS || !(is_admin || pcie->uses_shadow))
		return doorbell;
	pcie->shadow[at] = pcie->shadow[SHADOW_DWORDS + at] = 0;
	doorbell.shadow = &pcie->shadow[at];
	doorbell.event = is_admin ? NULL : &pcie->shadow[SHADOW_DWORDS + at];
	return doorbell;
}

static int make_rings(struct pcie_ctrlr *pcie, struct pcie_qpair *queue, struct plx_error *error)
{
	const struct plx_nvme_info *info = &pcie->ctrlr.info;
	unsigned id = queue->qpair.id, entries = queue->qpair.entries;
	uint32_t sgls = id ? info->identify.sgls & PLX_NVME_SGLS_SUPPORT_MASK : 0;

	queue->cq_entries = id ? plx_min(2 * entries, PLX_NVME_CAP_MQES(info->cap) + 1) : entries;
	queue->cq_entries = plx_max(queue->cq_entries, entries);
	queue->sq = allocate_ring(pcie, entries * sizeof(*queue->sq));
	queue->cq = allocate_ring(pcie, queue->cq_entries * sizeof(*queue->cq));
	queue->pages = allocate(pcie, (entries - 1) * PLX_PAGE_BYTES, PLX_PAGE_BYTES);
	queue->bounces = calloc(entries - 1, sizeof(*queue->bounces));
	if (!queue->sq || !queue->cq || !queue->pages || !queue->bounces)
		return fail_to_allocate(pcie, error);
	queue->iova_map = pcie->iova_map;
	queue->has_sgl = sgls == PLX_NVME_SGLS_SUPPORTED || sgls == PLX_NVME_SGLS_DWORD_ALIGNED;
	queue->sgl_alignment_mask = sgls == PLX_NVME_SGLS_DWORD_ALIGNED ? 3 : 0;
	queue->sq_doorbell = make_doorbell(pcie, 2 * id);
	queue->cq_doorbell = make_doorbell(pcie, 2 * id + 1);
	plx_reactor_call(queue->qpair.reactor, pcie_queue_start, queue);
	return 0;
}

static void free_rings(struct pcie_qpair *queue)
{
	plx_reactor_call(queue->qpair.reactor, pcie_queue_stop, queue);
	plx_dma_free(queue->sq);
	plx_dma_free(queue->cq);
	plx_dma_free(queue->pages);
	free(queue->bounces);
	queue->sq = NULL;
	queue->cq = NULL;
	queue->pages = NULL;
	queue->bounces = NULL;
	queue->sq_exists = queue->cq_exists = false;
}

/* ---- Making and deleting queues ---- */

static int connect_admin(struct pcie_ctrlr *pcie, struct pcie_qpair *queue, struct plx_error *error)
{
	const char *address = pcie->ctrlr.info.trid.traddr;
	uint32_t last = queue->qpair.entries - 1;

	/* It may still know the queues of a process that crashed, so it gets no memory till then.
	 */
	if (disable(pcie))
		return plx_fail(error, -ETIMEDOUT, "timed_out", NULL,
				"NVMe controller %s does not respond to a reset.", address);
	pcie->uses_shadow = false;
	int result = check_presence(pcie, error);
	if (!result)
		result = make_rings(pcie, queue, error);
	if (result)
		return result;
	pcie->is_stopped = false;
	result = pcie->allow_dma(pcie, true);
	if (result == -ENODEV)
		nvme_ctrlr_remove(&pcie->ctrlr, "it has gone from the bus");
	if (result)
		return plx_fail(error, -EIO, "device_not_answering", NULL,
				"NVMe controller %s cannot be given access to memory.", address);
	write_32(pcie, PLX_NVME_REG_AQA, last << 16 | last);
	write_64(pcie, PLX_NVME_REG_ASQ, pcie_address(pcie->iova_map, queue->sq));
	write_64(pcie, PLX_NVME_REG_ACQ, pcie_address(pcie->iova_map, queue->cq));
	return 0;
}

static int connect_io(struct pcie_ctrlr *pcie, struct pcie_qpair *queue, struct plx_error *error)
{
	uint32_t id = queue->qpair.id;
	int result = make_rings(pcie, queue, error);

	if (result)
		return result;
	struct plx_nvme_call create_cq = { .opcode = PLX_NVME_ADMIN_CREATE_CQ,
					   .cdw10 = (queue->cq_entries - 1u) << 16 | id,
					   .cdw11 = QUEUE_IS_CONTIGUOUS };
	struct plx_nvme_call create_sq = { .opcode = PLX_NVME_ADMIN_CREATE_SQ,
					   .cdw10 = (queue->qpair.entries - 1u) << 16 | id,
					   .cdw11 = id << 16 | QUEUE_IS_CONTIGUOUS };

	/* Only a refusal shows that a queue does not exist. */
	result = nvme_lend(&pcie->ctrlr, &create_cq, queue->cq, PLX_PAGE_BYTES, error);
	queue->cq_exists = result <= 0;
	if (result)
		return result;
	result = nvme_lend(&pcie->ctrlr, &create_sq, queue->sq, PLX_PAGE_BYTES, error);
	queue->sq_exists = result <= 0;
	return result;
}

static int connect_queue(struct plx_nvme_qpair *qpair, struct plx_error *error)
{
	struct pcie_ctrlr *pcie = pcie_ctrlr_of(qpair->ctrlr);

	return qpair->id ? connect_io(pcie, pcie_qpair_of(qpair), error)
			 : connect_admin(pcie, pcie_qpair_of(qpair), error);
}

static bool delete_queue(struct plx_nvme_qpair *qpair, uint8_t opcode)
{
	struct plx_nvme_call call = { .opcode = opcode, .cdw10 = qpair->id };

	return !plx_nvme_admin(qpair->ctrlr, &call, NULL, 0, NULL, NULL);
}

static int disconnect_queue(struct plx_nvme_qpair *qpair)
{
	struct pcie_qpair *queue = pcie_qpair_of(qpair);

	if (!pcie_ctrlr_of(qpair->ctrlr)->is_stopped &&
	    ((queue->sq_exists && !delete_queue(qpair, PLX_NVME_ADMIN_DELETE_SQ)) ||
	     (queue->cq_exists && !delete_queue(qpair, PLX_NVME_ADMIN_DELETE_CQ))))
		return -EIO;
	free_rings(queue);
	return 0;
}

/* Emulated controllers offer shadow doorbells, which save an exit from the VM for each ring. */
static int configure(struct plx_nvme_ctrlr *ctrlr, struct plx_error *error)
{
	struct pcie_ctrlr *pcie = pcie_ctrlr_of(ctrlr);
	struct plx_nvme_call call = { .opcode = PLX_NVME_ADMIN_DOORBELL_BUFFER_CONFIG };
	uint32_t pairs = SHADOW_DWORDS / (2 * pcie->doorbell_stride);

	if (!(ctrlr->info.identify.oacs & PLX_NVME_OACS_DOORBELL_BUFFER) || pairs < 2)
		return 0;
	int result = nvme_lend(ctrlr, &call, (void *)pcie->shadow, 2 * PLX_PAGE_BYTES, error);
	pcie->uses_shadow = !result;
	if (pcie->uses_shadow)
		ctrlr->max_io_queues = plx_min(ctrlr->max_io_queues, pairs - 1);
	return result < 0 ? result : 0;
}

int pcie_ctrlr_prepare(struct pcie_ctrlr *pcie, struct plx_error *error)
{
	struct plx_nvme_ctrlr *ctrlr = &pcie->ctrlr;
	size_t pairs = 0;

	if (pcie->register_bytes > PLX_NVME_REG_DOORBELLS) {
		pcie->doorbell_stride = 1u << PLX_NVME_CAP_DSTRD(read_64(pcie, PLX_NVME_REG_CAP));
		pairs = (pcie->register_bytes - PLX_NVME_REG_DOORBELLS) /
			(2 * sizeof(uint32_t) * pcie->doorbell_stride);
	}
	if (pairs < 2)
		return plx_fail(error, -ENODEV, "unsupported_controller", NULL,
				"NVMe controller %s does not answer, or has no room for doorbells.",
				ctrlr->info.trid.traddr);
	ctrlr->max_io_queues = plx_min(ctrlr->max_io_queues, pairs - 1);
	ctrlr->max_transfer_bytes = MAX_TRANSFER_BYTES;
	pcie->is_stopped = true;
	pcie->shadow = allocate_ring(pcie, 2 * PLX_PAGE_BYTES);
	return pcie->shadow ? 0 : fail_to_allocate(pcie, error);
}

void pcie_ctrlr_finish(struct pcie_ctrlr *pcie)
{
	plx_dma_free((void *)pcie->shadow);
	pcie->shadow = NULL; /* one that was inherited is opened until that succeeds */
}

void pcie_transport_register(struct nvme_transport *transport)
{
	transport->qpair_bytes = sizeof(struct pcie_qpair);
	transport->get_register = get_register;
	transport->set_register = set_register;
	transport->configure = configure;
	transport->stop = stop;
	transport->connect = connect_queue;
	transport->disconnect = disconnect_queue;
	transport->submit = pcie_submit;
	nvme_transport_register(transport);
}
