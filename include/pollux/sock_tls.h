/*
 * TLS 1.3 with a pre-shared key, on a socket. OpenSSL makes the handshake, in a control task, and
 * the socket then protects whatever it sends and receives.
 */
#pragma once

#include <pollux/sock.h>

/* The first byte that a TLS client sends. */
#define PLX_TLS_FIRST_BYTE 22
#define PLX_TLS_IDENTITY_BYTES 576

/* 32 bytes choose TLS_AES_128_GCM_SHA256, and 48 TLS_AES_256_GCM_SHA384. */
struct plx_tls_psk {
	char identity[PLX_TLS_IDENTITY_BYTES];
	uint8_t key[48];
	uint8_t key_bytes;
};

struct plx_tls_handshake;

enum plx_tls_progress {
	PLX_TLS_WANTS_INPUT,
	PLX_TLS_WANTS_ROOM,
	PLX_TLS_DONE,
	PLX_TLS_WRONG_KEY, /* the client has another key under an identity that was found */
	PLX_TLS_FAILED,
};

/* Both give NULL when memory is short. The descriptor stays the caller's. */
struct plx_tls_handshake *plx_tls_connect(int fd, const struct plx_tls_psk *psk);
/* `find` runs in a step, with the control lock, and may yield. It gives the identity's key. */
struct plx_tls_handshake *plx_tls_accept(int fd, bool (*find)(void *arg, struct plx_tls_psk *psk),
					 void *arg);

/* Yields. Goes as far as the socket allows. */
enum plx_tls_progress plx_tls_step(struct plx_tls_handshake *handshake);
/* Whether another step would get further. Any thread may ask, between steps. */
bool plx_tls_can_step(const struct plx_tls_handshake *handshake);
/* Why it failed. */
const char *plx_tls_cause(const struct plx_tls_handshake *handshake);
/* Once it is done, on the thread that owns the socket: turns the protection on. */
void plx_tls_install(struct plx_tls_handshake *handshake, struct plx_sock *sock);
/* Wipes it. NULL is harmless. */
void plx_tls_handshake_free(struct plx_tls_handshake *handshake);

/* Whether sock_set_default_impl chose "ssl", which leaves no connection without TLS. */
bool plx_tls_is_default(void);
