/* What a disk says about itself: INQUIRY, its pages of vital product data, and REPORT LUNS. */
#include "internal.h"

#define VENDOR "Pollux"

enum { PAGE_HEADER_BYTES = 4, PAGE_BYTES = 256, LONG_PAGE_BYTES = 64 };

/* Padded with spaces. Only printable ASCII is allowed in these fields. */
static void put_text(uint8_t *field, size_t bytes, const char *text)
{
	memset(field, ' ', bytes);
	for (size_t i = 0; i < bytes && text[i]; i++)
		field[i] = text[i] >= ' ' && text[i] <= '~' ? text[i] : '_';
}

static uint32_t standard_data(const struct plx_bdev_info *disk, uint8_t *data)
{
	enum { BYTES = 96, NO_UNIT = 0x7f, SPC_4 = 6, HIERARCHICAL = 0x10, FORMAT = 2, QUEUES = 2 };
	static const uint16_t standards[] = { 0x00a0 /* SAM-5 */, 0x0460 /* SPC-4 */,
					      0x04c0 /* SBC-3 */ };

	data[0] = disk ? 0 : NO_UNIT;
	data[2] = SPC_4;
	data[3] = HIERARCHICAL | FORMAT;
	data[4] = BYTES - 5;
	data[7] = QUEUES;
	put_text(data + 8, 8, VENDOR);
	put_text(data + 16, 16, disk ? disk->product_name : "");
	/* Not the release: a running guest takes a change here for another disk. */
	put_text(data + 32, 4, "0001");
	for (size_t i = 0; i < PLX_COUNT_OF(standards); i++)
		scsi_put(data + 58 + 2 * i, 2, standards[i]);
	return BYTES;
}

/* Each of these fills in a zeroed page, but for its header, and returns the whole length. */

static uint32_t serial_number(const struct plx_bdev_info *disk, uint8_t *page)
{
	/* Hosts that ask for 255 bytes get all of it. */
	size_t bytes = strnlen(disk->name, 255 - PAGE_HEADER_BYTES);

	put_text(page + PAGE_HEADER_BYTES, bytes, disk->name);
	return PAGE_HEADER_BYTES + bytes;
}

static uint32_t identification(const struct plx_bdev_info *disk, uint8_t *page)
{
	enum { BINARY = 1, ASCII = 2, BY_VENDOR = 1, BY_NAA = 3, NAA_LOCAL = 3 };
	enum { NAA_BYTES = 8, TEXT_BYTES = 8 + PLX_UUID_TEXT_BYTES - 1 };
	uint8_t *naa = page + PAGE_HEADER_BYTES, *vendor = naa + 4 + NAA_BYTES;
	char text[PLX_UUID_TEXT_BYTES];
	struct plx_uuid hash;

	/* Hashed, since UUIDs that users choose may differ in any one place. */
	plx_uuid_derive(&hash, NULL, disk->uuid.bytes, sizeof(disk->uuid.bytes));
	memcpy(naa, (uint8_t[]){ BINARY, BY_NAA, 0, NAA_BYTES }, 4);
	memcpy(naa + 4, hash.bytes + 8, NAA_BYTES);
	naa[4] = NAA_LOCAL << 4 | (naa[4] & 0x0f);

	memcpy(vendor, (uint8_t[]){ ASCII, BY_VENDOR, 0, TEXT_BYTES }, 4);
	put_text(vendor + 4, 8, VENDOR);
	put_text(vendor + 12, TEXT_BYTES - 8, plx_uuid_format(&disk->uuid, text));
	return vendor + 4 + TEXT_BYTES - page;
}

static uint32_t extended_data(const struct plx_bdev_info *disk, uint8_t *page)
{
	enum { SIMPLE_TASKS = 0x01, VOLATILE_CACHE = 0x01 };

	page[5] = SIMPLE_TASKS;
	page[6] = disk->has_write_cache ? VOLATILE_CACHE : 0;
	return LONG_PAGE_BYTES;
}

/* There is no maximum transfer length: the block layer splits what a device cannot take. */
static uint32_t block_limits(const struct plx_bdev_info *disk, uint8_t *page)
{
	enum { WRITE_SAME_NEEDS_LENGTH = 0x01 };
	uint32_t physical = plx_max(disk->physical_block_size / disk->block_size, 1);
	uint32_t fill_blocks = SCSI_MAX_FILL_BYTES / disk->block_size;

	page[4] = WRITE_SAME_NEEDS_LENGTH;
	scsi_put(page + 6, 2,
		 plx_min(plx_max(disk->preferred_write_granularity, physical), UINT16_MAX));
	scsi_put(page + 12, 4, disk->optimal_write_size);
	if (disk->can_unmap) {
		scsi_put(page + 20, 4, fill_blocks);
		scsi_put(page + 24, 4, SCSI_MAX_UNMAP_RANGES);
		scsi_put(page + 28, 4, plx_max(disk->preferred_unmap_granularity, physical));
	}
	scsi_put(page + 36, 8, fill_blocks);
	return LONG_PAGE_BYTES;
}

static uint32_t characteristics(const struct plx_bdev_info *disk, uint8_t *page)
{
	enum { DOES_NOT_ROTATE = 1 };

	scsi_put(page + 4, 2, DOES_NOT_ROTATE);
	return LONG_PAGE_BYTES;
}

static uint32_t provisioning(const struct plx_bdev_info *disk, uint8_t *page)
{
	enum { BY_UNMAP = 0x80, BY_WRITE_SAME = 0x60, UNMAPPED_IS_ZERO = 0x04, THIN = 2 };

	if (disk->can_unmap) {
		page[5] = BY_UNMAP | BY_WRITE_SAME |
			  (disk->unmap_reads_zeroes ? UNMAPPED_IS_ZERO : 0);
		page[6] = THIN;
	}
	return 8;
}

static uint32_t supported_pages(const struct plx_bdev_info *disk, uint8_t *page);

static const struct {
	uint8_t code;
	uint32_t (*fill)(const struct plx_bdev_info *disk, uint8_t *page);
} pages[] = {
	{ 0x00, supported_pages }, { 0x80, serial_number }, { 0x83, identification },
	{ 0x86, extended_data },   { 0xb0, block_limits },  { 0xb1, characteristics },
	{ 0xb2, provisioning },
};

static uint32_t supported_pages(const struct plx_bdev_info *disk, uint8_t *page)
{
	for (size_t i = 0; i < PLX_COUNT_OF(pages); i++)
		page[PAGE_HEADER_BYTES + i] = pages[i].code;
	return PAGE_HEADER_BYTES + PLX_COUNT_OF(pages);
}

/* 0 for a page that we lack. */
static uint32_t product_data(const struct plx_bdev_info *disk, unsigned code, uint8_t *page)
{
	for (size_t i = 0; i < PLX_COUNT_OF(pages); i++) {
		if (pages[i].code != code)
			continue;
		uint32_t bytes = pages[i].fill(disk, page);
		page[1] = code;
		scsi_put(page + 2, 2, bytes - PAGE_HEADER_BYTES);
		return bytes;
	}
	return 0;
}

enum plx_scsi_result scsi_inquiry(struct plx_scsi_command *command)
{
	enum { WANTS_PAGE = 0x01, OBSOLETE_COMMAND_DATA = 0x02 };
	const struct plx_bdev_info *disk = command->path ? scsi_disk(command) : NULL;
	const uint8_t *cdb = command->cdb;
	uint8_t data[PAGE_BYTES] = { 0 };
	uint32_t bytes;

	if (!(cdb[1] & WANTS_PAGE))
		bytes = cdb[2] ? 0 : standard_data(disk, data);
	else if (disk)
		bytes = product_data(disk, cdb[2], data);
	else
		return PLX_SCSI_NO_SUCH_UNIT;
	if (!bytes || cdb[1] & OBSOLETE_COMMAND_DATA)
		return PLX_SCSI_BAD_CDB_FIELD;
	return scsi_reply(command, data, bytes, scsi_get(cdb + 3, 2));
}

/* A target has LUN 0, whose address is eight zeroes, and no well-known LUN. */
enum plx_scsi_result scsi_report_luns(struct plx_scsi_command *command)
{
	enum { ORDINARY, WELL_KNOWN, ALL };
	unsigned selection = command->cdb[2];
	uint8_t data[16] = { [3] = selection == WELL_KNOWN ? 0 : 8 };

	if (selection > ALL)
		return PLX_SCSI_BAD_CDB_FIELD;
	return scsi_reply(command, data, 8 + data[3], scsi_get(command->cdb + 6, 4));
}
