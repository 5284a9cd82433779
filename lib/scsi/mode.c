/* Mode pages. None of their values can be changed. */
#include "internal.h"

enum { PAGE_RECOVERY = 0x01, PAGE_CACHING = 0x08, PAGE_CONTROL = 0x0a, PAGE_EXCEPTIONS = 0x1c };
enum { PAGE_CODE_MASK = 0x3f, ALL_PAGES = 0x3f, ALL_SUBPAGES = 0xff };
enum { SHORT_DESCRIPTOR_BYTES = 8, LONG_DESCRIPTOR_BYTES = 16, MAX_PAGE_BYTES = 20 };
/* A header, a block descriptor and every page fit with room to spare. */
enum { MAX_LIST_BYTES = 255 };

/* Writes a page into zeroed memory and returns its length; 0 for a page that we lack. */
static uint32_t put_page(const struct plx_bdev_info *disk, unsigned code, uint8_t *page)
{
	enum { WRITE_CACHE = 0x04, TASK_SET_EACH = 0x20, MAY_REORDER = 0x10, NO_EXCEPTIONS = 0x08 };
	uint32_t bytes = 12;

	switch (code) {
	case PAGE_RECOVERY:
		break;
	case PAGE_CACHING:
		bytes = 20;
		page[2] = disk->has_write_cache ? WRITE_CACHE : 0;
		break;
	case PAGE_CONTROL:
		page[2] = TASK_SET_EACH;
		page[3] = MAY_REORDER;
		scsi_put(page + 8, 2, UINT16_MAX); /* no limit on how long we may be busy */
		break;
	case PAGE_EXCEPTIONS:
		page[2] = NO_EXCEPTIONS;
		break;
	default:
		return 0;
	}
	page[0] = code;
	page[1] = bytes - 2;
	return bytes;
}

static uint32_t put_descriptor(const struct plx_scsi_command *command, bool is_long, uint8_t *at)
{
	if (is_long) {
		scsi_put(at, 8, scsi_capacity(command));
		scsi_put(at + 12, 4, command->path->block_size);
		return LONG_DESCRIPTOR_BYTES;
	}
	scsi_put(at, 4, plx_min(scsi_capacity(command), UINT32_MAX));
	scsi_put(at + 5, 3, command->path->block_size);
	return SHORT_DESCRIPTOR_BYTES;
}

static uint32_t put_pages(const struct plx_bdev_info *disk, unsigned wanted, bool as_mask,
			  uint8_t *at)
{
	uint32_t bytes = 0;

	for (unsigned code = 0; code < ALL_PAGES; code++) {
		if (wanted != code && wanted != ALL_PAGES)
			continue;
		uint32_t page_bytes = put_page(disk, code, at + bytes);
		if (page_bytes && as_mask)
			memset(at + bytes + 2, 0, page_bytes - 2);
		bytes += page_bytes;
	}
	return bytes;
}

enum plx_scsi_result scsi_mode_sense(struct plx_scsi_command *command)
{
	enum { CURRENT, CHANGEABLE, DEFAULT, SAVED };
	enum {
		NO_DESCRIPTOR = 0x08,
		LONG_DESCRIPTOR = 0x10,
		WRITE_PROTECTED = 0x80,
		HAS_FUA = 0x10
	};
	const struct plx_bdev_info *disk = scsi_disk(command);
	const uint8_t *cdb = command->cdb;
	bool is_short = cdb[0] == SCSI_MODE_SENSE_6;
	uint32_t header_bytes = is_short ? 4 : 8, descriptor_bytes = 0;
	uint8_t data[MAX_LIST_BYTES] = { 0 };
	unsigned values = cdb[2] >> 6;

	if (values == SAVED)
		return PLX_SCSI_CANNOT_SAVE;
	if (!(cdb[1] & NO_DESCRIPTOR))
		descriptor_bytes = put_descriptor(command, !is_short && cdb[1] & LONG_DESCRIPTOR,
						  data + header_bytes);
	uint32_t bytes = header_bytes + descriptor_bytes;
	uint32_t page_bytes =
		put_pages(disk, cdb[2] & PAGE_CODE_MASK, values == CHANGEABLE, data + bytes);
	if (!page_bytes || (cdb[3] && cdb[3] != ALL_SUBPAGES))
		return PLX_SCSI_BAD_CDB_FIELD;
	bytes += page_bytes;

	unsigned length_bytes = is_short ? 1 : 2;
	scsi_put(data, length_bytes, bytes - length_bytes);
	data[length_bytes + 1] = HAS_FUA | (disk->is_read_only ? WRITE_PROTECTED : 0);
	if (descriptor_bytes == LONG_DESCRIPTOR_BYTES)
		data[4] = 1;
	data[header_bytes - 1] = descriptor_bytes;
	return scsi_reply(command, data, bytes, scsi_parse_length(cdb));
}

/* A count of 0 also means "keep the capacity". */
static bool is_same_descriptor(const struct plx_scsi_command *command, const uint8_t *sent,
			       uint32_t bytes)
{
	bool is_long = bytes == LONG_DESCRIPTOR_BYTES;
	uint8_t ours[LONG_DESCRIPTOR_BYTES] = { 0 };
	unsigned skip = scsi_get(sent, is_long ? 8 : 4) ? 0 : bytes / 2;

	return put_descriptor(command, is_long, ours) == bytes &&
	       !memcmp(sent + skip, ours + skip, bytes - skip);
}

static enum plx_scsi_result check_pages(const struct plx_bdev_info *disk, const uint8_t *sent,
					uint32_t bytes)
{
	enum { SAVABLE = 0x80 };

	while (bytes) {
		uint8_t ours[MAX_PAGE_BYTES] = { 0 };
		uint32_t page_bytes = put_page(disk, sent[0] & ~SAVABLE, ours);

		if (page_bytes > bytes)
			return PLX_SCSI_BAD_LIST_LENGTH;
		if (!page_bytes || memcmp(sent + 1, ours + 1, page_bytes - 1))
			return PLX_SCSI_BAD_LIST_FIELD;
		sent += page_bytes;
		bytes -= page_bytes;
	}
	return PLX_SCSI_GOOD;
}

/* Succeeds only if it changes nothing, so that no host believes that it turned a cache off. */
enum plx_scsi_result scsi_mode_select(struct plx_scsi_command *command)
{
	enum { SAVE = 0x01 };
	bool is_short = command->cdb[0] == SCSI_MODE_SELECT_6;
	uint32_t bytes = scsi_parse_length(command->cdb), header_bytes = is_short ? 4 : 8;
	uint8_t data[MAX_LIST_BYTES] = { 0 };

	if (command->cdb[1] & SAVE || bytes > sizeof(data))
		return PLX_SCSI_BAD_CDB_FIELD;
	if (!bytes)
		return PLX_SCSI_GOOD;
	if (!scsi_fetch(command, data, bytes))
		return PLX_SCSI_OVERRUN;
	uint32_t descriptor_bytes = is_short ? data[3] : scsi_get(data + 6, 2);
	uint32_t pages_at = header_bytes + descriptor_bytes;
	if (pages_at > bytes)
		return PLX_SCSI_BAD_LIST_LENGTH;
	if (descriptor_bytes && !is_same_descriptor(command, data + header_bytes, descriptor_bytes))
		return PLX_SCSI_BAD_LIST_FIELD;
	return check_pages(scsi_disk(command), data + pages_at, bytes - pages_at);
}
