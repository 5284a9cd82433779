/* The numbers of SCSI that a disk needs, from SPC-4 and SBC-3. Fields are big-endian. */
#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

enum scsi_opcode {
	SCSI_TEST_UNIT_READY = 0x00,
	SCSI_REQUEST_SENSE = 0x03,
	SCSI_READ_6 = 0x08,
	SCSI_WRITE_6 = 0x0a,
	SCSI_INQUIRY = 0x12,
	SCSI_MODE_SELECT_6 = 0x15,
	SCSI_RESERVE_6 = 0x16,
	SCSI_RELEASE_6 = 0x17,
	SCSI_MODE_SENSE_6 = 0x1a,
	SCSI_START_STOP_UNIT = 0x1b,
	SCSI_READ_CAPACITY_10 = 0x25,
	SCSI_READ_10 = 0x28,
	SCSI_WRITE_10 = 0x2a,
	SCSI_VERIFY_10 = 0x2f,
	SCSI_SYNCHRONIZE_CACHE_10 = 0x35,
	SCSI_WRITE_SAME_10 = 0x41,
	SCSI_UNMAP = 0x42,
	SCSI_MODE_SELECT_10 = 0x55,
	SCSI_RESERVE_10 = 0x56,
	SCSI_RELEASE_10 = 0x57,
	SCSI_MODE_SENSE_10 = 0x5a,
	SCSI_PERSISTENT_RESERVE_IN = 0x5e,
	SCSI_PERSISTENT_RESERVE_OUT = 0x5f,
	SCSI_READ_16 = 0x88,
	SCSI_WRITE_16 = 0x8a,
	SCSI_VERIFY_16 = 0x8f,
	SCSI_SYNCHRONIZE_CACHE_16 = 0x91,
	SCSI_WRITE_SAME_16 = 0x93,
	SCSI_SERVICE_ACTION_IN_16 = 0x9e,
	SCSI_REPORT_LUNS = 0xa0,
	SCSI_MAINTENANCE_IN = 0xa3,
	SCSI_READ_12 = 0xa8,
	SCSI_WRITE_12 = 0xaa,
	SCSI_VERIFY_12 = 0xaf,
};

/* Service actions, in the low bits of the second byte. */
enum {
	SCSI_ACTION_MASK = 0x1f,
	SCSI_READ_CAPACITY_16 = 0x10, /* of SERVICE ACTION IN */
	SCSI_REPORT_OPCODES = 0x0c,   /* of MAINTENANCE IN */
};

enum scsi_reserve_in_action {
	SCSI_PR_READ_KEYS,
	SCSI_PR_READ_RESERVATION,
	SCSI_PR_REPORT_CAPABILITIES,
	SCSI_PR_READ_FULL_STATUS,
};

enum scsi_reserve_out_action {
	SCSI_PR_REGISTER,
	SCSI_PR_RESERVE,
	SCSI_PR_RELEASE,
	SCSI_PR_CLEAR,
	SCSI_PR_PREEMPT,
	SCSI_PR_PREEMPT_AND_ABORT,
	SCSI_PR_REGISTER_IGNORING_KEY,
};

enum scsi_reservation_type {
	SCSI_PR_NONE = 0,
	SCSI_PR_WRITE_EXCLUSIVE = 1,
	SCSI_PR_EXCLUSIVE_ACCESS = 3,
	SCSI_PR_WRITE_EXCLUSIVE_REGISTRANTS = 5,
	SCSI_PR_EXCLUSIVE_ACCESS_REGISTRANTS = 6,
	SCSI_PR_WRITE_EXCLUSIVE_ALL = 7,
	SCSI_PR_EXCLUSIVE_ACCESS_ALL = 8,
};

/* Bits of the second byte of a block command, and of the last byte of any. */
enum {
	SCSI_CDB_PROTECT = 0xe0,
	SCSI_CDB_FUA = 0x08,
	SCSI_CONTROL_NACA = 0x04,
};

enum scsi_status {
	SCSI_STATUS_GOOD = 0x00,
	SCSI_STATUS_CHECK_CONDITION = 0x02,
	SCSI_STATUS_BUSY = 0x08,
	SCSI_STATUS_RESERVATION_CONFLICT = 0x18,
};

#define SCSI_FIXED_SENSE_BYTES 18

/* The opcode's group gives the length of the command. Ours have one of these four. */
static inline unsigned scsi_cdb_bytes(uint8_t opcode)
{
	if (opcode < 0x80)
		return opcode < 0x20 ? 6 : 10;
	return opcode < 0xa0 ? 16 : 12;
}

/* A field of one to eight bytes. */
static inline uint64_t scsi_get(const uint8_t *field, unsigned bytes)
{
	uint64_t value = 0;

	memcpy(&value, field, bytes);
	return be64toh(value) >> (64 - 8 * bytes);
}

static inline void scsi_put(uint8_t *field, unsigned bytes, uint64_t value)
{
	value = htobe64(value << (64 - 8 * bytes));
	memcpy(field, &value, bytes);
}
