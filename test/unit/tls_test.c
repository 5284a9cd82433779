/* uses: sock */
#include "../../lib/sock/tls.h"
#include "unit.h"
#include "unit_reactors.h"

#include <string.h>
#include <unistd.h>

enum { DATA_BYTES = 2 * PLX_MIB, OFFER_BYTES = 50000, KEY_LIFE_BYTES = 100000 };
enum { HEADER_BYTES = 5, KEY_UPDATE_BYTES = 22 };

static uint8_t data[DATA_BYTES], received[DATA_BYTES + PLX_SOCK_TLS_ROOM_BYTES];
static uint8_t wire[2 * DATA_BYTES];

/* Through a narrow socket, so that keys wear out while records wait. Returns the wire's length. */
static size_t seal_all(struct plx_tls *tls, const int ends[2])
{
	size_t sent = 0, wire_bytes = 0;

	while (sent < DATA_BYTES) {
		struct iovec offer = { data + sent, plx_min(DATA_BYTES - sent, OFFER_BYTES) };
		ssize_t bytes = tls_send(tls, ends[0], &offer, 1);

		if (bytes < 0)
			break;
		sent += bytes;
		while ((bytes = read(ends[1], wire + wire_bytes, sizeof(wire) - wire_bytes)) > 0)
			wire_bytes += bytes;
	}
	return wire_bytes;
}

static void send_and_receive(void *arg)
{
	const uint8_t secret[TLS_SHA256_BYTES] = { 1 }, other[TLS_SHA256_BYTES] = { 2 };
	struct plx_tls *sender = tls_records_create(secret, other, sizeof(secret), KEY_LIFE_BYTES);
	struct plx_tls *receiver = tls_records_create(other, secret, sizeof(secret), UINT64_MAX);
	size_t got = 0, under_key = 0, updates = 0;
	int narrow[2], wide[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, narrow) ||
	    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, wide) ||
	    setsockopt(narrow[0], SOL_SOCKET, SO_SNDBUF, &(int){ 5000 }, sizeof(int)))
		abort();
	for (size_t at = 0, end = seal_all(sender, narrow), bytes; at < end; at += bytes) {
		bytes = HEADER_BYTES + (wire[at + 3] << 8 | wire[at + 4]);
		bool is_update = bytes == HEADER_BYTES + KEY_UPDATE_BYTES;

		updates += is_update;
		under_key = is_update ? 0 : under_key + bytes;
		CU_ASSERT(under_key < KEY_LIFE_BYTES + 2 * OFFER_BYTES);
		CU_ASSERT_EQUAL(write(wide[0], wire + at, bytes), (ssize_t)bytes);
		ssize_t opened =
			tls_receive(receiver, wide[1], received + got, PLX_SOCK_TLS_ROOM_BYTES);
		got += opened > 0 ? opened : 0;
	}
	CU_ASSERT(updates <= DATA_BYTES / KEY_LIFE_BYTES + 1);
	CU_ASSERT(got == DATA_BYTES && !memcmp(received, data, DATA_BYTES));
	tls_records_free(sender);
	tls_records_free(receiver);
}

TEST(a_worn_key_is_replaced_and_no_data_is_lost)
{
	uint64_t seed = 1;

	for (size_t i = 0; i < DATA_BYTES; i++)
		data[i] = (uint8_t)unit_random(&seed);
	plx_reactor_call(plx_reactor_at(0), send_and_receive, NULL);
}

int main(void)
{
	unit_start_reactors(1);
	return unit_run("tls");
}
