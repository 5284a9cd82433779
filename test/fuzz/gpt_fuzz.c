/* uses: module/bdev/gpt */
/* A disk that begins with the input, and whose checksums are then put right. */
#include "../../module/bdev/gpt/table.h"
#include "fuzz.h"

static uint8_t image[FUZZ_BLOCKS * RIG_BLOCK];

static enum plx_io_status submit(void *context, struct plx_bdev_io *io)
{
	REQUIRE(io->type == PLX_IO_READ && io->offset_blocks + io->num_blocks <= FUZZ_BLOCKS);
	plx_iov_scatter(io->iov, io->iov_count, 0, image + io->offset_blocks * RIG_BLOCK,
			io->num_blocks * RIG_BLOCK);
	return PLX_IO_OK;
}

static void destroy(struct plx_bdev *bdev)
{
}

static void mend_checksums(struct gpt_header *header)
{
	uint64_t bytes = (uint64_t)header->entry_count * header->entry_bytes;

	if (header->entries_lba < FUZZ_BLOCKS &&
	    bytes <= sizeof(image) - header->entries_lba * RIG_BLOCK)
		header->entries_crc = plx_crc32(0, image + header->entries_lba * RIG_BLOCK, bytes);
	header->header_crc = 0;
	header->header_crc = plx_crc32(0, header, plx_min(header->header_bytes, RIG_BLOCK));
}

void fuzz_start(void)
{
	rig_start();
}

void fuzz_run(struct input input)
{
	static const struct plx_bdev_ops ops = { .submit = submit, .destroy = destroy };
	struct plx_bdev bdev = {
		.info = { "disk", "Fuzzed disk", .num_blocks = FUZZ_BLOCKS,
			  .block_size = RIG_BLOCK },
		.limits.types = PLX_IO_ALL_TYPES,
		.ops = &ops,
	};

	input_take(&input, image, sizeof(image));
	mend_checksums((struct gpt_header *)(image + RIG_BLOCK));
	REQUIRE(!plx_bdev_register(&bdev, NULL));
	rig_call("bdev_wait_for_examine", "{}");
	rig_call("bdev_get_bdevs", "{}");
	REQUIRE(!plx_bdev_delete("disk", &ops, NULL));
}
