/* Frames queued PDUs and sends them in batches. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

enum {
	BATCH_IOVS = 512,
	BATCH_FRAMING_BYTES = 16 * 1024,
	/* A header, its digest and the padding reach no further than this; then a data digest. */
	MAX_FRAMING_BYTES = UINT8_MAX + PLX_TCP_DIGEST_BYTES,
	/* A socket seldom takes more, and describing the rest would be wasted. */
	BATCH_BYTES = 2 * PLX_MIB,
	MAX_LENT_BYTES = 512 * PLX_KIB,
};

/* Everything but data is copied to `framing`, so that neighbours make one element. */
struct batch {
	struct iovec iov[BATCH_IOVS];
	uint8_t framing[BATCH_FRAMING_BYTES];
	uint32_t iov_count, framing_bytes;
	size_t bytes;
	bool ends_in_framing;
};

static void frame(const struct plx_pdu_stream *stream, struct plx_pdu_out *out)
{
	struct plx_tcp_common *header = out->header;
	const struct pdu_kind *kind = &pdu_kinds[header->type];
	uint8_t digests = kind->has_digests ? stream->digests : 0;
	uint32_t bytes = kind->hlen + pdu_header_digest_bytes(digests);

	header->hlen = kind->hlen;
	header->pdo = 0;
	if (out->bytes) {
		if (plx_unlikely(stream->peer_pda))
			bytes = plx_round_up(bytes, (stream->peer_pda + UINT64_C(1)) * 4);
		header->pdo = bytes;
		bytes += out->bytes + pdu_data_digest_bytes(digests);
	} else {
		digests &= ~PLX_TCP_DATA_DIGEST;
	}
	header->flags = (header->flags & ~PLX_TCP_BOTH_DIGESTS) | digests;
	header->plen = bytes;
}

static uint32_t digest_of_data(const struct plx_pdu_out *out)
{
	size_t skip = out->skip, left = out->bytes;
	uint32_t crc = 0;

	for (const struct iovec *iov = out->iov; left; iov++) {
		size_t start = plx_min(skip, iov->iov_len);
		size_t bytes = plx_min(iov->iov_len - start, left);

		crc = plx_crc32c(crc, (const char *)iov->iov_base + start, bytes);
		skip -= start;
		left -= bytes;
	}
	return crc;
}

void plx_pdu_send(struct plx_pdu_stream *stream, struct plx_pdu_out *out)
{
	if (plx_unlikely(!stream->is_running)) {
		if (out->done)
			out->done(out);
		return;
	}
	frame(stream, out);
	if (out->header->flags & PLX_TCP_DATA_DIGEST)
		out->data_digest = digest_of_data(out);
	if (out->is_lent)
		stream->out.lent_bytes += out->bytes;
	out->copy.iov_base = NULL;
	out->next = NULL;
	*stream->out.end = out;
	stream->out.end = &out->next;
	plx_flush_request(&stream->flush);
}

/* Appends the `bytes` just written at the end of `framing`, all but the first `skip`. */
static inline void add_framing(struct batch *batch, uint32_t bytes, uint32_t skip)
{
	if (!batch->ends_in_framing)
		batch->iov[batch->iov_count++] =
			(struct iovec){ batch->framing + batch->framing_bytes + skip, 0 };
	batch->iov[batch->iov_count - 1].iov_len += bytes - skip;
	batch->ends_in_framing = true;
	batch->framing_bytes += bytes;
	batch->bytes += bytes - skip;
}

static inline void write_header(uint8_t *to, const struct plx_tcp_common *header, uint32_t bytes)
{
	if (plx_likely(bytes == sizeof(struct plx_tcp_transfer))) {
		memcpy(to, header, sizeof(struct plx_tcp_transfer));
		return;
	}
	memcpy(to, header, header->hlen);
	if (bytes > header->hlen)
		memset(to + header->hlen, 0, bytes - header->hlen);
	if (header->flags & PLX_TCP_HEADER_DIGEST)
		memcpy(to + header->hlen, &(uint32_t){ plx_crc32c(0, header, header->hlen) },
		       PLX_TCP_DIGEST_BYTES);
}

/* Returns whether all of it fitted, with an element to spare for a digest. */
static inline bool add_data(struct batch *batch, const struct plx_pdu_out *out, uint32_t skip)
{
	struct iovec *slice = batch->iov + batch->iov_count;
	size_t bytes = out->bytes - skip, count = 1, fitted = bytes;

	skip += out->skip;
	if (plx_likely(out->iov_count == 1)) {
		*slice = (struct iovec){ (char *)out->iov->iov_base + skip, bytes };
	} else {
		count = plx_iov_slice(slice, BATCH_IOVS - 1 - batch->iov_count, out->iov,
				      out->iov_count, skip, bytes);
		fitted = plx_iov_bytes(slice, count);
	}
	batch->iov_count += count;
	batch->bytes += fitted;
	batch->ends_in_framing = false;
	return fitted == bytes;
}

/* `skip` bytes of it went earlier. Returns whether there is room for another. */
static inline bool add_pdu(struct batch *batch, const struct plx_pdu_out *out, uint32_t skip)
{
	const struct plx_tcp_common *header = out->header;
	uint32_t data_start = out->bytes ? header->pdo : header->plen;
	uint32_t data_end = data_start + out->bytes;

	if (skip < data_start) {
		write_header(batch->framing + batch->framing_bytes, header, data_start);
		add_framing(batch, data_start, skip);
		skip = data_start;
	}
	if (skip < data_end) {
		if (!add_data(batch, out, skip - data_start))
			return false;
		skip = data_end;
	}
	if (skip < header->plen) {
		memcpy(batch->framing + batch->framing_bytes, &out->data_digest,
		       PLX_TCP_DIGEST_BYTES);
		add_framing(batch, PLX_TCP_DIGEST_BYTES, skip - data_end);
	}
	return batch->iov_count + 3 <= BATCH_IOVS && batch->bytes < BATCH_BYTES &&
	       batch->framing_bytes + MAX_FRAMING_BYTES <= BATCH_FRAMING_BYTES;
}

uint8_t *pdu_render(uint8_t *to, const struct plx_pdu_out *out)
{
	const struct plx_tcp_common *header = out->header;
	uint32_t data_start = out->bytes ? header->pdo : header->plen;
	uint32_t data_end = data_start + out->bytes;

	if (data_start)
		write_header(to, header, data_start);
	if (out->bytes)
		plx_iov_gather(to + data_start, out->iov, out->iov_count, out->skip, out->bytes);
	memcpy(to + data_end, &out->data_digest, header->plen - data_end);
	return to + header->plen;
}

/* Returns what the socket did, and sets `is_blocked`. */
static ssize_t send_batch(struct plx_pdu_stream *stream)
{
	struct batch batch;
	uint32_t skip = stream->out.sent_bytes;

	batch.bytes = batch.iov_count = batch.framing_bytes = 0;
	batch.ends_in_framing = false;
	for (const struct plx_pdu_out *out = stream->out.first; out && add_pdu(&batch, out, skip);
	     out = out->next)
		skip = 0;
	ssize_t sent = plx_sock_send(&stream->sock, batch.iov, batch.iov_count);
	stream->is_blocked = sent != (ssize_t)batch.bytes;
	return sent;
}

static void release(struct plx_pdu_out *out)
{
	for (struct plx_pdu_out *next; out; out = next) {
		next = out->next;
		if (plx_unlikely(out->copy.iov_base))
			free(out->copy.iov_base);
		if (out->done)
			out->done(out);
	}
}

/* Unlists the PDUs that these bytes finished before it calls anyone, since they may send or stop.
 */
static void retire(struct plx_pdu_stream *stream, size_t bytes)
{
	struct plx_pdu_out *finished = stream->out.first, **end = &finished;

	bytes += stream->out.sent_bytes;
	for (; *end && bytes >= (*end)->header->plen; end = &(*end)->next)
		bytes -= (*end)->header->plen;
	stream->out.sent_bytes = bytes;
	stream->out.first = *end;
	if (!*end)
		stream->out.end = &stream->out.first;
	*end = NULL;
	release(finished);
}

/* Left lent, the data could be torn by a later write, and a stalled peer would pin the disk. */
static bool copy_lent_data(struct plx_pdu_stream *stream)
{
	for (struct plx_pdu_out *out = stream->out.first; out; out = out->next) {
		if (!out->is_lent)
			continue;
		out->copy = (struct iovec){ malloc(out->bytes), out->bytes };
		if (!out->copy.iov_base)
			return false;
		plx_iov_gather(out->copy.iov_base, out->iov, out->iov_count, out->skip, out->bytes);
		out->iov = &out->copy;
		out->iov_count = 1;
		out->skip = 0;
		out->is_lent = false;
	}
	return true;
}

bool pdu_send_queued(struct plx_pdu_stream *stream)
{
	bool has_sent = false;

	while (stream->out.first) {
		ssize_t sent = send_batch(stream);

		if (plx_unlikely(sent < 0)) {
			pdu_stream_lose(stream, (int)sent);
			return true;
		}
		has_sent |= sent > 0;
		retire(stream, sent);
		if (plx_unlikely(stream->is_blocked))
			break;
	}
	plx_flush_cancel(&stream->flush);
	if (plx_unlikely(stream->out.first)) {
		plx_poller_wake(&stream->poller);
		if (stream->out.lent_bytes && !copy_lent_data(stream))
			pdu_stream_end(stream, true, "the process is out of memory");
	}
	stream->out.lent_bytes = 0;
	return has_sent;
}

void pdu_drop_queued(struct plx_pdu_stream *stream)
{
	struct plx_pdu_out *first = stream->out.first;

	stream->out.first = NULL;
	stream->out.end = &stream->out.first;
	release(first);
}

void plx_pdu_stream_flush(struct plx_pdu_stream *stream)
{
	pdu_send_queued(stream);
}

bool plx_pdu_stream_may_lend(struct plx_pdu_stream *stream)
{
	if (plx_unlikely(stream->out.lent_bytes >= MAX_LENT_BYTES))
		pdu_send_queued(stream);
	return !stream->is_blocked && !(stream->digests & PLX_TCP_DATA_DIGEST);
}
