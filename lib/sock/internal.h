#pragma once

#include <pollux/sock.h>

/* What sock_impl_set_options chose; 0 leaves the kernel to size a buffer as it goes. */
struct sock_buffer_sizes {
	int receive_bytes, send_bytes;
};

extern struct sock_buffer_sizes sock_buffer_sizes;

/* As plx_sock_receive() and plx_sock_send(), beneath any TLS. */
ssize_t sock_receive_plain(int fd, const struct iovec *iov, size_t count);
ssize_t sock_send_plain(int fd, const struct iovec *iov, size_t count);
