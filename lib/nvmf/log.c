/* Get Log Page. A handler writes its whole log through a window, which keeps what was asked for. */
#include "sharing.h"

#define DATA_UNIT_BYTES (1000 * 512)

bool nvmf_log_shows(const struct nvmf_log_window *window, uint64_t at, size_t bytes)
{
	return at + bytes > window->offset &&
	       (at < window->offset || at - window->offset < window->request->length);
}

void nvmf_log_write(struct nvmf_log_window *window, uint64_t at, const void *data, size_t bytes)
{
	window->log_bytes = plx_max(window->log_bytes, at + bytes);
	if (!data || !nvmf_log_shows(window, at, bytes))
		return;
	size_t skipped = window->offset > at ? window->offset - at : 0;
	nvmf_request_put(window->request, at + skipped - window->offset,
			 (const char *)data + skipped, bytes - skipped);
}

/* ---- Tallies, which only a queue's own reactor may read ---- */

struct census {
	const struct nvmf_subsystem *subsystem;
	const struct nvmf_controller *only; /* or NULL for all the subsystem's */
	struct plx_nvmf_tally sum;
};

static void count_here(void *arg)
{
	struct census *census = arg;

	plx_list_for_each(struct nvmf_controller, controller, &census->subsystem->controllers,
			  link) {
		if (census->only && controller != census->only)
			continue;
		plx_list_for_each(struct plx_nvmf_queue, queue, &controller->queues,
				  controller_link) {
			if (queue->reactor == plx_reactor_current())
				nvmf_tally_add(&census->sum, &queue->tally);
		}
	}
}

/* ---- The logs ---- */

/* It has one entry: the controller's latest error. */
static void error_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	struct census census = { controller->subsystem, controller, controller->retired };

	plx_reactor_call_all(count_here, &census);

	struct plx_nvme_error_entry entry = {
		.error_count = census.sum.last_error.number,
		.sqid = census.sum.last_error.qid,
		.cid = census.sum.last_error.cid,
		.status = census.sum.last_error.status << 1,
		.parameter_location = UINT16_MAX,
		.lba = census.sum.last_error.lba,
		.nsid = census.sum.last_error.nsid,
		.trtype = controller->port->base.transport->ops->trtype,
	};
	nvmf_log_write(window, 0, entry.error_count ? &entry : NULL, sizeof(entry));
}

/* The counts are the subsystem's, so that they outlast a reconnection. */
static void health_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	struct census census = { controller->subsystem, NULL, controller->subsystem->retired };

	plx_reactor_call_all(count_here, &census);

	struct plx_nvme_health_log log = {
		.available_spare = 100,
		.data_units_read = { (census.sum.read_bytes + DATA_UNIT_BYTES - 1) /
				     DATA_UNIT_BYTES },
		.data_units_written = { (census.sum.written_bytes + DATA_UNIT_BYTES - 1) /
					DATA_UNIT_BYTES },
		.host_read_commands = { census.sum.reads },
		.host_write_commands = { census.sum.writes },
		.media_errors = { census.sum.media_errors },
		.error_log_entries = { controller->error_count },
	};
	nvmf_log_write(window, 0, &log, sizeof(log));
}

static void firmware_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	struct plx_nvme_firmware_log log = { .active_slot = 1 };

	nvmf_pad_text(log.revisions[0], sizeof(log.revisions[0]), PLX_VERSION);
	nvmf_log_write(window, 0, &log, sizeof(log));
}

static void changed_namespaces_log(struct nvmf_controller *controller,
				   struct nvmf_log_window *window)
{
	uint32_t nsids[PLX_NVME_NS_LIST_ENTRIES] = { 0 };
	size_t count = 0;

	for (uint32_t nsid = 1; nsid <= controller->subsystem->highest_nsid; nsid++) {
		if (!controller->namespace_has_changed[nsid - 1])
			continue;
		if (count == PLX_COUNT_OF(nsids)) {
			memset(nsids, 0, sizeof(nsids));
			nsids[0] = PLX_NVME_NSID_ALL;
			break;
		}
		nsids[count++] = nsid;
	}
	nvmf_log_write(window, 0, nsids, sizeof(nsids));
}

static uint32_t effects_of(const struct nvmf_command *command,
			   const struct nvmf_controller *controller)
{
	if (!nvmf_command_is_supported(command, controller))
		return 0;
	return PLX_NVME_EFFECT_SUPPORTED | command->effects;
}

static void effects_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	struct plx_nvme_effects_log log = { 0 };

	for (size_t opcode = 0; opcode < PLX_COUNT_OF(log.io); opcode++) {
		log.admin[opcode] = effects_of(&nvmf_admin_commands[opcode], controller);
		log.io[opcode] = effects_of(&nvmf_io_commands[opcode], controller);
	}
	nvmf_log_write(window, 0, &log, sizeof(log));
}

static void feature_effects_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	uint32_t effects[256];

	for (size_t id = 0; id < PLX_COUNT_OF(effects); id++)
		effects[id] = nvmf_feature_effects(controller, id);
	nvmf_log_write(window, 0, effects, sizeof(effects));
}

/* Mandatory, though no management command is supported. */
static void management_effects_log(struct nvmf_controller *controller,
				   struct nvmf_log_window *window)
{
	nvmf_log_write(window, 0, NULL, 4096);
}

static void supported_log(struct nvmf_controller *controller, struct nvmf_log_window *window);

static const struct log {
	void (*write)(struct nvmf_controller *controller, struct nvmf_log_window *window);
	enum nvmf_audience audience;
} logs[256] = {
	[PLX_NVME_LOG_SUPPORTED] = { supported_log, NVMF_FOR_ALL },
	[PLX_NVME_LOG_ERROR] = { error_log, NVMF_FOR_ALL },
	[PLX_NVME_LOG_HEALTH] = { health_log, NVMF_FOR_IO },
	[PLX_NVME_LOG_FIRMWARE] = { firmware_log, NVMF_FOR_IO },
	[PLX_NVME_LOG_CHANGED_NS] = { changed_namespaces_log, NVMF_FOR_IO },
	[PLX_NVME_LOG_EFFECTS] = { effects_log, NVMF_FOR_IO },
	[PLX_NVME_LOG_ANA] = { nvmf_ana_log, NVMF_FOR_ANA },
	[PLX_NVME_LOG_FEATURE_EFFECTS] = { feature_effects_log, NVMF_FOR_ALL },
	[PLX_NVME_LOG_MI_EFFECTS] = { management_effects_log, NVMF_FOR_ALL },
	[PLX_NVME_LOG_DISCOVERY] = { nvmf_discovery_log, NVMF_FOR_DISCOVERY },
	[PLX_NVME_LOG_RESERVATION] = { nvmf_notice_log, NVMF_FOR_IO },
};

static void supported_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	uint32_t supported[PLX_COUNT_OF(logs)];

	for (size_t id = 0; id < PLX_COUNT_OF(logs); id++)
		supported[id] = nvmf_controller_is_in(controller, logs[id].audience);
	nvmf_log_write(window, 0, supported, sizeof(supported));
}

uint16_t nvmf_log_prepare(struct plx_nvmf_request *request)
{
	const struct plx_nvme_sqe *sqe = &request->sqe;
	uint64_t bytes = 4 * (((uint64_t)sqe->log.numdu << 16 | sqe->log.numdl) + 1);
	bool names_namespace = sqe->nsid && sqe->nsid != PLX_NVME_NSID_ALL;

	if (!nvmf_controller_is_in(request->queue->controller, logs[sqe->log.lid].audience))
		return PLX_NVME_INVALID_LOG_PAGE | PLX_NVME_DNR;
	if (bytes > request->queue->max_io_bytes || sqe->log.offset % 4 ||
	    sqe->log.offset_type & PLX_NVME_LOG_OFFSET_IS_INDEX)
		return NVMF_BAD_FIELD;
	if (sqe->log.lid == PLX_NVME_LOG_HEALTH && names_namespace)
		return NVMF_BAD_FIELD;
	if (sqe->log.lid == PLX_NVME_LOG_EFFECTS && sqe->log.csi != PLX_NVME_CSI_NVM)
		return NVMF_BAD_FIELD;
	request->length = bytes;
	return PLX_NVME_SUCCESS;
}

uint16_t nvmf_log_get(struct nvmf_controller *controller, struct plx_nvmf_request *request)
{
	const struct plx_nvme_sqe *sqe = &request->sqe;
	struct nvmf_log_window window = { request, sqe->log.offset };

	logs[sqe->log.lid].write(controller, &window);
	/* The discovery log may shrink between two pieces; its generation tells the host so. */
	if (window.offset > window.log_bytes && sqe->log.lid != PLX_NVME_LOG_DISCOVERY)
		return NVMF_BAD_FIELD;
	if (!(sqe->log.lsp & PLX_NVME_LOG_RETAIN_EVENT))
		nvmf_event_clear(controller, sqe->log.lid);
	return PLX_NVME_SUCCESS;
}
