/* The two sides of a takeover, for lib/app. Everything here needs the control lock, and yields. */
#pragma once

#include <pollux/handover.h>

/* The format that this release writes. It reads that one and every earlier one. */
#define PLX_HANDOVER_FORMAT 1
/* Every message begins with these bytes, with which no JSON can. */
#define PLX_HANDOVER_MAGIC "\x89Pollux\n"
#define PLX_HANDOVER_MAGIC_BYTES 8

struct plx_handover_limits {
	uint32_t prepare_ms; /* for all that comes before the pause */
	uint32_t pause_ms;
};

/*
 * The old daemon, on a connection that has begun with the magic; it takes `fd`. Returns true if the
 * new daemon has committed: keep the lock, and exit without touching what was handed over.
 * Otherwise it has resumed, and logged why.
 */
bool plx_handover_give(int fd);
/* Does not yield. */
bool plx_handover_is_outgoing(void);

/*
 * The new daemon: first `begin`, before anything starts; it does not yield. Then `take`, which
 * calls `build` when it has the plan. After a failure, exit without touching what was inherited.
 */
void plx_handover_begin(void);
int plx_handover_take(const char *socket_path, const struct plx_handover_limits *limits,
		      int (*build)(struct plx_error *error), struct plx_error *error);
