/* Asymmetric Namespace Access: reads from a controller's log which of its paths are good. */
#include "internal.h"

#include <stdlib.h>

#define MAX_LOG_BYTES PLX_MIB

static int compare_ids(const void *a, const void *b)
{
	uint32_t left = *(const uint32_t *)a, right = *(const uint32_t *)b;

	return (left > right) - (left < right);
}

static uint32_t log_bytes(const struct plx_nvme_id_ctrl *identify)
{
	uint64_t bytes = sizeof(struct plx_nvme_ana_log) +
			 (uint64_t)identify->nanagrpid * sizeof(struct plx_nvme_ana_group) +
			 (uint64_t)(identify->mnan ?: identify->nn) * sizeof(uint32_t);

	return (uint32_t)plx_min(bytes, MAX_LOG_BYTES);
}

/* A namespace that the log leaves out is a last resort: the controller can still refuse I/O. */
static enum plx_nvme_ana_state state_in_log(const struct plx_nvme_ana_log *log, size_t bytes,
					    uint32_t nsid)
{
	const char *at = (const char *)(log + 1), *end = (const char *)log + bytes;

	for (unsigned i = 0; i < log->group_count; i++) {
		const struct plx_nvme_ana_group *group = (const void *)at;

		if ((size_t)(end - at) < sizeof(*group))
			break;
		at += sizeof(*group);
		size_t count = plx_min(group->nsid_count, (size_t)(end - at) / sizeof(nsid));
		if (bsearch(&nsid, at, count, sizeof(nsid), compare_ids))
			return group->state & 0xf;
		at += count * sizeof(nsid);
	}
	return PLX_NVME_ANA_STATE_NON_OPTIMIZED;
}

/* Returns whether no path is in transition. */
static bool apply_log(struct controller *controller, const struct plx_nvme_ana_log *log,
		      size_t bytes)
{
	bool is_settled = true;

	plx_list_for_each(struct path, path, &controller->paths, controller_link) {
		enum plx_nvme_ana_state state =
			log ? state_in_log(log, bytes, path->ns.id) : PLX_NVME_ANA_STATE_OPTIMIZED;

		if (state != path->ana_state)
			path->ana_changed_ticks = plx_ticks();
		path->ana_state = state;
		is_settled &= state != PLX_NVME_ANA_STATE_CHANGE;
	}
	return is_settled;
}

bool ana_update(struct controller *controller)
{
	if (!controller_has_ana(controller))
		return apply_log(controller, NULL, 0);

	uint32_t bytes = log_bytes(&plx_nvme_info(controller->nvme)->identify);
	struct plx_nvme_ana_log *log = malloc(bytes);
	struct plx_error error;
	int result = log ? plx_nvme_get_log(controller->nvme, PLX_NVME_LOG_ANA, 0,
					    PLX_NVME_NSID_ALL, log, bytes, &error)
			 : plx_fail_no_memory(&error);

	if (result)
		plx_log_limited(PLX_LOG_WARNING, "%s: cannot read the ANA log: %s",
				controller->group->name, error.hint);
	bool is_settled = !result && apply_log(controller, log, bytes);
	free(log);
	return is_settled;
}
