/* Making connections, and moving bytes over them. */
#include "internal.h"
#include "tls.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

struct sock_buffer_sizes sock_buffer_sizes;

static int set_option(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value)) ? -errno : 0;
}

/* A listener passes these on to the sockets that it accepts. */
static int open_socket(int family)
{
	int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, IPPROTO_TCP);

	if (fd < 0)
		return fd;
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	if (sock_buffer_sizes.receive_bytes)
		set_option(fd, SOL_SOCKET, SO_RCVBUF, sock_buffer_sizes.receive_bytes);
	if (sock_buffer_sizes.send_bytes)
		set_option(fd, SOL_SOCKET, SO_SNDBUF, sock_buffer_sizes.send_bytes);
	return fd;
}

/* Reports errno, and closes `fd` if it is open. */
static int fail_at(int fd, const char *doing, const union plx_sock_address *address,
		   struct plx_error *error)
{
	char host[PLX_SOCK_HOST_BYTES], port[PLX_SOCK_PORT_BYTES];
	int cause = errno;

	if (fd >= 0)
		close(fd);
	plx_sock_address_format(address, host, port);
	errno = cause;
	return plx_fail_errno(error, cause == EADDRINUSE || cause == EACCES ? "trsvcid" : "traddr",
			      "Cannot %s %s port %s", doing, host, port);
}

int plx_sock_listen(const union plx_sock_address *address, struct plx_error *error)
{
	int family = address->any.sa_family, fd = open_socket(family);

	/* IPv6 alone, so that 0.0.0.0 and :: can both be listeners on one port. */
	if (fd < 0 || set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1) ||
	    (family == AF_INET6 && set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1)) ||
	    bind(fd, &address->any, sizeof(*address)) || listen(fd, SOMAXCONN))
		return fail_at(fd, "listen on", address, error);
	return fd;
}

int plx_sock_accept(struct plx_sock *sock, int listener)
{
	*sock = (struct plx_sock){ .fd = accept4(listener, NULL, NULL,
						 SOCK_NONBLOCK | SOCK_CLOEXEC) };
	return sock->fd < 0 ? -errno : 0;
}

int plx_sock_connect(struct plx_sock *sock, const union plx_sock_address *to,
		     const union plx_sock_address *from, struct plx_error *error)
{
	int fd = open_socket(to->any.sa_family);

	*sock = (struct plx_sock){ .fd = -1 };
	if (fd >= 0 && from &&
	    (set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1) || bind(fd, &from->any, sizeof(*from))))
		return fail_at(fd, "connect from", from, error);
	if (fd < 0 || (connect(fd, &to->any, sizeof(*to)) && errno != EINPROGRESS))
		return fail_at(fd, "connect to", to, error);
	sock->fd = fd;
	return 0;
}

int plx_sock_connect_status(struct plx_sock *sock)
{
	int cause = 0;

	if (poll(&(struct pollfd){ .fd = sock->fd, .events = POLLOUT }, 1, 0) <= 0)
		return -EINPROGRESS;
	if (getsockopt(sock->fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){ sizeof(cause) }))
		return -errno;
	return -cause;
}

int plx_sock_set_priority(struct plx_sock *sock, int priority)
{
	return set_option(sock->fd, SOL_SOCKET, SO_PRIORITY, priority);
}

int plx_sock_set_tos(struct plx_sock *sock, uint8_t type_of_service)
{
	/* The first fails on an IPv4 socket. */
	if (!set_option(sock->fd, IPPROTO_IPV6, IPV6_TCLASS, type_of_service))
		return 0;
	return set_option(sock->fd, IPPROTO_IP, IP_TOS, type_of_service);
}

int plx_sock_set_ack_timeout(struct plx_sock *sock, uint32_t timeout_ms)
{
	return set_option(sock->fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
			  (int)plx_min(timeout_ms, INT32_MAX));
}

static void end_tls(struct plx_sock *sock)
{
	tls_records_free(sock->tls);
	sock->tls = NULL;
}

void plx_sock_close(struct plx_sock *sock)
{
	end_tls(sock);
	if (sock->fd >= 0)
		close(sock->fd);
	sock->fd = -1;
}

void plx_sock_abort(struct plx_sock *sock)
{
	const struct linger at_once = { .l_onoff = 1 };

	if (sock->fd >= 0)
		setsockopt(sock->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
	plx_sock_close(sock);
}

void plx_sock_shut_down(struct plx_sock *sock)
{
	if (sock->tls)
		tls_say_goodbye(sock->tls, sock->fd);
	shutdown(sock->fd, SHUT_WR);
	end_tls(sock);
}

static ssize_t failure(void)
{
	return errno == EAGAIN || errno == EINTR ? 0 : -errno;
}

ssize_t sock_receive_plain(int fd, const struct iovec *iov, size_t count)
{
	struct msghdr message = { .msg_iov = (struct iovec *)iov, .msg_iovlen = count };
	/* recv spares the kernel fetching the message and its vector. */
	ssize_t bytes = count == 1 ? recv(fd, iov->iov_base, iov->iov_len, MSG_DONTWAIT)
				   : recvmsg(fd, &message, MSG_DONTWAIT);

	if (bytes < 0)
		return failure();
	return bytes ? bytes : -EPIPE;
}

ssize_t sock_send_plain(int fd, const struct iovec *iov, size_t count)
{
	const int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
	struct msghdr message = { .msg_iov = (struct iovec *)iov, .msg_iovlen = count };
	ssize_t bytes = count == 1 ? send(fd, iov->iov_base, iov->iov_len, flags)
				   : sendmsg(fd, &message, flags);

	return bytes < 0 ? failure() : bytes;
}

ssize_t plx_sock_receive(struct plx_sock *sock, const struct iovec *iov, size_t count)
{
	if (plx_unlikely(sock->tls))
		return tls_receive(sock->tls, sock->fd, iov->iov_base, iov->iov_len);
	return sock_receive_plain(sock->fd, iov, count);
}

ssize_t plx_sock_send(struct plx_sock *sock, const struct iovec *iov, size_t count)
{
	if (plx_unlikely(sock->tls))
		return tls_send(sock->tls, sock->fd, iov, count);
	return sock_send_plain(sock->fd, iov, count);
}
