/* Turns bytes into PDUs, however they are cut up, and checks their framing. */
#include "internal.h"

#include <stdio.h>
#include <string.h>

const struct pdu_kind pdu_kinds[PLX_TCP_TYPE_COUNT] = {
	[PLX_TCP_IC_REQUEST] = { sizeof(struct plx_tcp_ic), false, false },
	[PLX_TCP_IC_RESPONSE] = { sizeof(struct plx_tcp_ic), false, false },
	[PLX_TCP_H2C_TERMINATE] = { sizeof(struct plx_tcp_terminate), false, true },
	[PLX_TCP_C2H_TERMINATE] = { sizeof(struct plx_tcp_terminate), false, true },
	[PLX_TCP_COMMAND] = { sizeof(struct plx_tcp_command), true, true },
	[PLX_TCP_RESPONSE] = { sizeof(struct plx_tcp_response), true, false },
	[PLX_TCP_H2C_DATA] = { sizeof(struct plx_tcp_transfer), true, true },
	[PLX_TCP_C2H_DATA] = { sizeof(struct plx_tcp_transfer), true, true },
	[PLX_TCP_R2T] = { sizeof(struct plx_tcp_transfer), true, false },
};

struct input {
	const uint8_t *at;
	size_t left;
};

#define REFUSE_FIELD(stream, field)                                           \
	plx_pdu_stream_fail(stream, PLX_TCP_INVALID_HEADER_FIELD,             \
			    offsetof(struct plx_tcp_common, field),           \
			    "a PDU of type %u has the invalid " #field " %u", \
			    (stream)->header.common.type, (unsigned)(stream)->header.common.field)

static void expect(struct plx_pdu_stream *stream, enum pdu_stage stage, uint32_t bytes)
{
	stream->in.stage = stage;
	stream->in.have = 0;
	stream->in.want = bytes;
}

void pdu_expect_header(struct plx_pdu_stream *stream)
{
	expect(stream, PDU_COMMON, sizeof(struct plx_tcp_common));
}

static void advance(struct input *input, size_t bytes)
{
	input->at += bytes;
	input->left -= bytes;
}

/* Takes what the stage still wants, into `to` unless that is NULL; true if it now has it all. */
static inline bool collect(struct plx_pdu_stream *stream, struct input *input, void *to)
{
	uint32_t bytes = plx_min(input->left, stream->in.want - stream->in.have);

	if (to)
		memcpy((uint8_t *)to + stream->in.have, input->at, bytes);
	advance(input, bytes);
	stream->in.have += bytes;
	return stream->in.have == stream->in.want;
}

static uint8_t digests_in_use(const struct plx_pdu_stream *stream)
{
	return pdu_kinds[stream->header.common.type].has_digests ? stream->digests : 0;
}

static bool is_termination(uint8_t type)
{
	return type == PLX_TCP_H2C_TERMINATE || type == PLX_TCP_C2H_TERMINATE;
}

static void check_common(struct plx_pdu_stream *stream)
{
	const struct plx_tcp_common *common = &stream->header.common;
	bool is_ic = common->type <= PLX_TCP_IC_RESPONSE;

	if (plx_unlikely(common->type >= PLX_TCP_TYPE_COUNT || !pdu_kinds[common->type].hlen ||
			 (common->type & 1) != stream->ops->is_host)) {
		REFUSE_FIELD(stream, type);
	} else if (plx_unlikely(is_ic == stream->in.has_seen_ic && !is_termination(common->type))) {
		plx_pdu_stream_fail(stream, PLX_TCP_SEQUENCE_ERROR, 0,
				    "a PDU of type %u came %s the connection was initialised",
				    common->type, is_ic ? "after" : "before");
	} else if (plx_unlikely(common->hlen != pdu_kinds[common->type].hlen)) {
		REFUSE_FIELD(stream, hlen);
	} else if (plx_unlikely(pdu_kinds[common->type].has_digests &&
				((common->flags ^ stream->digests) & PLX_TCP_HEADER_DIGEST))) {
		REFUSE_FIELD(stream, flags);
	} else {
		stream->in.stage = PDU_HEADER;
		stream->in.want = common->hlen + pdu_header_digest_bytes(digests_in_use(stream));
	}
}

static bool digest_follows(const uint8_t *data, size_t bytes, uint32_t *digest)
{
	memcpy(digest, data + bytes, sizeof(*digest));
	return plx_crc32c(0, data, bytes) == *digest;
}

static void accept_termination(struct plx_pdu_stream *stream)
{
	char cause[96];

	snprintf(cause, sizeof(cause), "the peer ended the connection with error %u (detail %#x)",
		 stream->header.terminate.status, stream->header.terminate.information);
	pdu_stream_end(stream, true, cause);
}

/* Sets `data_bytes`, or fails the stream. */
static void measure_data(struct plx_pdu_stream *stream, uint32_t header_bytes)
{
	const struct plx_tcp_common *common = &stream->header.common;
	uint32_t trailer_bytes = pdu_data_digest_bytes(stream->digests);

	if (plx_unlikely(common->plen < header_bytes || !pdu_kinds[common->type].may_have_data))
		REFUSE_FIELD(stream, plen);
	else if (plx_unlikely(common->pdo < header_bytes || common->pdo % 4 ||
			      common->pdo + trailer_bytes >= common->plen))
		REFUSE_FIELD(stream, pdo);
	else if (plx_unlikely((common->flags ^ stream->digests) & PLX_TCP_DATA_DIGEST))
		REFUSE_FIELD(stream, flags);
	else
		stream->data_bytes = common->plen - common->pdo - trailer_bytes;
}

/* The usual case: the data came with its header. Returns false if it has to be collected. */
static bool deliver_whole(struct plx_pdu_stream *stream, struct input *input, uint32_t padding)
{
	uint32_t rest = stream->header.common.plen - stream->in.want, digest;

	if (input->left < rest)
		return false;
	const uint8_t *data = input->at + padding;
	if (stream->digests & PLX_TCP_DATA_DIGEST &&
	    !digest_follows(data, stream->data_bytes, &digest))
		return false;
	advance(input, rest);
	stream->ops->header(stream, data);
	if (stream->in.wants_data) {
		plx_iov_scatter(stream->in.iov, stream->in.iov_count, stream->in.skip, data,
				stream->data_bytes);
		stream->ops->data(stream, true);
	}
	return true;
}

static void accept_data_header(struct plx_pdu_stream *stream, struct input *input)
{
	measure_data(stream, stream->in.want);
	if (plx_unlikely(!stream->is_running))
		return;
	uint32_t padding = stream->header.common.pdo - stream->in.want;

	stream->in.is_bulk = stream->data_bytes >= PDU_BULK_BYTES;
	if (deliver_whole(stream, input, padding)) {
		pdu_expect_header(stream);
		return;
	}
	stream->ops->header(stream, NULL);
	stream->in.crc = 0;
	if (padding)
		expect(stream, PDU_PADDING, padding);
	else
		expect(stream, PDU_DATA, stream->data_bytes);
}

static void accept_header(struct plx_pdu_stream *stream, struct input *input)
{
	const struct plx_tcp_common *common = &stream->header.common;
	uint32_t digest;

	stream->in.has_seen_ic = true;
	stream->in.wants_data = false;
	stream->in.iov_count = stream->data_bytes = 0;
	if (stream->in.want > common->hlen &&
	    !digest_follows(stream->header.bytes, common->hlen, &digest)) {
		plx_pdu_stream_fail(stream, PLX_TCP_HEADER_DIGEST_ERROR, digest,
				    "a PDU of type %u has a wrong header digest", common->type);
	} else if (plx_unlikely(is_termination(common->type))) {
		accept_termination(stream);
	} else if (common->plen == stream->in.want) {
		stream->ops->header(stream, NULL);
		pdu_expect_header(stream);
	} else {
		accept_data_header(stream, input);
	}
}

static void finish_data(struct plx_pdu_stream *stream, bool is_intact)
{
	if (stream->in.wants_data)
		stream->ops->data(stream, is_intact);
	pdu_expect_header(stream);
}

void pdu_count_placed(struct plx_pdu_stream *stream, uint32_t bytes)
{
	stream->in.have += bytes;
	if (stream->in.have < stream->in.want)
		return;
	if (stream->digests & PLX_TCP_DATA_DIGEST)
		expect(stream, PDU_DATA_DIGEST, PLX_TCP_DIGEST_BYTES);
	else
		finish_data(stream, true);
}

static void place_data(struct plx_pdu_stream *stream, struct input *input)
{
	uint32_t bytes = plx_min(input->left, stream->in.want - stream->in.have);

	if (stream->digests & PLX_TCP_DATA_DIGEST)
		stream->in.crc = plx_crc32c(stream->in.crc, input->at, bytes);
	plx_iov_scatter(stream->in.iov, stream->in.iov_count,
			(size_t)stream->in.skip + stream->in.have, input->at, bytes);
	advance(input, bytes);
	pdu_count_placed(stream, bytes);
}

/*
 * The usual case: a whole header is at hand. Copies of a fixed size can be read back at once, where
 * the C library's would first wait for the last write's data to reach memory.
 */
static bool take_whole_header(struct plx_pdu_stream *stream, struct input *input)
{
	const size_t sqe_at = sizeof(struct plx_tcp_common), end = sizeof(struct plx_tcp_command);

	if (stream->in.have || input->left < end)
		return false;
	memcpy(&stream->header.common, input->at, sqe_at);
	memcpy(&stream->header.command.sqe, input->at + sqe_at, end - sqe_at);
	check_common(stream);
	stream->in.have = plx_min(stream->in.want, end);
	advance(input, stream->in.have);
	if (stream->is_running && stream->in.have == stream->in.want)
		accept_header(stream, input);
	return true;
}

void plx_pdu_stream_feed(struct plx_pdu_stream *stream, const void *bytes, size_t count)
{
	struct input input = { bytes, count };

	while (input.left && stream->is_running) {
		switch ((enum pdu_stage)stream->in.stage) {
		case PDU_COMMON:
			if (!take_whole_header(stream, &input) &&
			    collect(stream, &input, &stream->header))
				check_common(stream);
			break;
		case PDU_HEADER:
			if (collect(stream, &input, &stream->header))
				accept_header(stream, &input);
			break;
		case PDU_PADDING:
			if (collect(stream, &input, NULL))
				expect(stream, PDU_DATA, stream->data_bytes);
			break;
		case PDU_DATA:
			place_data(stream, &input);
			break;
		case PDU_DATA_DIGEST:
			if (collect(stream, &input, &stream->in.digest))
				finish_data(stream, stream->in.digest == stream->in.crc);
			break;
		}
	}
}

void plx_pdu_receive_into(struct plx_pdu_stream *stream, const struct iovec *iov,
			  uint32_t iov_count, uint32_t skip)
{
	stream->in.wants_data = stream->is_running;
	stream->in.iov = iov;
	stream->in.iov_count = iov_count;
	stream->in.skip = skip;
}
