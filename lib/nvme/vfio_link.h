/* A vfio-user client's connection, through which the server is given all of our DMA memory. */
#pragma once

#include <pollux/env_pci.h>
#include <pollux/spec/vfio_user.h>

#include <pthread.h>

struct vfio_link {
	const char *name;
	int fd; /* -1 while closed */
	/* The server has hung up, is not answering, or makes no sense. */
	_Atomic bool is_broken;
	pthread_mutex_t turn; /* held from a command to its reply */
	uint16_t last_id;
	struct plx_mem_observer observer;
	struct plx_iova_map iova_map; /* the server knows memory by our own addresses */
};

/*
 * These block, so call them without the control lock. Opening agrees on a version and shares the
 * memory; closing is harmless on a link that is closed.
 */
void vfio_link_init(struct vfio_link *link, const char *name);
int vfio_link_open(struct vfio_link *link, const char *path, struct plx_error *error);
void vfio_link_close(struct vfio_link *link);

/* The reply takes the request's place in `payload`. */
struct vfio_call {
	uint16_t command;
	void *payload;
	uint32_t bytes; /* of the request, and then of the reply */
	uint32_t room;
	int fd; /* to send, and then that which came, for the caller to close; -1 for none */
};

/* These block too, and return 0 or a negative errno. `bytes` is at most 4. */
int vfio_link_call(struct vfio_link *link, struct vfio_call *call);
int vfio_link_read(struct vfio_link *link, uint32_t region, uint32_t offset, uint32_t bytes,
		   uint32_t *value);
int vfio_link_write(struct vfio_link *link, uint32_t region, uint32_t offset, uint32_t bytes,
		    uint32_t value);

/* From any thread. Writes a dword of BAR 0 and asks for no reply; false if there is no room. */
bool vfio_link_post(struct vfio_link *link, uint32_t offset, uint32_t value);
/* From any thread. Tells the server that we have left, so that it stops and hangs up. */
void vfio_link_break(struct vfio_link *link);
