/* Asymmetric namespace access: each listener has a state for each group of namespaces. */
#include "sharing.h"

/* A change is made at once, so no host should ever have to wait this long. */
#define TRANSITION_SECONDS 10

enum plx_nvme_ana_state nvmf_ana_group_state(const struct nvmf_listener *listener, uint32_t group)
{
	if (!listener || !listener->ana_states[group - 1])
		return PLX_NVME_ANA_STATE_OPTIMIZED;
	return listener->ana_states[group - 1];
}

static const struct nvmf_listener *listener_of(const struct nvmf_controller *controller)
{
	return nvmf_subsystem_find_listener(controller->subsystem, controller->port);
}

bool nvmf_ana_is_reachable(const struct nvmf_controller *controller,
			   const struct nvmf_namespace *ns)
{
	return !controller->subsystem->options.reports_ana ||
	       nvmf_ana_group_state(listener_of(controller), ns->ana_group) !=
		       PLX_NVME_ANA_STATE_INACCESSIBLE;
}

void nvmf_ana_set_state(struct nvmf_subsystem *subsystem, struct nvmf_listener *listener,
			uint32_t group, enum plx_nvme_ana_state state)
{
	uint32_t last = group ? group : subsystem->options.max_namespaces;
	bool has_changed = false;

	for (uint32_t each = group ? group : 1; each <= last; each++) {
		has_changed |= nvmf_ana_group_state(listener, each) != state;
		listener->ana_states[each - 1] = state;
	}
	if (!has_changed)
		return;
	subsystem->ana_change_count++;
	plx_list_for_each(struct nvmf_controller, controller, &subsystem->controllers, link) {
		if (controller->port != listener->port)
			continue;
		nvmf_controller_update_all_access(controller);
		nvmf_event_raise(controller, NVMF_EVENT_ANA_CHANGED);
	}
}

void nvmf_ana_set_group(struct nvmf_namespace *ns, uint32_t group)
{
	if (ns->ana_group == group)
		return;
	ns->ana_group = group;
	/* A host learns of the new group either from the log or by identifying the namespace. */
	plx_list_for_each(struct nvmf_controller, controller, &ns->subsystem->controllers, link) {
		if (nvmf_namespace_tell(ns, controller))
			nvmf_event_raise(controller, NVMF_EVENT_ANA_CHANGED);
	}
}

void nvmf_ana_identify(const struct nvmf_subsystem *subsystem, struct plx_nvme_id_ctrl *id)
{
	if (!subsystem->options.reports_ana)
		return;
	id->cmic |= PLX_NVME_CMIC_ANA;
	id->anatt = TRANSITION_SECONDS;
	id->anacap = PLX_NVME_ANACAP_OPTIMIZED | PLX_NVME_ANACAP_NON_OPTIMIZED |
		     PLX_NVME_ANACAP_INACCESSIBLE;
	id->anagrpmax = id->nanagrpid = id->mnan = subsystem->options.max_namespaces;
}

/* ---- The log: the groups that have a namespace for this host, and their NSIDs, in order ---- */

/* A namespace is sorted as its group above its NSID. */
static int compare_members(const void *a, const void *b)
{
	uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;

	return (first > second) - (first < second);
}

static size_t sort_members(const struct nvmf_controller *controller, uint64_t *members)
{
	size_t count = 0;

	for (uint32_t nsid = 1; nsid <= controller->subsystem->highest_nsid; nsid++) {
		const struct nvmf_namespace *ns = nvmf_controller_namespace(controller, nsid);

		if (ns)
			members[count++] = (uint64_t)ns->ana_group << 32 | nsid;
	}
	qsort(members, count, sizeof(*members), compare_members);
	return count;
}

void nvmf_ana_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	static uint64_t members[NVMF_MAX_ANA_GROUPS];
	const struct nvmf_subsystem *subsystem = controller->subsystem;
	bool has_nsids = !(window->request->sqe.log.lsp & PLX_NVME_LOG_ANA_GROUPS_ONLY);
	struct plx_nvme_ana_log header = { .change_count = subsystem->ana_change_count };
	size_t count = sort_members(controller, members);
	uint64_t at = sizeof(header);

	for (size_t i = 0; i < count; header.group_count++) {
		struct plx_nvme_ana_group group = { .id = members[i] >> 32 };
		uint64_t group_at = at;

		group.state = nvmf_ana_group_state(listener_of(controller), group.id);
		for (at += sizeof(group); i < count && members[i] >> 32 == group.id; i++) {
			uint32_t nsid = members[i];

			if (!has_nsids)
				continue;
			nvmf_log_write(window, at, &nsid, sizeof(nsid));
			at += sizeof(nsid);
			group.nsid_count++;
		}
		nvmf_log_write(window, group_at, &group, sizeof(group));
	}
	nvmf_log_write(window, 0, &header, sizeof(header));
	/* Hosts read, in pieces, as much as Identify says that there could be. */
	nvmf_log_write(window, 0, NULL, nvmf_ana_log_bytes(subsystem));
}
