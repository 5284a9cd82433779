#pragma once

#include <pollux/pdu.h>

/* What a stream is in the middle of receiving. These numbers are in the handover's format. */
enum pdu_stage { PDU_COMMON, PDU_HEADER, PDU_PADDING, PDU_DATA, PDU_DATA_DIGEST };

/* Data of this size is received straight into its place, at the price of a system call. */
#define PDU_BULK_BYTES (32 * PLX_KIB)

struct pdu_kind {
	uint8_t hlen; /* 0: there is no such type */
	bool has_digests, may_have_data;
};

extern const struct pdu_kind pdu_kinds[PLX_TCP_TYPE_COUNT];

static inline uint32_t pdu_header_digest_bytes(uint8_t digests)
{
	return digests & PLX_TCP_HEADER_DIGEST ? PLX_TCP_DIGEST_BYTES : 0;
}

static inline uint32_t pdu_data_digest_bytes(uint8_t digests)
{
	return digests & PLX_TCP_DATA_DIGEST ? PLX_TCP_DIGEST_BYTES : 0;
}

/* parse.c */
void pdu_expect_header(struct plx_pdu_stream *stream);
/* Accounts for data that the socket put straight into its place. */
void pdu_count_placed(struct plx_pdu_stream *stream, uint32_t bytes);

/* send.c */
/* Returns whether the socket took anything. */
bool pdu_send_queued(struct plx_pdu_stream *stream);
void pdu_drop_queued(struct plx_pdu_stream *stream);
/* Writes a queued PDU as it goes on the wire, and returns where it ends. */
uint8_t *pdu_render(uint8_t *to, const struct plx_pdu_out *out);

/* stream.c */
void pdu_stream_init(struct plx_pdu_stream *stream, const struct plx_pdu_stream_ops *ops);
void pdu_stream_end(struct plx_pdu_stream *stream, bool is_fault, const char *cause);
/* For a negative errno from the socket. */
void pdu_stream_lose(struct plx_pdu_stream *stream, int code);
