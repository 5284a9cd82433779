/* TCP sockets: addresses, listening, connecting and moving bytes. No descriptor here blocks. */
#pragma once

#include <netinet/in.h>
#include <pollux/reactor_task.h>
#include <sys/socket.h>

/* Room for an IPv6 address with its zone, and for a port. */
#define PLX_SOCK_HOST_BYTES 64
#define PLX_SOCK_PORT_BYTES 8

/* The least room that a receive with TLS may offer: more than a record. */
#define PLX_SOCK_TLS_ROOM_BYTES (17 * PLX_KIB)

union plx_sock_address {
	struct sockaddr any;
	struct sockaddr_in ipv4;
	struct sockaddr_in6 ipv6;
};

/* One end of a connection. */
struct plx_sock {
	int fd;		     /* -1 when closed */
	struct plx_tls *tls; /* see sock_tls.h; NULL without */
};

/* ---- In a control task ---- */

/*
 * `family` is AF_INET, AF_INET6 or AF_UNSPEC; a NULL host or port is the wildcard. Yields only to
 * look up a name. Errors name the fields "traddr" and "trsvcid".
 */
int plx_sock_resolve(union plx_sock_address *address, int family, const char *host,
		     const char *port, struct plx_error *error);
/* Both numeric. Any thread may ask. */
void plx_sock_address_format(const union plx_sock_address *address, char host[PLX_SOCK_HOST_BYTES],
			     char port[PLX_SOCK_PORT_BYTES]);

/* Returns the descriptor, or a negative errno. */
int plx_sock_listen(const union plx_sock_address *address, struct plx_error *error);
/* Returns 0, -EAGAIN or another negative errno. */
int plx_sock_accept(struct plx_sock *sock, int listener);

/* Starts to connect, from `from` unless that is NULL. */
int plx_sock_connect(struct plx_sock *sock, const union plx_sock_address *to,
		     const union plx_sock_address *from, struct plx_error *error);
/* 0 once connected, -EINPROGRESS until then, or why it failed (which it tells only once). */
int plx_sock_connect_status(struct plx_sock *sock);

/* Zero leaves the kernel's default. Each returns 0 or a negative errno. */
int plx_sock_set_priority(struct plx_sock *sock, int priority);
int plx_sock_set_tos(struct plx_sock *sock, uint8_t type_of_service);
int plx_sock_set_ack_timeout(struct plx_sock *sock, uint32_t timeout_ms);

/* Either may be NULL. Returns 0 or a negative errno. */
int plx_sock_get_addresses(const struct plx_sock *sock, union plx_sock_address *local,
			   union plx_sock_address *peer);
/* Harmless on one that is closed. */
void plx_sock_close(struct plx_sock *sock);
/* Closes it with a reset, so that what the kernel has not yet delivered never is. */
void plx_sock_abort(struct plx_sock *sock);

/* ---- On any one thread at a time ---- */

/*
 * Both return a count of bytes, 0 if they would block, or a negative errno: -EPIPE at the end.
 * With TLS they run on a reactor, a receive fills only its first element, and a send must begin
 * with the bytes that the last one offered and did not count.
 */
ssize_t plx_sock_receive(struct plx_sock *sock, const struct iovec *iov, size_t count);
ssize_t plx_sock_send(struct plx_sock *sock, const struct iovec *iov, size_t count);
/* Tells the peer that nothing more will be sent. It ends TLS: what arrives later is noise. */
void plx_sock_shut_down(struct plx_sock *sock);
