/* bdev_get_bdevs. */
#include "internal.h"
#include "rpc_schema.h"

static json_t *describe_io_types(const struct plx_bdev_info *info)
{
	static const char *const absent[] = {
		"nvme_admin",	 "nvme_io",
		"nvme_io_md",	 "zcopy",
		"get_zone_info", "zone_management",
		"zone_append",	 "abort",
		"seek_hole",	 "seek_data",
		"copy",		 "nvme_iov_md",
		"nvme_nssr",	 "write_uncorrectable",
	};
	bool can_write = !info->is_read_only;
	json_t *types = json_pack("{sb sb sb sb sb sb sb sb}", "read", true, "write", can_write,
				  "unmap", can_write && info->can_unmap, "flush", true, "reset",
				  true, "write_zeroes", can_write, "compare", true,
				  "compare_and_write", can_write);

	for (size_t i = 0; i < PLX_COUNT_OF(absent); i++)
		json_object_set_new(types, absent[i], json_false());
	return types;
}

static void describe_hints(json_t *object, const struct plx_bdev_info *info)
{
	const struct {
		const char *key;
		uint32_t blocks;
	} hints[] = {
		{ "preferred_write_alignment", info->preferred_write_alignment },
		{ "preferred_write_granularity", info->preferred_write_granularity },
		{ "optimal_write_size", info->optimal_write_size },
		{ "preferred_unmap_alignment", info->preferred_unmap_alignment },
		{ "preferred_unmap_granularity", info->preferred_unmap_granularity },
	};

	for (size_t i = 0; i < PLX_COUNT_OF(hints); i++)
		json_object_set_new(object, hints[i].key, json_integer(hints[i].blocks));
}

static json_t *describe(const struct bdev_core *core)
{
	struct plx_bdev *bdev = core->bdev;
	const struct plx_bdev_info *info = &bdev->info;
	const struct plx_bdev_handle *claimant = bdev_claimant(core);
	json_t *driver_specific = json_object();
	json_t *object =
		json_pack("{ss s[] ss si so ss}", "name", core->name, "aliases", "product_name",
			  info->product_name, "block_size", info->block_size, "num_blocks",
			  plx_json_u64(info->num_blocks), "uuid", core->uuid);

	/* Clients look a bdev up by its UUID among the aliases. */
	json_array_append_new(json_object_get(object, "aliases"), json_string(core->uuid));
	if (info->numa_node != PLX_NUMA_ANY)
		json_object_set_new(object, "numa_id", json_integer(info->numa_node));
	describe_hints(object, info);
	json_object_set_new(object, "assigned_rate_limits", bdev_qos_describe(core));
	json_object_set_new(object, "claimed", json_boolean(claimant));
	if (claimant) {
		json_object_set_new(object, "claim_type", json_string("exclusive_write"));
		json_object_set_new(object, "claimed_by", plx_json_text(claimant->user_name));
	}
	if (core->is_draining)
		json_object_set_new(object, "draining", json_true());
	json_object_set_new(object, "zoned", json_false());
	json_object_set_new(object, "supported_io_types", describe_io_types(info));
	if (bdev->ops->describe)
		bdev->ops->describe(bdev, driver_specific);
	json_object_set_new(object, "driver_specific", driver_specific);
	return object;
}

static bool has_appeared(void *name)
{
	return bdev_lookup_live(name, NULL) || plx_control_is_stopping();
}

json_t *rpc_bdev_get_bdevs(const struct rpc_bdev_get_bdevs *params, struct plx_error *error)
{
	if (!params->name) {
		json_t *list = json_array();

		plx_list_for_each(struct bdev_core, core, &bdev_devices, link)
			json_array_append_new(list, describe(core));
		return list;
	}
	if (params->timeout)
		plx_task_wait_until(has_appeared, (void *)params->name, params->timeout);
	const struct bdev_core *core = bdev_lookup(params->name);
	if (!core || !core->bdev)
		core = bdev_lookup_live(params->name, error);
	return core ? json_pack("[o]", describe(core)) : NULL;
}
