/* The discovery log: an entry for each listener of each subsystem that allows the host. */
#include "security.h"
#include "sharing.h"

void nvmf_discovery_changed(void)
{
	nvmf_target.discovery_generation++;
	if (!nvmf_target.discovery)
		return;
	plx_list_for_each(struct nvmf_controller, controller, &nvmf_target.discovery->controllers,
			  link)
		nvmf_event_raise(controller, NVMF_EVENT_DISCOVERY_CHANGED);
}

/* No host can connect to a wildcard, so it is told the address at which it reached us. */
static const char *reachable_address(const struct plx_nvmf_address *listening,
				     const struct plx_nvmf_address *reached)
{
	if (nvmf_address_is_wildcard(listening) && reached->adrfam == listening->adrfam)
		return reached->traddr;
	return listening->traddr;
}

static void fill_entry(struct plx_nvmf_discovery_entry *entry,
		       const struct nvmf_subsystem *subsystem, const struct nvmf_port *port,
		       const struct plx_nvmf_address *reached)
{
	const struct plx_nvmf_transport *transport = port->base.transport;
	const struct plx_nvmf_address *address = &port->base.address;

	*entry = (struct plx_nvmf_discovery_entry){
		.trtype = transport->ops->trtype,
		.adrfam = address->adrfam,
		.subtype = PLX_NVMF_SUBTYPE_NVME,
		.treq = PLX_NVMF_TREQ_FLOW_CONTROL_OPTIONAL,
		.portid = port->id,
		.cntlid = PLX_NVMF_CNTLID_DYNAMIC,
		.asqsz = transport->options.max_aq_depth,
	};
	if (subsystem->is_discovery) {
		entry->subtype = PLX_NVMF_SUBTYPE_CURRENT_DISCOVERY;
		entry->eflags = PLX_NVMF_EFLAGS_DUPLICATE | PLX_NVMF_EFLAGS_PERSISTENT;
	}
	memcpy(entry->subnqn, subsystem->nqn, sizeof(subsystem->nqn));
	nvmf_pad_text(entry->traddr, sizeof(entry->traddr), reachable_address(address, reached));
	nvmf_pad_text(entry->trsvcid, sizeof(entry->trsvcid), address->trsvcid);
	if (transport->ops->describe_port)
		transport->ops->describe_port(&port->base, entry);
}

void nvmf_discovery_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	struct plx_nvmf_discovery_header header = { .generation =
							    nvmf_target.discovery_generation };
	struct plx_nvmf_discovery_entry entry;
	struct plx_nvmf_address reached, peer;

	nvmf_queue_describe(controller->admin, &reached, &peer);
	plx_list_for_each(struct nvmf_subsystem, subsystem, &nvmf_target.subsystems, link) {
		if (subsystem->is_draining ||
		    !nvmf_subsystem_allows_host(subsystem, controller->hostnqn))
			continue;
		plx_list_for_each(struct nvmf_listener, listener, &subsystem->listeners, link) {
			if (listener->port->base.transport->ops->pci ||
			    !nvmf_discovery_filter_passes(listener->port, controller->port,
							  &reached))
				continue;

			uint64_t at = sizeof(header) + header.entry_count++ * sizeof(entry);

			if (!nvmf_log_shows(window, at, sizeof(entry)))
				continue;
			fill_entry(&entry, subsystem, listener->port, &reached);
			nvmf_listener_describe_security(listener, &entry);
			nvmf_log_write(window, at, &entry, sizeof(entry));
		}
	}
	nvmf_referrals_log(window, &header.entry_count);
	nvmf_log_write(window, 0, &header, sizeof(header));
}
