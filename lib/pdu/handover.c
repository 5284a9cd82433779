/* A paused stream on its way to another daemon: the PDU that is half in, and those not yet out. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

/* Whole PDUs that the old daemon framed, queued as the data of one that has no header. */
struct backlog {
	struct plx_pdu_out out;
	struct plx_tcp_common extent;
	struct iovec iov;
	char bytes[];
};

static void carry_input(struct plx_pdu_stream *stream, struct plx_record *record)
{
	plx_record_carry(record, "stage", stream->in.stage);
	plx_record_carry(record, "have", stream->in.have);
	plx_record_carry(record, "want", stream->in.want);
	plx_record_carry(record, "data_bytes", stream->data_bytes);
	plx_record_carry(record, "is_bulk", stream->in.is_bulk);
	plx_record_carry(record, "skip", stream->in.skip);
	plx_record_carry(record, "crc", stream->in.crc);
	plx_record_carry(record, "digest", stream->in.digest);
	plx_record_carry_bytes(record, "header", &stream->header, sizeof(stream->header));
}

static void carry_terms(struct plx_pdu_stream *stream, struct plx_record *record)
{
	plx_record_carry_fd(record, "socket", &stream->sock.fd);
	plx_record_carry(record, "digests", stream->digests);
	plx_record_carry(record, "peer_pda", stream->peer_pda);
	plx_record_carry(record, "has_seen_ic", stream->in.has_seen_ic);
}

bool plx_pdu_stream_is_placing(const struct plx_pdu_stream *stream)
{
	return stream->in.wants_data && stream->in.stage > PDU_HEADER;
}

void plx_pdu_stream_export(struct plx_pdu_stream *stream, struct plx_record *record)
{
	size_t bytes = 0;

	carry_terms(stream, record);
	if (stream->in.stage != PDU_COMMON || stream->in.have)
		carry_input(stream, plx_record_add(record, "input"));
	for (const struct plx_pdu_out *out = stream->out.first; out; out = out->next)
		bytes += out->header->plen;
	uint8_t *to = plx_record_reserve(record, "output", bytes);
	for (const struct plx_pdu_out *out = stream->out.first; to && out; out = out->next)
		to = pdu_render(to, out);
	plx_record_put(record, "sent_bytes", stream->out.sent_bytes);
}

static bool input_is_sound(const struct plx_pdu_stream *stream)
{
	const uint32_t most[] = {
		[PDU_COMMON] = sizeof(struct plx_tcp_common),
		[PDU_HEADER] = sizeof(stream->header),
		[PDU_PADDING] = UINT8_MAX,
		[PDU_DATA] = UINT32_MAX,
		[PDU_DATA_DIGEST] = PLX_TCP_DIGEST_BYTES,
	};

	return stream->in.stage < PLX_COUNT_OF(most) && stream->in.want <= most[stream->in.stage] &&
	       stream->in.have < stream->in.want &&
	       (stream->in.stage == PDU_COMMON || stream->header.common.type < PLX_TCP_TYPE_COUNT);
}

static void backlog_sent(struct plx_pdu_out *out)
{
	free(plx_container_of(out, struct backlog, out));
}

static void import_output(struct plx_pdu_stream *stream, struct plx_record *record)
{
	size_t bytes;
	const void *output = plx_record_get_bytes(record, "output", &bytes);

	if (!bytes)
		return;
	struct backlog *backlog = bytes <= UINT32_MAX ? malloc(sizeof(*backlog) + bytes) : NULL;
	if (!backlog) {
		plx_record_reject(record, "output");
		return;
	}
	*backlog = (struct backlog){
		.out = { &backlog->extent, &backlog->iov, 1, .bytes = bytes, .done = backlog_sent },
		.extent.plen = bytes,
		.iov = { backlog->bytes, bytes },
	};
	memcpy(backlog->bytes, output, bytes);
	stream->out.first = &backlog->out;
	stream->out.end = &backlog->out.next;
	stream->out.sent_bytes = plx_record_get(record, "sent_bytes", bytes - 1);
}

void plx_pdu_stream_import(struct plx_pdu_stream *stream, const struct plx_pdu_stream_ops *ops,
			   struct plx_record *record)
{
	pdu_stream_init(stream, ops);
	carry_terms(stream, record);
	struct plx_record *input = plx_record_find(record, "input");
	if (input)
		carry_input(stream, input);
	if (stream->sock.fd < 0 || stream->peer_pda > PLX_TCP_MAX_PDA || !input_is_sound(stream))
		plx_record_reject(record, "input");
	import_output(stream, record);
}

void plx_pdu_stream_place_again(struct plx_pdu_stream *stream, const struct iovec *iov,
				uint32_t iov_count)
{
	plx_pdu_receive_into(stream, iov, iov_count, stream->in.skip);
}
