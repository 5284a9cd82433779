/* What is known of a controller, so that another daemon can offer its disks before it reaches it.
 */
#include "core.h"

#include <errno.h>
#include <pollux/env_pci.h>
#include <pollux/handover_record.h>
#include <stdlib.h>

static void carry_info(struct plx_nvme_info *info, struct plx_record *record)
{
	uint32_t node = (uint32_t)(info->numa_node - PLX_NUMA_ANY);

	plx_record_carry_bytes(record, "hostid", &info->options.hostid, sizeof(struct plx_uuid));
	plx_record_carry(record, "cap", info->cap);
	plx_record_carry(record, "version", info->version);
	plx_record_carry(record, "cntlid", info->cntlid);
	plx_record_carry(record, "numa_node_plus_one", node);
	plx_record_carry(record, "max_transfer_bytes", info->max_transfer_bytes);
	plx_record_carry(record, "io_queues", info->io_queues);
	plx_record_carry_text(record, "model", info->model, sizeof(info->model));
	plx_record_carry_text(record, "serial", info->serial, sizeof(info->serial));
	plx_record_carry_text(record, "firmware", info->firmware, sizeof(info->firmware));
	plx_record_carry_bytes(record, "identify", &info->identify, sizeof(info->identify));
	info->numa_node = (int)node + PLX_NUMA_ANY;
}

static void carry_namespace(struct plx_nvme_ns *ns, struct plx_record *record)
{
#define CARRY(member) plx_record_carry(record, #member, ns->member)
	CARRY(id);
	CARRY(block_shift);
	CARRY(max_blocks);
	CARRY(boundary_blocks);
	CARRY(max_zeroes_blocks);
	CARRY(max_unmap_blocks);
	CARRY(max_compare_and_write_blocks);
	CARRY(num_blocks);
	CARRY(block_size);
	CARRY(physical_block_size);
	CARRY(ana_group);
	CARRY(write_granularity);
	CARRY(write_alignment);
	CARRY(optimal_write_size);
	CARRY(unmap_granularity);
	CARRY(unmap_alignment);
	CARRY(is_shared);
	CARRY(is_read_only);
	CARRY(has_write_cache);
	CARRY(can_compare);
	CARRY(unmap_reads_zeroes);
#undef CARRY
	plx_record_carry_bytes(record, "uuid", &ns->uuid, sizeof(ns->uuid));
	plx_record_carry_bytes(record, "nguid", ns->nguid, sizeof(ns->nguid));
	plx_record_carry_bytes(record, "eui64", ns->eui64, sizeof(ns->eui64));
}

void plx_nvme_export(struct plx_nvme_ctrlr *ctrlr, struct plx_record *record)
{
	carry_info(&ctrlr->info, record);
	for (size_t i = 0; i < ctrlr->core->ns_count; i++)
		carry_namespace(&ctrlr->core->namespaces[i], plx_record_add(record, "namespace"));
}

int nvme_ctrlr_inherit(struct plx_nvme_ctrlr *ctrlr, struct plx_record *record,
		       struct plx_error *error)
{
	struct nvme_core *core = ctrlr->core;
	size_t count = 0;

	/* It is opened only after the commit, when a refusal would be too late. */
	if (ctrlr->info.trid.trtype == PLX_NVME_PCIE &&
	    plx_pci_check(ctrlr->info.trid.traddr, error))
		return error->code;
	plx_record_for_each(entry, record, "namespace")
		count++;
	core->namespaces = calloc(count + 1, sizeof(*core->namespaces));
	if (!core->namespaces)
		return plx_fail_no_memory(error);
	core->is_closed = true;
	carry_info(&ctrlr->info, record);
	plx_record_for_each(entry, record, "namespace")
		carry_namespace(&core->namespaces[core->ns_count++], entry);
	return 0;
}
