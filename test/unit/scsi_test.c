/* The commands of a SCSI disk, byte for byte. */
/* uses: scsi */
#include "scsi_rig.h"

static bool is_filled(const uint8_t *bytes, size_t count, uint8_t value)
{
	return bytes[0] == value && !memcmp(bytes, bytes + 1, count - 1);
}

static bool blocks_hold(unsigned first, unsigned count, uint8_t value)
{
	return is_filled(disk.bytes + first * BLOCK, count * BLOCK, value);
}

TEST(every_length_of_read_and_write_reaches_the_same_blocks)
{
	static const uint8_t reads[][16] = {
		{ SCSI_READ_6, 0, 1, 2, 3 },
		{ SCSI_READ_10, 0, 0, 0, 1, 2, 0, 0, 3 },
		{ SCSI_READ_12, 0, 0, 0, 1, 2, 0, 0, 0, 3 },
		{ SCSI_READ_16, [8] = 1, 2, [13] = 3 },
	};

	rig_begin();
	for (unsigned i = 0; i < PLX_COUNT_OF(reads); i++) {
		uint8_t write[16];

		memcpy(write, reads[i], sizeof(write));
		write[0] += SCSI_WRITE_6 - SCSI_READ_6;
		memset(data, i + 1, 3 * BLOCK);
		CU_ASSERT_EQUAL(send_out(&alice, write, 3 * BLOCK), PLX_SCSI_GOOD);
		CU_ASSERT(blocks_hold(0x102, 3, i + 1) && blocks_hold(0x101, 1, 0) &&
			  blocks_hold(0x105, 1, 0));
		CU_ASSERT_FALSE(disk.last.flags & PLX_IO_FUA);
		CU_ASSERT_EQUAL(ask(&bob, reads[i], 3 * BLOCK), PLX_SCSI_GOOD);
		CU_ASSERT(moved_bytes == 3 * BLOCK && is_filled(data, 3 * BLOCK, i + 1));
	}
}

TEST(no_length_means_256_blocks_only_in_6_bytes)
{
	rig_begin();
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_10), BLOCK), PLX_SCSI_GOOD);
	CU_ASSERT(!moved_bytes && !disk.io_count);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_6), BUFFER_BYTES), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(moved_bytes, 256 * BLOCK);
}

TEST(fua_and_flushes_reach_the_device)
{
	static const uint8_t forced[][16] = {
		{ SCSI_WRITE_10, SCSI_CDB_FUA, [8] = 1 },
		{ SCSI_WRITE_12, SCSI_CDB_FUA, [9] = 1 },
		{ SCSI_WRITE_16, SCSI_CDB_FUA, [13] = 1 },
	};
	static const uint8_t flushes[] = { SCSI_SYNCHRONIZE_CACHE_10, SCSI_SYNCHRONIZE_CACHE_16,
					   SCSI_START_STOP_UNIT };

	rig_begin();
	for (unsigned i = 0; i < 3; i++) {
		CU_ASSERT_EQUAL(send_out(&alice, forced[i], BLOCK), PLX_SCSI_GOOD);
		CU_ASSERT(disk.last.type == PLX_IO_WRITE && disk.last.flags & PLX_IO_FUA);
		CU_ASSERT_EQUAL(ask(&alice, CDB(flushes[i]), 0), PLX_SCSI_GOOD);
		CU_ASSERT_EQUAL(disk.last.type, PLX_IO_FLUSH);
	}
}

TEST(a_read_with_fua_leaves_its_blocks_on_the_medium)
{
	rig_begin();
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_10, SCSI_CDB_FUA, [8] = 1), BLOCK),
			PLX_SCSI_GOOD);
	CU_ASSERT(moved_bytes == BLOCK && is_filled(data, BLOCK, 0));
	CU_ASSERT(disk.io_count == 2 && disk.last.type == PLX_IO_FLUSH);
}

TEST(a_buffer_may_be_longer_but_not_shorter_or_reversed)
{
	rig_begin();
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_10, [8] = 1), 700), PLX_SCSI_GOOD);
	CU_ASSERT(moved_bytes == BLOCK && !data[BLOCK - 1] && data[BLOCK] == UNTOUCHED);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_10, [8] = 2), 700), PLX_SCSI_OVERRUN);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_WRITE_10, [8] = 1), BLOCK), PLX_SCSI_OVERRUN);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_READ_10, [8] = 1), BLOCK), PLX_SCSI_OVERRUN);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_INQUIRY, [4] = 36), 36), PLX_SCSI_OVERRUN);
	CU_ASSERT_EQUAL(disk.io_count, 1);

	struct call call;
	disk.holds_next = true;
	call_start(&call, &alice, CDB(SCSI_WRITE_10, [8] = 1), 700, true);
	disk_let_go();
	CU_ASSERT(call_wait(&call) == PLX_SCSI_GOOD && moved_bytes == BLOCK);
}

TEST(bad_commands_name_their_fault)
{
	static const struct {
		uint8_t cdb[16];
		enum plx_scsi_result result;
	} cases[] = {
		{ { 0xff }, PLX_SCSI_BAD_OPCODE },
		{ { SCSI_SERVICE_ACTION_IN_16, 0x1f }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_READ_10, 0, 0, 0, 8, 0, [8] = 1 }, PLX_SCSI_OUT_OF_RANGE },
		{ { SCSI_READ_10, 0, 0, 0, 8, 1 }, PLX_SCSI_OUT_OF_RANGE },
		{ { SCSI_READ_16, 0, 255, 255, 255, 255, 255, 255, 255, 255, [13] = 1 },
		  PLX_SCSI_OUT_OF_RANGE },
		{ { SCSI_READ_10, 0x20, [8] = 1 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_READ_10, [8] = 1, SCSI_CONTROL_NACA }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_SYNCHRONIZE_CACHE_10, 0, 1 }, PLX_SCSI_OUT_OF_RANGE },
		{ { SCSI_VERIFY_10, 0, 1 }, PLX_SCSI_OUT_OF_RANGE },
		{ { SCSI_VERIFY_10, 6 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_INQUIRY, 1, 0x89, 0, 255 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_INQUIRY, 0, 0x80, 0, 255 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_REPORT_LUNS, 0, 3, [9] = 16 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_MODE_SENSE_6, 0, 0x05, 0, 255 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_MODE_SENSE_6, 0, 0x0a, 1, 255 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_MODE_SENSE_6, 0, 0xc8, 0, 255 }, PLX_SCSI_CANNOT_SAVE },
		{ { SCSI_START_STOP_UNIT, [4] = 2 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_WRITE_SAME_10 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_WRITE_SAME_10, 0x10, [8] = 1 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_WRITE_SAME_16, 1, [10] = 1 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_WRITE_SAME_16, 1, [12] = 8, 1 }, PLX_SCSI_OUT_OF_RANGE },
		{ { SCSI_UNMAP, [8] = 7 }, PLX_SCSI_BAD_LIST_LENGTH },
		{ { SCSI_RESERVE_10, 0x10 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_PERSISTENT_RESERVE_OUT, 7, [8] = 24 }, PLX_SCSI_BAD_CDB_FIELD },
		{ { SCSI_PERSISTENT_RESERVE_OUT, [8] = 23 }, PLX_SCSI_BAD_LIST_LENGTH },
	};

	rig_begin();
	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++) {
		CU_ASSERT_EQUAL(ask(&alice, cases[i].cdb, BLOCK), cases[i].result);
		CU_ASSERT(!moved_bytes && !disk.io_count);
	}
}

TEST(device_errors_become_sense_data)
{
	uint8_t sense[SCSI_FIXED_SENSE_BYTES];

	rig_begin();
	disk.fails_with = PLX_IO_FAILED;
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_10, [8] = 1), BLOCK), PLX_SCSI_READ_ERROR);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_SYNCHRONIZE_CACHE_10), 0), PLX_SCSI_WRITE_ERROR);
	disk.fails_with = PLX_IO_NO_SPACE;
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_WRITE_SAME_10, [8] = 9), BLOCK),
			PLX_SCSI_NO_SPACE);
	plx_scsi_format_sense(PLX_SCSI_NO_SPACE, sense);
	ASSERT_BYTES(sense, 0x70, 0, 7, 0, 0, 0, 0, 10, 0, 0, 0, 0, 0x27, 7, 0, 0, 0, 0);
}

TEST(verify_compares)
{
	rig_begin();
	memset(data, 0, BLOCK);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_VERIFY_16, 2, [13] = 1), BLOCK), PLX_SCSI_GOOD);
	data[BLOCK - 1] = 1;
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_VERIFY_12, 2, [9] = 1), BLOCK),
			PLX_SCSI_MISCOMPARE);
}

TEST(write_same_repeats_a_block_or_zeroes)
{
	rig_begin();
	memset(data, 7, BLOCK);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_WRITE_SAME_10, 0x08, [5] = 1, [7] = 3, 1), BLOCK),
			PLX_SCSI_GOOD);
	CU_ASSERT(blocks_hold(0, 1, 0) && blocks_hold(1, 0x301, 7) && blocks_hold(0x302, 1, 0));
	memset(data, 0, BLOCK);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_WRITE_SAME_16, 0x08, [9] = 2, [13] = 2), BLOCK),
			PLX_SCSI_GOOD);
	CU_ASSERT(disk.last.type == PLX_IO_WRITE_ZEROES && disk.last.flags & PLX_IO_MAY_UNMAP);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_WRITE_SAME_16, 0x01, [9] = 4, [13] = 1), 0),
			PLX_SCSI_GOOD);
	CU_ASSERT(disk.last.type == PLX_IO_WRITE_ZEROES && !(disk.last.flags & PLX_IO_MAY_UNMAP));
	CU_ASSERT(blocks_hold(1, 1, 7) && blocks_hold(2, 3, 0) && blocks_hold(5, 1, 7));
}

/* Every other block from `first`, one to a range. */
static enum plx_scsi_result unmap_alternate(unsigned first, unsigned ranges)
{
	unsigned bytes = 8 + 16 * ranges;

	memset(data, 0, bytes);
	scsi_put(data, 2, bytes - 2);
	scsi_put(data + 2, 2, bytes - 8);
	for (unsigned i = 0; i < ranges; i++) {
		scsi_put(data + 8 + 16 * i, 8, first + 2 * i);
		scsi_put(data + 16 + 16 * i, 4, 1);
	}
	return send_out(&alice, CDB(SCSI_UNMAP, [7] = bytes >> 8, bytes & 255), bytes);
}

TEST(unmap_takes_a_whole_list_or_none_of_it)
{
	rig_begin();
	memset(disk.bytes, 1, sizeof(disk.bytes));
	CU_ASSERT_EQUAL(unmap_alternate(BLOCKS - 2, 2), PLX_SCSI_OUT_OF_RANGE);
	CU_ASSERT_EQUAL(unmap_alternate(0, 256), PLX_SCSI_BAD_LIST_FIELD);
	CU_ASSERT_EQUAL(unmap_alternate(0, 0), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(disk.io_count, 0);
	CU_ASSERT_EQUAL(unmap_alternate(0, 255), PLX_SCSI_GOOD);
	for (unsigned block = 0; block < 512; block++)
		CU_ASSERT(blocks_hold(block, 1, block % 2 || block >= 510));
}

TEST(a_plain_read_only_disk_claims_no_more)
{
	rig_begin_with((struct plx_bdev_info){ .is_read_only = true }, PLX_IO_READ_WRITE);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_WRITE_10, [8] = 1), BLOCK),
			PLX_SCSI_WRITE_PROTECTED);
	CU_ASSERT_EQUAL(unmap_alternate(0, 1), PLX_SCSI_BAD_OPCODE);
	ask(&alice, CDB(SCSI_MODE_SENSE_6, 0x08, 0x08, 0, 255), 255);
	ASSERT_BYTES(data, 23, 0, 0x90, 0, 0x08, 18, 0);
	ask(&alice, CDB(SCSI_INQUIRY, 1, 0xb2, 0, 255), 255);
	ASSERT_BYTES(data, 0, 0xb2, 0, 4, 0, 0, 0, 0);
	ask(&alice, CDB(SCSI_MAINTENANCE_IN, SCSI_REPORT_OPCODES, 1, SCSI_UNMAP, [9] = 255), 255);
	ASSERT_BYTES(data, 0, 1, 0, 0);
}

TEST(a_disk_past_32_bits_needs_the_long_commands)
{
	rig_begin_with(
		(struct plx_bdev_info){ .num_blocks = 0x500000000, .physical_block_size = 4096 },
		0);
	ask(&alice, CDB(SCSI_READ_CAPACITY_10), 8);
	ASSERT_BYTES(data, 255, 255, 255, 255, 0, 0, 2, 0);
	ask(&alice, CDB(SCSI_SERVICE_ACTION_IN_16, SCSI_READ_CAPACITY_16, [13] = 32), 32);
	ASSERT_BYTES(data, 0, 0, 0, 4, 255, 255, 255, 255, 0, 0, 2, 0, 0, 3, 0x80, 0);
	ask(&alice, CDB(SCSI_MODE_SENSE_10, 0x10, 0x08, [8] = 255), 255);
	ASSERT_BYTES(data, 0, 42, 0, 0x10, 1, 0, 0, 16, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2,
		     0, 8);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_16, [5] = 4, [9] = 9, [13] = 1), BLOCK),
			PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(disk.last.offset_blocks, 0x400000009);
}

TEST(inquiry_serves_what_it_lists_up_to_the_length_asked)
{
	uint8_t listed[16];

	rig_begin();
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_INQUIRY, [4] = 36), 255), PLX_SCSI_GOOD);
	CU_ASSERT(moved_bytes == 36 && data[36] == UNTOUCHED);
	CU_ASSERT_NSTRING_EQUAL(data + 8, "Pollux  Test disk       0001", 28);
	ask(&alice, CDB(SCSI_INQUIRY, 1, 0, 0, 16), 16);
	ASSERT_BYTES(data, 0, 0, 0, 7, 0, 0x80, 0x83, 0x86, 0xb0, 0xb1, 0xb2);
	memcpy(listed, data, sizeof(listed));
	for (unsigned i = 0; i < listed[3]; i++) {
		CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_INQUIRY, 1, listed[4 + i], 1), 256),
				PLX_SCSI_GOOD);
		CU_ASSERT(data[1] == listed[4 + i] && scsi_get(data + 2, 2) + 4 == moved_bytes);
	}
}

TEST(a_missing_lun_answers_only_what_a_scan_needs)
{
	struct initiator stray = { .reactor = plx_reactor_at(0) };

	CU_ASSERT(ask(&stray, CDB(SCSI_INQUIRY, [4] = 36), 36) == PLX_SCSI_GOOD && data[0] == 0x7f);
	CU_ASSERT_EQUAL(ask(&stray, CDB(SCSI_REPORT_LUNS, [9] = 255), 255), PLX_SCSI_GOOD);
	CU_ASSERT(moved_bytes == 16 && data[3] == 8 && is_filled(data + 4, 12, 0));
	CU_ASSERT_EQUAL(ask(&stray, CDB(SCSI_REQUEST_SENSE, 1, [4] = 255), 255), PLX_SCSI_GOOD);
	ASSERT_BYTES(data, 0x72, 5, 0x25, 0, 0, 0, 0, 0);
	CU_ASSERT_EQUAL(ask(&stray, CDB(SCSI_READ_10, [8] = 1), BLOCK), PLX_SCSI_NO_SUCH_UNIT);
}

TEST(mode_select_takes_back_only_what_mode_sense_gave)
{
	rig_begin();
	ask(&alice, CDB(SCSI_MODE_SENSE_6, 0, 0x3f, 0, 255), 255);
	uint8_t bytes = moved_bytes, *caching = data + 4 + 8 + 12;
	CU_ASSERT(bytes == data[0] + 1 && caching[0] == 0x08 && caching[2] == 0x04);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_MODE_SELECT_6, 0x10, [4] = bytes), bytes),
			PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_MODE_SELECT_6, 0x10, [4] = bytes - 1), bytes),
			PLX_SCSI_BAD_LIST_LENGTH);
	caching[2] = 0;
	CU_ASSERT_EQUAL(send_out(&alice, CDB(SCSI_MODE_SELECT_6, 0x10, [4] = bytes), bytes),
			PLX_SCSI_BAD_LIST_FIELD);
	ask(&alice, CDB(SCSI_MODE_SENSE_6, 0x08, 0x48, 0, 255), 255);
	CU_ASSERT(moved_bytes == 24 && is_filled(data + 6, 18, 0));
}

TEST(each_initiator_hears_of_a_resize_once)
{
	rig_begin();
	plx_bdev_resize(&disk.bdev, 2 * BLOCKS);
	CU_ASSERT(!plx_event_wait(&alice.resized, 60000) && !plx_event_wait(&bob.resized, 60000));
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_INQUIRY, [4] = 36), 36), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_10, [8] = 1), BLOCK), PLX_SCSI_CAPACITY_CHANGED);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_READ_CAPACITY_10), 8), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(scsi_get(data, 4), 2 * BLOCKS - 1);
	CU_ASSERT_EQUAL(ask(&bob, CDB(SCSI_REQUEST_SENSE, [4] = 18), 18), PLX_SCSI_GOOD);
	CU_ASSERT(data[2] == 6 && scsi_get(data + 12, 2) == 0x2a09);
	CU_ASSERT_EQUAL(probe(&bob), PLX_SCSI_GOOD);
}

/* Mostly zeroes and small numbers, so that many commands get past their first checks. */
static uint8_t sparse_byte(uint64_t *seed)
{
	uint64_t dice = unit_random(seed);

	if (dice % 4)
		return 0;
	return dice >> 8 & (dice & 4 ? 0xff : 0x1f);
}

TEST(random_commands_stay_inside_their_buffers)
{
	uint8_t opcodes[64], cdb[16];
	unsigned good = 0, rounds = unit_size(10000, 200000);
	uint64_t seed = 1;

	rig_begin();
	ask(&alice, CDB(SCSI_MAINTENANCE_IN, SCSI_REPORT_OPCODES, [8] = 2), 512);
	unsigned count = scsi_get(data, 4) / 8;
	for (unsigned i = 0; i < count; i++)
		opcodes[i] = data[4 + 8 * i];
	for (unsigned round = 0; round < rounds; round++) {
		uint32_t bytes = unit_random(&seed) % (round % 2 ? 64 : 2048);
		bool is_data_out = unit_random(&seed) % 2;
		struct call call;

		for (unsigned i = 0; i < sizeof(cdb); i++)
			cdb[i] = sparse_byte(&seed);
		for (unsigned i = 0; i < 64; i++)
			data[i] = sparse_byte(&seed);
		cdb[0] = round % 16 ? opcodes[unit_random(&seed) % count] : unit_random(&seed);
		data[bytes] = UNTOUCHED;
		uint32_t before = plx_crc32c(0, data, bytes);
		call_start(&call, &alice, cdb, bytes, is_data_out);
		good += call_wait(&call) == PLX_SCSI_GOOD;
		CU_ASSERT_FATAL(moved_bytes <= bytes && data[bytes] == UNTOUCHED);
		CU_ASSERT_FATAL(!is_data_out || before == plx_crc32c(0, data, bytes));
	}
	CU_ASSERT(good > rounds / 20);
}

int main(void)
{
	return rig_run("scsi");
}
