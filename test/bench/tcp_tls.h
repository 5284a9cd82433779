/* tcpload's TLS, which is libssl's from the handshake on. */
#pragma once

#include "die.h"
#include "tcp_wire.h"

#include <openssl/ssl.h>

static struct {
	const char *identity; /* NULL without TLS */
	unsigned char key[48];
	size_t key_bytes;
} psk;

/* Takes HEX:IDENTITY. */
static inline void parse_psk(char *text)
{
	char *colon = strchr(text, ':');

	if (colon)
		*colon = '\0';
	if (!colon || !OPENSSL_hexstr2buf_ex(psk.key, sizeof(psk.key), &psk.key_bytes, text, 0) ||
	    (psk.key_bytes != 32 && psk.key_bytes != 48))
		die("-K takes 32 or 48 bytes in hex, a colon and an identity");
	psk.identity = colon + 1;
}

static inline int offer_psk(SSL *ssl, const EVP_MD *hash, const unsigned char **identity,
			    size_t *bytes, SSL_SESSION **session)
{
	const unsigned char suite[] = { 0x13, psk.key_bytes == 32 ? 1 : 2 };

	*identity = (const unsigned char *)psk.identity;
	*bytes = strlen(psk.identity);
	*session = SSL_SESSION_new();
	return SSL_SESSION_set1_master_key(*session, psk.key, psk.key_bytes) &&
	       SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, suite)) &&
	       SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION);
}

/* On a socket that blocks. NULL without TLS. */
static inline SSL *start_tls(int fd)
{
	if (!psk.identity)
		return NULL;

	SSL *ssl = SSL_new(SSL_CTX_new(TLS_client_method()));

	SSL_set_fd(ssl, fd);
	SSL_set_psk_use_session_callback(ssl, offer_psk);
	SSL_set_read_ahead(ssl, 1);
	SSL_set_default_read_buffer_len(ssl, RX_BYTES / 2);
	if (SSL_connect(ssl) != 1)
		die("the TLS handshake failed");
	return ssl;
}

/* Both for a socket that does not block. As recv(), with whatever one read of the socket brings. */
static inline ssize_t tls_receive(SSL *ssl, char *buffer, size_t room)
{
	size_t total = 0, got;

	while (total < room && SSL_read_ex(ssl, buffer + total, room - total, &got)) {
		total += got;
		if (!SSL_has_pending(ssl))
			break;
	}
	if (total || SSL_get_error(ssl, 0) != SSL_ERROR_WANT_READ)
		return (ssize_t)total;
	errno = EAGAIN;
	return -1;
}

static inline void tls_write_all(SSL *ssl, const void *data, size_t bytes)
{
	for (size_t written; bytes && !SSL_write_ex(ssl, data, bytes, &written);) {
		if (SSL_get_error(ssl, 0) != SSL_ERROR_WANT_WRITE)
			die("the target closed the connection");
	}
}

/* Sends it all, in full records. The target never stops reading, so this cannot wait for ever. */
static inline ssize_t tls_send(SSL *ssl, const struct iovec *iov, size_t count)
{
	static char gathered[2 * MAX_IO_BYTES];
	size_t fill = 0, total = 0;

	for (size_t i = 0; i < count; i++) {
		if (fill + iov[i].iov_len > sizeof(gathered)) {
			tls_write_all(ssl, gathered, fill);
			fill = 0;
		}
		memcpy(gathered + fill, iov[i].iov_base, iov[i].iov_len);
		fill += iov[i].iov_len;
		total += iov[i].iov_len;
	}
	tls_write_all(ssl, gathered, fill);
	return (ssize_t)total;
}
