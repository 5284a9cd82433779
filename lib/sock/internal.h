#pragma once

#include <pollux/sock.h>

/* What sock_impl_set_options chose; 0 leaves the kernel to size a buffer as it goes. */
struct sock_buffer_sizes {
	int receive_bytes, send_bytes;
};

extern struct sock_buffer_sizes sock_buffer_sizes;
