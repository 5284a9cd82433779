/* NVMe over Fabrics: its commands, whose fields are in struct plx_nvme_sqe, and discovery. */
#pragma once

#include <pollux/spec/nvme.h>

#define PLX_NVMF_DISCOVERY_NQN "nqn.2014-08.org.nvmexpress.discovery"
#define PLX_NVMF_UUID_NQN_PREFIX "nqn.2014-08.org.nvmexpress:uuid:"

#define PLX_NVMF_MIN_ADMIN_QUEUE_ENTRIES 32
#define PLX_NVMF_MAX_CNTLID 0xffef
#define PLX_NVMF_CNTLID_ANY_STATIC 0xfffe
#define PLX_NVMF_CNTLID_DYNAMIC 0xffff
/* A completion's `sq_head` when flow control is off. */
#define PLX_NVMF_NO_SQ_HEAD 0xffff

enum plx_nvmf_fctype {
	PLX_NVMF_PROPERTY_SET = 0x00,
	PLX_NVMF_CONNECT = 0x01,
	PLX_NVMF_PROPERTY_GET = 0x04,
	PLX_NVMF_AUTH_SEND = 0x05,
	PLX_NVMF_AUTH_RECEIVE = 0x06,
	PLX_NVMF_DISCONNECT = 0x08,
};

enum plx_nvmf_status {
	PLX_NVMF_INCOMPATIBLE_FORMAT = 0x180,
	PLX_NVMF_CONTROLLER_BUSY = 0x181,
	PLX_NVMF_INVALID_PARAMETER = 0x182,
	PLX_NVMF_RESTART_DISCOVERY = 0x183,
	PLX_NVMF_INVALID_HOST = 0x184,
	PLX_NVMF_INVALID_QUEUE_TYPE = 0x185,
	PLX_NVMF_AUTH_REQUIRED = 0x191,
};

/* In `property.attrib`. */
enum { PLX_NVMF_PROPERTY_32_BITS, PLX_NVMF_PROPERTY_64_BITS, PLX_NVMF_PROPERTY_SIZE_MASK = 7 };

/* In `connect.cattr`. */
#define PLX_NVMF_CONNECT_NO_FLOW_CONTROL (1u << 2)

/* Connect's cdw0: on success the controller's ID and these flags, */
#define PLX_NVMF_CONNECT_AUTH_REQUIRED (1u << 17)
#define PLX_NVMF_CONNECT_SECURE_CHANNEL_REQUIRED (1u << 18)
/* and with PLX_NVMF_INVALID_PARAMETER the offset at fault, in the command or else in its data. */
#define PLX_NVMF_CONNECT_FAULT_IN_DATA (1u << 16)

struct plx_nvmf_connect_data {
	uint8_t hostid[16];
	uint16_t cntlid;
	uint8_t reserved18[238];
	char subnqn[PLX_NVME_NQN_FIELD_BYTES], hostnqn[PLX_NVME_NQN_FIELD_BYTES];
	uint8_t reserved768[256];
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_connect_data, 1024);

/* ---- The discovery log ---- */

enum plx_nvmf_trtype {
	PLX_NVMF_TRTYPE_RDMA = 1,
	PLX_NVMF_TRTYPE_FC = 2,
	PLX_NVMF_TRTYPE_TCP = 3,
	PLX_NVMF_TRTYPE_INTRA_HOST = 254,
};

enum plx_nvmf_adrfam {
	PLX_NVMF_ADRFAM_IPV4 = 1,
	PLX_NVMF_ADRFAM_IPV6 = 2,
	PLX_NVMF_ADRFAM_IB = 3,
	PLX_NVMF_ADRFAM_FC = 4,
	PLX_NVMF_ADRFAM_INTRA_HOST = 254,
};

enum plx_nvmf_subtype {
	PLX_NVMF_SUBTYPE_REFERRAL = 1, /* another discovery service */
	PLX_NVMF_SUBTYPE_NVME = 2,
	PLX_NVMF_SUBTYPE_CURRENT_DISCOVERY = 3,
};

enum plx_nvmf_treq {
	PLX_NVMF_TREQ_SECURE_REQUIRED = 1,
	PLX_NVMF_TREQ_SECURE_NOT_REQUIRED = 2,
	PLX_NVMF_TREQ_SECURE_MASK = 3,
	PLX_NVMF_TREQ_FLOW_CONTROL_OPTIONAL = 1 << 2,
};

enum plx_nvmf_eflags {
	PLX_NVMF_EFLAGS_DUPLICATE = 1 << 0, /* this port returns the same log */
	PLX_NVMF_EFLAGS_PERSISTENT = 1 << 1,
};

enum { PLX_NVMF_TCP_SECTYPE_NONE = 0, PLX_NVMF_TCP_SECTYPE_TLS13 = 2 };

#define PLX_NVMF_TRSVCID_BYTES 32
#define PLX_NVMF_TRADDR_BYTES 256

/* `trsvcid` and `traddr` are padded with spaces (or, by some targets, NULs) and need not end. */
struct plx_nvmf_discovery_entry {
	uint8_t trtype, adrfam, subtype, treq;
	uint16_t portid, cntlid, asqsz, eflags;
	uint8_t reserved12[20];
	char trsvcid[PLX_NVMF_TRSVCID_BYTES];
	uint8_t reserved64[192];
	char subnqn[PLX_NVME_NQN_FIELD_BYTES];
	char traddr[PLX_NVMF_TRADDR_BYTES];
	union {
		uint8_t bytes[256];
		struct {
			uint8_t sectype;
		} tcp;
		struct {
			uint8_t qptype, prtype, cms, reserved[5];
			uint16_t pkey;
		} rdma;
	} tsas;
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_discovery_entry, 1024);

/* The entries follow it. */
struct plx_nvmf_discovery_header {
	uint64_t generation, entry_count;
	uint16_t recfmt;
	uint8_t reserved18[1006];
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_discovery_header, 1024);
