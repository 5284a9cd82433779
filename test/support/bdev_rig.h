/* For tests of the block layer: a driver that polices its limits, and a user. All in a task. */
#pragma once

#include <pollux/bdev_module.h>

enum { RIG_BLOCK = 512, RIG_DEADLINE_MS = 60000 };

/* A RAM disk for one reactor. Change its fields only while it has no I/O, or on that reactor. */
struct mock {
	struct plx_bdev bdev;
	uint8_t *data;
	bool holds;	     /* keeps every I/O until mock_release() */
	unsigned depth;	     /* it is full with this many; 0 for never */
	uint64_t chaos_seed; /* if set, it answers at once, later or "bounce", at random */
	uint64_t bad_block;  /* if set, I/O that touches it fails with `nvme_status` 0x281 */

	unsigned submits[PLX_IO_TYPE_COUNT], violations, resets;
	bool has_unflushed_data;
	_Atomic bool is_destroyed;

	struct plx_bdev_io *held[1024];
	unsigned held_count;
	struct plx_timer timer;
};

struct user {
	struct plx_bdev_handle *handle;
	struct plx_bdev_channel *channel;
	struct plx_reactor *reactor;
	unsigned events[PLX_BDEV_REMOVED + 1];
};

struct request {
	struct plx_bdev_io io;
	struct iovec iov;
	_Atomic enum plx_io_status status;
	_Atomic unsigned done_count;
};

/* Starts two reactors and the components. */
void rig_start(void);
/*
 * The parameters are JSON with ' for ". The first aborts on an error, and its result lasts until
 * its next call. The second returns the error's code.
 */
json_t *rig_call(const char *method, const char *format, ...) PLX_PRINTF(2, 3);
int rig_try(const char *method, const char *format, ...) PLX_PRINTF(2, 3);
/* One number from bdev_get_iostat. */
uint64_t rig_stat(const char *name, const char *key);
uint64_t rig_buffer_bytes(void);

void mock_create(struct mock *mock, const char *name, uint64_t num_blocks,
		 struct plx_bdev_limits limits);
/* Does and completes what it holds, and holds no more. */
void mock_release(struct mock *mock);
void mock_delete(struct mock *mock);

void user_open(struct user *user, const char *name, unsigned reactor_index);
void user_close(struct user *user);
/* Submits `request->io` as it is, and returns the answer. */
enum plx_io_status user_submit(struct user *user, struct request *request);
/* The same for one buffer, which may be NULL for a type without data. */
enum plx_io_status user_start(struct user *user, struct request *request, enum plx_io_type type,
			      uint64_t offset_blocks, uint64_t num_blocks, void *buffer);
enum plx_io_status request_wait(struct request *request);
enum plx_io_status user_do(struct user *user, enum plx_io_type type, uint64_t offset_blocks,
			   uint64_t num_blocks, void *buffer);
