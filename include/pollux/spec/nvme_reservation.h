/* NVMe reservations: their four commands, their log and their features. */
#pragma once

#include <pollux/spec/nvme.h>

enum plx_nvme_reservation_type {
	PLX_NVME_NOT_RESERVED,
	PLX_NVME_WRITE_EXCLUSIVE,
	PLX_NVME_EXCLUSIVE_ACCESS,
	PLX_NVME_WRITE_EXCLUSIVE_REGISTRANTS_ONLY,
	PLX_NVME_EXCLUSIVE_ACCESS_REGISTRANTS_ONLY,
	PLX_NVME_WRITE_EXCLUSIVE_ALL_REGISTRANTS,
	PLX_NVME_EXCLUSIVE_ACCESS_ALL_REGISTRANTS,
};

/* Identify Namespace's `rescap`. */
enum plx_nvme_rescap {
	PLX_NVME_RESCAP_PERSISTS = 1 << 0,
	PLX_NVME_RESCAP_ALL_TYPES = 0x3f << 1,
	PLX_NVME_RESCAP_IGNORE_KEY_1_3 = 1 << 7, /* only Register may ignore the key */
};

/* The cdw10 of Register, Acquire and Release. */
#define PLX_NVME_RESERVATION_ACTION(cdw10) ((cdw10)&7)
#define PLX_NVME_RESERVATION_IGNORE_KEY (1u << 3)
#define PLX_NVME_RESERVATION_TYPE(cdw10) ((cdw10) >> 8 & 0xff)
#define PLX_NVME_RESERVATION_PERSISTENCE(cdw10) ((cdw10) >> 30)

enum plx_nvme_register_action { PLX_NVME_REGISTER, PLX_NVME_UNREGISTER, PLX_NVME_REPLACE_KEY };
enum plx_nvme_acquire_action { PLX_NVME_ACQUIRE, PLX_NVME_PREEMPT, PLX_NVME_PREEMPT_AND_ABORT };
enum plx_nvme_release_action { PLX_NVME_RELEASE, PLX_NVME_CLEAR };

enum plx_nvme_persistence_change {
	PLX_NVME_PERSISTENCE_UNCHANGED = 0,
	PLX_NVME_PERSISTENCE_OFF = 2,
	PLX_NVME_PERSISTENCE_ON = 3,
};

/* The data of Register and Acquire. Release has only the first. */
struct plx_nvme_reservation_keys {
	uint64_t current;
	uint64_t other; /* the new key, or the one to preempt */
};

/* Report: cdw10 is the 0-based count of dwords, and cdw11 asks for 128-bit host identifiers. */
#define PLX_NVME_REPORT_EXTENDED 1u
#define PLX_NVME_REGISTRANT_NOT_CONNECTED 0xffff

/* Of the header, and of each registrant, in a report that is not extended. */
#define PLX_NVME_SHORT_REPORT_BYTES 24

/* The registrants follow it. */
struct plx_nvme_reservation_status {
	uint32_t generation;
	uint8_t type;
	uint16_t registrant_count __attribute__((packed));
	uint8_t reserved7[2], persists, reserved10[54];
};
PLX_NVME_ASSERT_SIZE(plx_nvme_reservation_status, 64);
PLX_NVME_ASSERT_AT(plx_nvme_reservation_status, persists, 9);

struct plx_nvme_registrant {
	uint16_t cntlid;
	uint8_t is_holder, reserved3[5];
	union {
		struct {
			uint64_t key;
			uint8_t hostid[16];
		};
		struct {
			uint64_t hostid, key;
		} short_form;
	};
	uint8_t reserved32[32];
};
PLX_NVME_ASSERT_SIZE(plx_nvme_registrant, 64);

/* Each is also the number of the bit that masks it in PLX_NVME_FEATURE_RESERVATION_MASK. */
enum plx_nvme_reservation_notice_type {
	PLX_NVME_NO_RESERVATION_NOTICE,
	PLX_NVME_REGISTRATION_PREEMPTED,
	PLX_NVME_RESERVATION_RELEASED,
	PLX_NVME_RESERVATION_PREEMPTED,
};

/* PLX_NVME_LOG_RESERVATION. Reading one removes it. */
struct plx_nvme_reservation_notice {
	uint64_t number; /* from 1; a gap means that some were lost */
	uint8_t type, more_count, reserved10[2];
	uint32_t nsid;
	uint8_t reserved16[48];
};
PLX_NVME_ASSERT_SIZE(plx_nvme_reservation_notice, 64);
