/* uses: pdu */
/* NVMe/TCP framing in either direction. Where the bytes are cut must make no difference. */
#include "fuzz.h"

#include <pollux/pdu.h>
#include <sys/socket.h>
#include <unistd.h>

enum { IS_HOST = 4, MAX_DATA_BYTES = 65536 };

struct reader {
	struct plx_pdu_stream stream;
	struct iovec iov;
	uint8_t mode;
	uint32_t crc; /* of the PDUs that it was given */
};

static void on_header(struct plx_pdu_stream *stream, const void *data)
{
	struct reader *reader = plx_container_of(stream, struct reader, stream);

	reader->crc = plx_crc32(reader->crc, &stream->header, stream->header.common.hlen);
	stream->digests = reader->mode & PLX_TCP_BOTH_DIGESTS;
	if (!stream->data_bytes || stream->data_bytes > MAX_DATA_BYTES)
		return;
	if (data) {
		reader->crc = plx_crc32(reader->crc, data, stream->data_bytes);
		return;
	}
	free(reader->iov.iov_base);
	reader->iov = (struct iovec){ malloc(stream->data_bytes), stream->data_bytes };
	plx_pdu_receive_into(stream, &reader->iov, 1, 0);
}

static void on_data(struct plx_pdu_stream *stream, bool is_intact)
{
	struct reader *reader = plx_container_of(stream, struct reader, stream);

	if (is_intact)
		reader->crc = plx_crc32(reader->crc, reader->iov.iov_base, reader->iov.iov_len);
}

static void on_end(struct plx_pdu_stream *stream, bool is_fault, const char *cause)
{
}

static uint32_t read_in_pieces(struct input input, uint8_t mode, size_t piece_bytes)
{
	const struct plx_pdu_stream_ops ops = { mode & IS_HOST, on_header, on_data, on_end };
	struct reader reader = { .mode = mode };
	int fds[2];

	REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds));
	reader.stream.sock.fd = fds[0];
	plx_pdu_stream_start(&reader.stream, &ops);
	for (size_t at = 0; at < input.bytes && reader.stream.is_running; at += piece_bytes) {
		struct input piece = { input.data + at, plx_min(piece_bytes, input.bytes - at) };
		void *copy = input_copy(piece);

		plx_pdu_stream_feed(&reader.stream, copy, piece.bytes);
		free(copy);
	}
	plx_pdu_stream_stop(&reader.stream);
	free(reader.iov.iov_base);
	close(fds[0]);
	close(fds[1]);
	return reader.crc;
}

static void run_here(void *arg)
{
	struct input *input = arg;
	uint8_t mode = input_number(input, 1);
	size_t piece_bytes = 1 + input_number(input, 1);

	REQUIRE(read_in_pieces(*input, mode, input->bytes) ==
		read_in_pieces(*input, mode, piece_bytes));
}

void fuzz_start(void)
{
	rig_start();
}

void fuzz_run(struct input input)
{
	plx_reactor_call(plx_reactor_at(0), run_here, &input);
}
