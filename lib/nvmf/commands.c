/* The opcode tables, from which Identify and the effects log also learn what is supported. */
#include "pci.h"
#include "security.h"
#include "sharing.h"

#define IN_TASK(handler) .execute = nvmf_execute_in_task, .control = (handler)
#define BLOCKS(type)                                                                          \
	.prepare = nvmf_blocks_prepare, .execute = nvmf_blocks_execute, .moves_blocks = true, \
	.io_type = (type)
#define FOR_PCI IN_TASK(nvmf_pci_command), .not_for = NVMF_FOR_FABRICS
#define RESERVATION(handler)                                                        \
	nvmf_reservation_prepare, IN_TASK(handler), .needs = NVMF_ACCESS_REACHABLE, \
						    .oncs = PLX_NVME_ONCS_RESERVATIONS
#define CHANGES_BLOCKS .needs = NVMF_ACCESS_WRITE, .effects = PLX_NVME_EFFECT_CHANGES_BLOCKS

static uint16_t keep_alive(struct plx_nvmf_request *request)
{
	nvmf_queue_extend_deadline(request->queue);
	return PLX_NVME_SUCCESS;
}

/* clang-format off */
const struct nvmf_command nvmf_io_commands[256] = {
	[PLX_NVME_IO_READ] = { BLOCKS(PLX_IO_READ), .needs = NVMF_ACCESS_READ },
	[PLX_NVME_IO_WRITE] = { BLOCKS(PLX_IO_WRITE), CHANGES_BLOCKS },
	[PLX_NVME_IO_COMPARE] = {
		BLOCKS(PLX_IO_COMPARE), .needs = NVMF_ACCESS_READ, .oncs = PLX_NVME_ONCS_COMPARE },
	[PLX_NVME_IO_FLUSH] = {
		nvmf_flush_prepare, nvmf_flush_execute,
		.io_type = PLX_IO_FLUSH, .needs = NVMF_ACCESS_FLUSH },
	[PLX_NVME_IO_WRITE_ZEROES] = {
		nvmf_write_zeroes_prepare, nvmf_blocks_execute,
		.io_type = PLX_IO_WRITE_ZEROES, CHANGES_BLOCKS, .oncs = PLX_NVME_ONCS_WRITE_ZEROES },
	[PLX_NVME_IO_DSM] = {
		nvmf_dsm_prepare, nvmf_dsm_execute,
		.io_type = PLX_IO_UNMAP, CHANGES_BLOCKS, .oncs = PLX_NVME_ONCS_DSM },
	[PLX_NVME_IO_COPY] = {
		nvmf_copy_prepare, nvmf_copy_execute,
		.io_type = PLX_IO_WRITE, CHANGES_BLOCKS, .oncs = PLX_NVME_ONCS_COPY },
	[PLX_NVME_IO_RESERVATION_REGISTER] = { RESERVATION(nvmf_reservation_change) },
	[PLX_NVME_IO_RESERVATION_ACQUIRE] = { RESERVATION(nvmf_reservation_change) },
	[PLX_NVME_IO_RESERVATION_RELEASE] = { RESERVATION(nvmf_reservation_change) },
	[PLX_NVME_IO_RESERVATION_REPORT] = { RESERVATION(nvmf_reservation_report) },
};

const struct nvmf_command nvmf_admin_commands[256] = {
	[PLX_NVME_ADMIN_GET_LOG_PAGE] = {
		nvmf_log_prepare, IN_TASK(nvmf_log_get), .is_for_discovery = true },
	[PLX_NVME_ADMIN_IDENTIFY] = {
		nvmf_identify_prepare, IN_TASK(nvmf_identify), .is_for_discovery = true },
	[PLX_NVME_ADMIN_ABORT] = { IN_TASK(nvmf_abort), .is_for_discovery = true },
	[PLX_NVME_ADMIN_SET_FEATURES] = {
		nvmf_features_prepare, IN_TASK(nvmf_features_set), .is_for_discovery = true },
	[PLX_NVME_ADMIN_GET_FEATURES] = {
		nvmf_features_prepare, IN_TASK(nvmf_features_get), .is_for_discovery = true },
	[PLX_NVME_ADMIN_ASYNC_EVENT] = { IN_TASK(nvmf_async_event), .is_for_discovery = true },
	[PLX_NVME_ADMIN_KEEP_ALIVE] = {
		.execute = keep_alive, .is_for_discovery = true, .not_for = NVMF_FOR_PCI },
	[PLX_NVME_ADMIN_CREATE_SQ] = { FOR_PCI },
	[PLX_NVME_ADMIN_CREATE_CQ] = { FOR_PCI },
	[PLX_NVME_ADMIN_DELETE_SQ] = { FOR_PCI },
	[PLX_NVME_ADMIN_DELETE_CQ] = { FOR_PCI },
	[PLX_NVME_ADMIN_DOORBELL_BUFFER_CONFIG] = { FOR_PCI },
};

static const struct nvmf_command fabrics_commands[] = {
	[PLX_NVMF_CONNECT] = { nvmf_connect_prepare, IN_TASK(nvmf_connect) },
	[PLX_NVMF_PROPERTY_GET] = { IN_TASK(nvmf_property_get) },
	[PLX_NVMF_PROPERTY_SET] = { IN_TASK(nvmf_property_set) },
	[PLX_NVMF_AUTH_SEND] = { nvmf_auth_prepare, IN_TASK(nvmf_auth_command) },
	[PLX_NVMF_AUTH_RECEIVE] = { nvmf_auth_prepare, IN_TASK(nvmf_auth_command) },
};
/* clang-format on */

bool nvmf_command_is_supported(const struct nvmf_command *command,
			       const struct nvmf_controller *controller)
{
	if (nvmf_controller_is_in(controller, command->not_for))
		return false;
	if (command == &nvmf_admin_commands[PLX_NVME_ADMIN_DOORBELL_BUFFER_CONFIG])
		return !nvmf_controller_options(controller)->pci.lacks_shadow_doorbells;
	if (controller->subsystem->is_discovery)
		return command->is_for_discovery;
	return command->execute &&
	       !(command->oncs & nvmf_controller_options(controller)->masked_oncs);
}

static uint16_t choose_fabrics_command(struct plx_nvmf_request *request)
{
	const struct plx_nvmf_queue *queue = request->queue;
	uint8_t type = request->sqe.fctype;

	if (queue->port->transport->ops->pci)
		return NVMF_BAD_OPCODE;
	if (type >= PLX_COUNT_OF(fabrics_commands) || !fabrics_commands[type].execute)
		return NVMF_BAD_OPCODE;
	request->command = &fabrics_commands[type];
	if ((type == PLX_NVMF_CONNECT) != (queue->state == NVMF_QUEUE_NEW))
		return NVMF_BAD_SEQUENCE;
	if (type == PLX_NVMF_AUTH_SEND || type == PLX_NVMF_AUTH_RECEIVE)
		return PLX_NVME_SUCCESS;
	if (queue->is_locked)
		return PLX_NVMF_AUTH_REQUIRED;
	return queue->is_io ? NVMF_BAD_OPCODE : PLX_NVME_SUCCESS;
}

static uint16_t check_command(struct plx_nvmf_request *request)
{
	const struct plx_nvmf_queue *queue = request->queue;

	if (request->sqe.opcode == PLX_NVME_OPCODE_FABRICS)
		return choose_fabrics_command(request);
	if (queue->state != NVMF_QUEUE_CONNECTED)
		return NVMF_BAD_SEQUENCE;
	if (queue->is_locked)
		return PLX_NVMF_AUTH_REQUIRED;
	if (!nvmf_command_is_supported(request->command, queue->controller))
		return NVMF_BAD_OPCODE;
	return PLX_NVME_SUCCESS;
}

uint16_t nvmf_prepare_other(struct plx_nvmf_request *request)
{
	const struct plx_nvme_sqe *sqe = &request->sqe;
	bool is_about_pair = (sqe->flags | request->queue->fuse_awaited) & PLX_NVME_SQE_FUSE_MASK;
	uint16_t status = is_about_pair ? nvmf_fused_arrive(request) : PLX_NVME_SUCCESS;

	if (!status)
		status = check_command(request);
	request->length = 0;
	request->io.flags = 0;
	if (!status && request->command->prepare)
		status = request->command->prepare(request);
	if (status)
		return plx_nvmf_request_fail(request, status);

	uint8_t code = sqe->opcode == PLX_NVME_OPCODE_FABRICS ? sqe->fctype : sqe->opcode;
	request->direction = request->length ? PLX_NVME_DIRECTION_OF(code) : PLX_NVME_NO_DATA;
	return PLX_NVME_SUCCESS;
}
