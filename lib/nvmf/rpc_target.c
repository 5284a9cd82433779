/* The methods for the whole target and for its transports. */
#include "sharing.h"

#include "rpc_schema.h"

#include <strings.h>

json_t *rpc_nvmf_set_config(const struct rpc_nvmf_set_config *params, struct plx_error *error)
{
	struct plx_cpuset cores;
	unsigned filter;

	if (nvmf_discovery_filter_parse(&filter, params, error))
		return NULL;
	return plx_rpc_status(nvmf_cores_parse(&cores, params->poll_groups_mask, error));
}

static uint16_t masked_oncs(const struct plx_rpc_strings *names)
{
	static const struct {
		const char *name;
		uint16_t bit;
	} commands[] = {
		{ "nvmcmps", PLX_NVME_ONCS_COMPARE },
		{ "nvmdsmsv", PLX_NVME_ONCS_DSM },
		{ "nvmwzsv", PLX_NVME_ONCS_WRITE_ZEROES },
		{ "reservs", PLX_NVME_ONCS_RESERVATIONS },
		{ "nvmcpys", PLX_NVME_ONCS_COPY },
	};
	uint16_t mask = 0;

	for (size_t i = 0; i < names->count; i++) {
		for (size_t j = 0; j < PLX_COUNT_OF(commands); j++) {
			if (!strcasecmp(names->items[i], commands[j].name))
				mask |= commands[j].bit;
		}
	}
	return mask;
}

static struct plx_nvmf_transport_options options_of(const struct rpc_nvmf_create_transport *params)
{
	return (struct plx_nvmf_transport_options){
		.max_queue_depth = params->max_queue_depth,
		.max_aq_depth = params->max_aq_depth,
		.max_io_queues = params->max_io_qpairs_per_ctrlr,
		.in_capsule_bytes = params->in_capsule_data_size,
		.max_io_bytes = params->max_io_size,
		.ack_timeout_ms = params->ack_timeout,
		.keep_alive_step_ms = params->kas * NVMF_KEEP_ALIVE_UNIT_MS,
		.min_keep_alive_ms = params->min_kato,
		.masked_oncs = masked_oncs(&params->masked_oncs),
		.masks_fused = params->masked_fuses.count > 0,
		.tcp = { params->c2h_success, params->sock_priority },
		.rdma = { params->max_srq_depth, params->num_cqe,
			  (uint32_t)params->acceptor_backlog, params->no_srq },
		.pci = { params->mapped_doorbells, params->disable_shadow_doorbells,
			 params->disable_adaptive_irq },
	};
}

/* SPDK's client sends these for every transport, but only RDMA reports them. */
static void settle_rdma(struct rpc_nvmf_create_transport *params)
{
	enum { SRQ_DEPTH = 4096, COMPLETIONS = 4096, BACKLOG = 100 };
	bool is_rdma = !strcasecmp(params->trtype, "RDMA");

	params->no_srq = is_rdma && params->no_srq;
	params->max_srq_depth = is_rdma ? params->max_srq_depth ?: SRQ_DEPTH : 0;
	params->num_cqe = is_rdma ? params->num_cqe ?: COMPLETIONS : 0;
	params->acceptor_backlog = is_rdma ? params->acceptor_backlog ?: BACKLOG : 0;
	params->has.no_srq = params->has.max_srq_depth = params->has.num_cqe =
		params->has.acceptor_backlog = is_rdma;
}

/* Leaves the parameters as they will be used, reported and saved. */
static void settle(struct rpc_nvmf_create_transport *params)
{
	uint32_t in_capsule = plx_min(params->in_capsule_data_size, params->max_io_size) / 16 * 16;

	if (in_capsule != params->in_capsule_data_size)
		plx_log_notice("in_capsule_data_size is %u: a multiple of 16, at most max_io_size",
			       in_capsule);
	params->in_capsule_data_size = in_capsule;
	settle_rdma(params);
	if (params->max_qpairs_per_ctrlr && !params->has.max_io_qpairs_per_ctrlr)
		params->max_io_qpairs_per_ctrlr = params->max_qpairs_per_ctrlr - 1;
}

json_t *rpc_nvmf_create_transport(const struct rpc_nvmf_create_transport *params,
				  struct plx_error *error)
{
	if (!plx_is_power_of_two(params->max_io_size))
		return plx_rpc_fail(error, PLX_RPC_INVALID_PARAMS, "out_of_range", "max_io_size",
				    "max_io_size must be a power of two; %u is not.",
				    params->max_io_size);
	if (params->mapped_doorbells && params->disable_mappable_bar0)
		return plx_rpc_fail(error, PLX_RPC_INVALID_PARAMS, "conflict", "mapped_doorbells",
				    "Give mapped_doorbells or disable_mappable_bar0, not both.");
	struct rpc_nvmf_create_transport *kept = rpc_nvmf_create_transport_copy(params);
	if (!kept)
		return plx_rpc_status(plx_fail_no_memory(error));
	settle(kept);

	struct plx_nvmf_transport_options options = options_of(kept);
	int result = nvmf_transport_create(params->trtype, &options, kept, error);
	if (result)
		free(kept);
	return plx_rpc_status(result);
}

static json_t *describe_transport(const struct nvmf_transport *transport)
{
	struct rpc_nvmf_create_transport params = *transport->params;

	params.trtype = transport->base.ops->name;
	return rpc_nvmf_create_transport_encode(&params);
}

json_t *rpc_nvmf_get_transports(const struct rpc_nvmf_get_transports *params,
				struct plx_error *error)
{
	const struct nvmf_transport *only =
		params->trtype ? nvmf_transport_find(params->trtype) : NULL;

	if (params->trtype && !only)
		return plx_rpc_fail(error, -ENODEV, "not_found", "trtype",
				    "No transport of type '%s' has been created.", params->trtype);
	json_t *list = json_array();
	plx_list_for_each(struct nvmf_transport, transport, &nvmf_target.transports, link) {
		if (!only || transport == only)
			json_array_append_new(list, describe_transport(transport));
	}
	return list;
}

void nvmf_transports_save(json_t *config)
{
	plx_list_for_each(struct nvmf_transport, transport, &nvmf_target.transports, link)
		plx_rpc_save_call(config, "nvmf_create_transport", describe_transport(transport));
}
