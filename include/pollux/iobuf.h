/*
 * Data buffers: contiguous, page-aligned DMA memory in power-of-two size classes, from one budget
 * that is shared out among the reactors. Call everything on the user's reactor.
 *
 * Progress is guaranteed: a user that holds nothing draws on a reserve that busy users cannot
 * touch, no user holds more than a share, and waiting users are served in turn.
 */
#pragma once

#include <pollux/reactor.h>

#define PLX_IOBUF_MAX_BYTES (4 * PLX_MIB)

enum plx_iobuf_class {
	PLX_IOBUF_DATA,	 /* a front end's I/O */
	PLX_IOBUF_ADMIN, /* admin commands and Connect: a reserve of its own */
	/* Taken on behalf of I/O that may already hold a buffer (bouncing): a reserve of its own */
	PLX_IOBUF_NESTED,
};

/* A connection, queue or channel: the unit of fairness. */
struct plx_iobuf_user {
	enum plx_iobuf_class class; /* may be changed while nothing is held or awaited */

	/* The pool's own. */
	size_t held_bytes;
	struct plx_list waits, link;
};

struct plx_iobuf_wait {
	/* Called later in some pass, never from inside plx_iobuf_get() or plx_iobuf_put(). */
	void (*granted)(struct plx_iobuf_wait *wait, void *buffer);

	/* The pool's own. */
	size_t bytes;
	uint64_t began_ticks;
	struct plx_list link;
};

void plx_iobuf_user_init(struct plx_iobuf_user *user, enum plx_iobuf_class class);
/*
 * Returns a buffer with undefined contents, or NULL after queueing `wait` (if that is not NULL).
 * One user's waits are granted in order.
 */
void *plx_iobuf_get(struct plx_iobuf_user *user, size_t bytes, struct plx_iobuf_wait *wait);
/* `bytes` is what was asked for. */
void plx_iobuf_put(struct plx_iobuf_user *user, void *buffer, size_t bytes);
void plx_iobuf_cancel(struct plx_iobuf_user *user, struct plx_iobuf_wait *wait);
/* The one block in which all this reactor's buffers lie, for as long as the process lives. */
struct iovec plx_iobuf_memory(void);
