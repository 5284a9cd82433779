/* As much of NVMe/TCP as tcpload and tcpfloor need, sharing nothing with what they measure. */
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { ICREQ, ICRESP, CAPSULE_CMD = 4, CAPSULE_RESP, H2C_DATA, C2H_DATA, R2T = 9 };
enum { HEADER_DIGEST = 1, DATA_DIGEST = 2, LAST_PDU = 4, SUCCESS = 8 };
enum { OP_WRITE = 1, OP_READ, OP_IDENTIFY = 6, OP_SET_FEATURES = 9, OP_FABRICS = 0x7f };
enum { RX_BYTES = 512 * 1024, MAX_IO_BYTES = 128 * 1024, SQE_BYTES = 64 };

struct pdu_header {
	uint8_t type, flags, hlen, pdo;
	uint32_t plen;
};

/* ICReq and ICResp. */
struct ic_pdu {
	struct pdu_header h;
	uint16_t version;
	uint8_t alignment, digests;
	uint32_t max_data;
	char reserved[112];
};

/* H2CData, C2HData and R2T. */
struct data_pdu {
	struct pdu_header h;
	uint16_t cid, tag;
	uint32_t offset, length, reserved;
};

struct response {
	struct pdu_header h;
	uint64_t result;
	uint16_t sq_head, sq_id, cid, status;
};

union short_pdu {
	struct pdu_header h;
	struct response response;
	struct data_pdu data;
};

struct command {
	struct pdu_header h;
	uint8_t opcode, flags;
	uint16_t cid;
	uint32_t nsid; /* or the type of a fabrics command */
	uint64_t unused[2], sgl_address;
	uint32_t sgl_length;
	uint8_t sgl_reserved[3], sgl_type;
	uint32_t cdw[6]; /* dwords 10 to 15 */
};

union identify {
	struct {
		uint64_t blocks;
		uint8_t unused[18], format, unused2[101];
		struct {
			uint8_t metadata[2], block_shift, performance;
		} formats[16];
	} ns;
	struct {
		uint8_t unused[1792];
		uint32_t capsule_units; /* of 16 bytes */
	} controller;
	uint8_t bytes[4096];
};

static inline struct sockaddr_in loopback(uint16_t port)
{
	return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
}
