/* Divides a device into equal parts. Nothing about them is written to it. */
#include <pollux/bdev_stack.h>

#include "rpc_schema.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

static int build(struct plx_bdev_stack *stack, const struct plx_bdev_info *base, void *arg,
		 struct plx_error *error)
{
	const struct rpc_bdev_split_create *params = arg;
	uint64_t asked_bytes = params->split_size_mb * PLX_MIB;
	uint64_t blocks = asked_bytes ? asked_bytes / base->block_size
				      : base->num_blocks / params->split_count;
	char name[PLX_BDEV_MAX_NAME_BYTES + 16];
	int result = 0;

	if (asked_bytes % base->block_size)
		return plx_fail(error, -EINVAL, "bad_size", "split_size_mb",
				"A part must be a whole number of blocks of %u bytes.",
				base->block_size);
	if (!blocks || blocks > base->num_blocks)
		return plx_fail(error, -EINVAL, "bad_size",
				asked_bytes ? "split_size_mb" : "split_count",
				"The bdev '%s' is too small for such parts.", base->name);

	uint64_t count = plx_min(params->split_count, base->num_blocks / blocks);
	if (count < params->split_count)
		plx_log_warning("Only %" PRIu64 " of %u parts fit on the bdev %s", count,
				params->split_count, base->name);
	for (uint64_t i = 0; i < count && !result; i++) {
		struct plx_bdev_layer_options part = { .name = name,
						       .product_name = "Split Disk",
						       .offset_blocks = i * blocks,
						       .num_blocks = blocks };

		snprintf(name, sizeof(name), "%sp%" PRIu64, base->name, i);
		result = plx_bdev_stack_add(stack, &part, error);
	}
	return result;
}

static void save(json_t *config, const void *params)
{
	rpc_bdev_split_create_save(config, params);
}

static void describe(const struct plx_bdev_layer *layer, json_t *driver_specific)
{
	json_object_set_new(driver_specific, "split",
			    json_pack("{ss so}", "base_bdev",
				      plx_bdev_stack_base_name(layer->stack), "offset_blocks",
				      plx_json_u64(layer->offset_blocks)));
}

static const struct plx_bdev_stack_type split_type = {
	.name = "split of",
	.build = build,
	.save = save,
	.describe = describe,
};

json_t *rpc_bdev_split_create(const struct rpc_bdev_split_create *params, struct plx_error *error)
{
	if (plx_bdev_stack_create(&split_type, params->base_bdev, params->base_bdev,
				  rpc_bdev_split_create_copy(params), error))
		return NULL;
	return plx_bdev_stack_layer_names(
		plx_bdev_stack_find(&split_type, params->base_bdev, NULL));
}

json_t *rpc_bdev_split_delete(const struct rpc_bdev_split_delete *params, struct plx_error *error)
{
	return plx_rpc_status(plx_bdev_stack_delete(&split_type, params->base_bdev, error));
}
