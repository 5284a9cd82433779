/*
 * A whole bdev module: a read-only disk in which every block begins with its own number. Move this
 * file and rpc.json to module/bdev/stamp, and every daemon has it.
 */
#include <pollux/bdev_module.h>

#include "rpc_schema.h"

#include <stdlib.h>

enum { BLOCK_BYTES = 512, MAX_IO_BYTES = 128 * 1024 };

/* The layer has checked the range, and sends only what the limits below allow. */
static enum plx_io_status submit(void *context, struct plx_bdev_io *io)
{
	plx_iov_zero(io->iov, io->iov_count, 0, SIZE_MAX);
	for (uint64_t i = 0; i < io->num_blocks; i++) {
		uint64_t number = io->offset_blocks + i;

		plx_iov_scatter(io->iov, io->iov_count, i * BLOCK_BYTES, &number, sizeof(number));
	}
	return PLX_IO_OK;
}

static void destroy(struct plx_bdev *bdev)
{
	free(bdev);
}

static void save(struct plx_bdev *bdev, json_t *config)
{
	struct rpc_bdev_stamp_create params = { .name = bdev->info.name,
						.num_blocks = bdev->info.num_blocks,
						.uuid = bdev->info.uuid };

	rpc_bdev_stamp_create_save(config, &params);
}

static const struct plx_bdev_ops stamp_ops = { .submit = submit, .destroy = destroy, .save = save };

json_t *rpc_bdev_stamp_create(const struct rpc_bdev_stamp_create *params, struct plx_error *error)
{
	struct plx_bdev *bdev = malloc(sizeof(*bdev));

	if (!bdev)
		return plx_rpc_status(plx_fail_no_memory(error));
	*bdev = (struct plx_bdev){
		.info = { .name = params->name,
			  .product_name = "Stamp disk",
			  .uuid = params->uuid,
			  .num_blocks = params->num_blocks,
			  .block_size = BLOCK_BYTES,
			  .numa_node = PLX_NUMA_ANY,
			  .is_read_only = true },
		.limits = { .types = PLX_IO_BIT(PLX_IO_READ), .max_bytes = MAX_IO_BYTES },
		.ops = &stamp_ops,
		.skips_examine = true,
	};
	if (!plx_bdev_register(bdev, error))
		return json_string(params->name);
	free(bdev);
	return NULL;
}

json_t *rpc_bdev_stamp_delete(const struct rpc_bdev_stamp_delete *params, struct plx_error *error)
{
	return plx_rpc_status(plx_bdev_delete(params->name, &stamp_ops, error));
}
