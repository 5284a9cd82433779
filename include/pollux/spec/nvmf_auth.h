/* The messages of NVMe in-band authentication, which Authentication Send and Receive carry. */
#pragma once

#include <pollux/spec/nvme.h>

/* Dword 10 of both commands: security protocol 0xe9, and 1 in its two specific fields. */
#define PLX_NVMF_AUTH_PROTOCOL 0xe9010100u
#define PLX_NVMF_AUTH_PROTOCOL_MASK 0xffffff00u

/* A message's type in the low byte, and its identifier in the high one. */
enum plx_nvmf_auth_kind {
	PLX_NVMF_AUTH_NEGOTIATE = 0x0000,
	PLX_NVMF_AUTH_CHALLENGE = 0x0101,
	PLX_NVMF_AUTH_REPLY = 0x0201,
	PLX_NVMF_AUTH_SUCCESS1 = 0x0301,
	PLX_NVMF_AUTH_SUCCESS2 = 0x0401,
	PLX_NVMF_AUTH_FAILURE2 = 0xf000, /* from the host */
	PLX_NVMF_AUTH_FAILURE1 = 0xf100,
};

enum plx_nvmf_auth_explanation {
	PLX_NVMF_AUTH_FAILED = 1,
	PLX_NVMF_AUTH_PROTOCOL_UNUSABLE,
	PLX_NVMF_AUTH_CONCATENATION_MISMATCH,
	PLX_NVMF_AUTH_HASH_UNUSABLE,
	PLX_NVMF_AUTH_GROUP_UNUSABLE,
	PLX_NVMF_AUTH_INCORRECT_PAYLOAD,
	PLX_NVMF_AUTH_INCORRECT_MESSAGE,
};

enum { PLX_NVMF_AUTH_DHCHAP = 1, PLX_NVMF_AUTH_MAX_IDS = 30, PLX_NVMF_AUTH_REASON_FAILED = 1 };

struct plx_nvmf_auth_header {
	uint16_t kind, reserved, transaction;
};

/* Offers follow it. */
struct plx_nvmf_auth_negotiate {
	struct plx_nvmf_auth_header header;
	uint8_t concatenation, offer_count;
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_auth_negotiate, 8);

struct plx_nvmf_auth_offer {
	uint8_t protocol, reserved, hash_count, group_count;
	uint8_t hashes[PLX_NVMF_AUTH_MAX_IDS], groups[PLX_NVMF_AUTH_MAX_IDS];
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_auth_offer, 64);

/* Then the challenge and the Diffie-Hellman value. */
struct plx_nvmf_auth_challenge {
	struct plx_nvmf_auth_header header;
	uint8_t hash_bytes, reserved, hash, group;
	uint16_t value_bytes;
	uint32_t sequence;
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_auth_challenge, 16);

/* Then the response, the host's own challenge (or zeroes), and the Diffie-Hellman value. */
struct plx_nvmf_auth_reply {
	struct plx_nvmf_auth_header header;
	uint8_t hash_bytes, reserved7, has_challenge, reserved9;
	uint16_t value_bytes;
	uint32_t sequence;
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_auth_reply, 16);

/* Then the response, if it has one. Success2 has the same size, and nothing but its header. */
struct plx_nvmf_auth_success {
	struct plx_nvmf_auth_header header;
	uint8_t hash_bytes, reserved7, has_response, reserved9[7];
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_auth_success, 16);

struct plx_nvmf_auth_failure {
	struct plx_nvmf_auth_header header;
	uint8_t reason, explanation;
};
PLX_NVME_ASSERT_SIZE(plx_nvmf_auth_failure, 8);
