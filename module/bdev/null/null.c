/* A disk that discards writes and reads zeroes. */
#include <pollux/bdev_module.h>

#include "rpc_schema.h"

#include <errno.h>
#include <stdlib.h>

static enum plx_io_status submit(void *context, struct plx_bdev_io *io)
{
	/* A pool's buffer may still hold another client's data. */
	if (plx_unlikely(!(io->flags & PLX_IO_OWN_BUFFER) && io->type == PLX_IO_READ))
		plx_iov_zero(io->iov, io->iov_count, 0, SIZE_MAX);
	return PLX_IO_OK;
}

/* Never written, so every page of it is the kernel's one page of zeroes. */
static char zeroes[PLX_MIB] __attribute__((aligned(PLX_PAGE_BYTES)));

static const void *lend(void *context, uint64_t offset_blocks, uint64_t num_blocks)
{
	const struct plx_bdev *bdev = context;

	return num_blocks * bdev->info.block_size <= sizeof(zeroes) ? zeroes : NULL;
}

static void destroy(struct plx_bdev *bdev)
{
	free(bdev);
}

static void save(struct plx_bdev *bdev, json_t *config)
{
	const struct plx_bdev_info *info = &bdev->info;
	struct rpc_bdev_null_create params = {
		.name = info->name,
		.num_blocks = info->num_blocks,
		.block_size = info->block_size,
		.physical_block_size = info->physical_block_size,
		.uuid = info->uuid,
		.preferred_write_alignment = info->preferred_write_alignment,
		.preferred_write_granularity = info->preferred_write_granularity,
		.optimal_write_size = info->optimal_write_size,
		.preferred_unmap_alignment = info->preferred_unmap_alignment,
		.preferred_unmap_granularity = info->preferred_unmap_granularity,
	};

	rpc_bdev_null_create_save(config, &params);
}

static const struct plx_bdev_ops null_ops = {
	.submit = submit,
	.lend = lend,
	.writes_at_once = plx_bdev_always_at_once,
	.destroy = destroy,
	.save = save,
	.hand_over = plx_bdev_hand_over_nothing,
};

json_t *rpc_bdev_null_create(const struct rpc_bdev_null_create *params, struct plx_error *error)
{
	struct plx_bdev *bdev = calloc(1, sizeof(*bdev));

	if (!bdev)
		return plx_rpc_status(plx_fail_no_memory(error));
	bdev->info = (struct plx_bdev_info){
		.name = params->name,
		.product_name = "Null disk",
		.uuid = params->uuid,
		.num_blocks = params->num_blocks,
		.block_size = params->block_size,
		.physical_block_size = params->physical_block_size,
		.preferred_write_alignment = params->preferred_write_alignment,
		.preferred_write_granularity = params->preferred_write_granularity,
		.optimal_write_size = params->optimal_write_size,
		.preferred_unmap_alignment = params->preferred_unmap_alignment,
		.preferred_unmap_granularity = params->preferred_unmap_granularity,
		.numa_node = PLX_NUMA_ANY,
		.unmap_reads_zeroes = true,
	};
	bdev->limits.types =
		PLX_IO_READ_WRITE | PLX_IO_BIT(PLX_IO_UNMAP) | PLX_IO_BIT(PLX_IO_WRITE_ZEROES);
	bdev->ops = &null_ops;
	bdev->skips_examine = true;
	if (!plx_bdev_register(bdev, error))
		return json_string(bdev->info.name);
	free(bdev);
	return NULL;
}

json_t *rpc_bdev_null_delete(const struct rpc_bdev_null_delete *params, struct plx_error *error)
{
	return plx_rpc_status(plx_bdev_delete(params->name, &null_ops, error));
}

json_t *rpc_bdev_null_resize(const struct rpc_bdev_null_resize *params, struct plx_error *error)
{
	struct plx_bdev *bdev = plx_bdev_find(params->name, &null_ops, error);

	if (!bdev)
		return NULL;
	uint64_t num_blocks = params->new_size * PLX_MIB / bdev->info.block_size;
	if (num_blocks < bdev->info.num_blocks)
		return plx_rpc_fail(error, -EINVAL, "cannot_shrink", "new_size",
				    "The bdev '%s' is larger than that, and can only grow.",
				    params->name);
	plx_bdev_resize(bdev, num_blocks);
	return json_true();
}
