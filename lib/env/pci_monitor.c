/* Hears from the kernel when a device is bound to a driver that lets us take it. */
#include "pci.h"

#include <errno.h>
#include <linux/netlink.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { KERNEL_EVENTS_GROUP = 1, EVENT_BYTES = 4096, MAX_EVENTS_AT_ONCE = 256 };

int plx_pci_monitor_open(struct plx_error *error)
{
	struct sockaddr_nl address = { .nl_family = AF_NETLINK, .nl_groups = KERNEL_EVENTS_GROUP };
	int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK,
			NETLINK_KOBJECT_UEVENT);

	if (fd >= 0 && !bind(fd, (struct sockaddr *)&address, sizeof(address)))
		return fd;
	int result = plx_fail_errno(error, NULL, "Cannot listen for the kernel's device events");
	if (fd >= 0)
		close(fd);
	return result;
}

/* An event is "action@path" and then "KEY=value" pairs, each with a zero byte after it. */
static bool is_binding(const char *event, size_t bytes)
{
	static const char key[] = "DRIVER=";

	if (strncmp(event, "bind@", 5))
		return false;
	for (const char *pair = event; pair < event + bytes; pair += strlen(pair) + 1) {
		if (!strncmp(pair, key, strlen(key)))
			return pci_is_our_driver(pair + strlen(key));
	}
	return false;
}

bool plx_pci_monitor_read(int fd)
{
	char event[EVENT_BYTES + 1];
	bool has_news = false;

	for (unsigned i = 0; i < MAX_EVENTS_AT_ONCE; i++) {
		ssize_t bytes = recv(fd, event, EVENT_BYTES, 0);

		/* Events were lost, and any of them may have been one. */
		if (bytes < 0)
			return has_news || errno == ENOBUFS;
		event[bytes] = '\0';
		has_news |= is_binding(event, bytes);
	}
	return has_news;
}
