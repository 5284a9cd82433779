/* For the SCSI tests: a RAM disk that records and holds its I/O, and initiators on two reactors. */
#pragma once

#include "unit.h"
#include "unit_reactors.h"

#include <pollux/bdev_module.h>
#include <pollux/scsi.h>

enum { BLOCK = 512, BLOCKS = 2048, BUFFER_BYTES = 256 * BLOCK, UNTOUCHED = 0xee };

static struct {
	struct plx_bdev bdev;
	uint8_t bytes[BLOCKS * BLOCK];
	struct plx_bdev_io last; /* a copy */
	unsigned io_count;
	enum plx_io_status fails_with;
	bool holds_next;
	struct plx_bdev_io *held;
} disk;

static inline enum plx_io_status disk_submit(void *context, struct plx_bdev_io *io)
{
	/* A disk that claims to be larger repeats itself. */
	uint8_t *at = disk.bytes + io->offset_blocks % BLOCKS * BLOCK;
	size_t bytes = plx_min(io->num_blocks * BLOCK, disk.bytes + sizeof(disk.bytes) - at);

	disk.last = *io;
	disk.io_count++;
	if (io->type == PLX_IO_READ)
		plx_iov_scatter(io->iov, io->iov_count, 0, at, bytes);
	else if (io->type == PLX_IO_WRITE)
		plx_iov_gather(at, io->iov, io->iov_count, 0, bytes);
	else if (io->type != PLX_IO_FLUSH)
		memset(at, 0, bytes);
	if (!disk.holds_next)
		return disk.fails_with;
	disk.holds_next = false;
	disk.held = io;
	return PLX_IO_PENDING;
}

static inline void disk_abort(void *context, enum plx_io_status status)
{
	if (plx_reactor_current_index() == 0 && disk.held) {
		struct plx_bdev_io *io = disk.held;

		disk.held = NULL;
		plx_bdev_complete(io, status);
	}
}

static inline void finish_held(void *arg)
{
	disk_abort(NULL, PLX_IO_OK);
}

/* Only the first initiator's I/O may be held. */
static inline void disk_let_go(void)
{
	plx_reactor_call(plx_reactor_at(0), finish_held, NULL);
}

static inline void disk_destroy(struct plx_bdev *bdev)
{
}

static const struct plx_bdev_ops disk_ops = { .submit = disk_submit,
					      .abort = disk_abort,
					      .destroy = disk_destroy };

struct initiator {
	struct plx_scsi_nexus *nexus;
	struct plx_scsi_path *path;
	struct plx_reactor *reactor;
	struct plx_event resized;
};

static struct initiator alice, bob, carol;

struct call {
	struct plx_scsi_command command;
	struct initiator *from;
	uint8_t cdb[16];
	struct iovec iov[2];
	enum plx_scsi_result result;
	struct plx_event ended;
};

static inline void call_done(struct plx_scsi_command *command, enum plx_scsi_result result)
{
	struct call *call = plx_container_of(command, struct call, command);

	call->result = result;
	plx_event_set(&call->ended);
}

static inline void call_on_reactor(void *arg)
{
	struct call *call = arg;

	plx_scsi_prepare(call->from->path, &call->command);
	enum plx_scsi_result result = plx_scsi_execute(&call->command, NULL);
	if (result != PLX_SCSI_PENDING)
		call_done(&call->command, result);
}

#define CDB(...) ((const uint8_t[16]){ __VA_ARGS__ })

/* What commands send and receive. */
static uint8_t data[BUFFER_BYTES];
static uint32_t moved_bytes;

/* The buffer is in two uneven pieces, and what the library owns is not zero. */
static inline void call_start(struct call *call, struct initiator *from, const uint8_t *cdb,
			      uint32_t bytes, bool is_data_out)
{
	*call = (struct call){ .from = from,
			       .iov = { { data, bytes / 3 },
					{ data + bytes / 3, bytes - bytes / 3 } } };
	memcpy(call->cdb, cdb, sizeof(call->cdb));
	memset(&call->command, UNTOUCHED, sizeof(call->command));
	call->command.cdb = call->cdb;
	call->command.tag = (uintptr_t)call;
	call->command.done = call_done;
	call->command.iov = call->iov;
	call->command.iov_count = 2;
	call->command.buffer_bytes = bytes;
	call->command.is_data_out = is_data_out;
	plx_reactor_call(from->reactor, call_on_reactor, call);
}

static inline enum plx_scsi_result call_wait(struct call *call)
{
	if (plx_event_wait(&call->ended, 60000))
		abort();
	moved_bytes = call->command.moved_bytes;
	return call->result;
}

static inline enum plx_scsi_result send_out(struct initiator *from, const uint8_t *cdb,
					    uint32_t bytes)
{
	struct call call;

	call_start(&call, from, cdb, bytes, bytes);
	return call_wait(&call);
}

static inline enum plx_scsi_result ask(struct initiator *from, const uint8_t *cdb, uint32_t bytes)
{
	struct call call;

	memset(data, UNTOUCHED, plx_min(bytes + 1, sizeof(data)));
	call_start(&call, from, cdb, bytes, false);
	return call_wait(&call);
}

static inline enum plx_scsi_result probe(struct initiator *from)
{
	return ask(from, CDB(SCSI_TEST_UNIT_READY), 0);
}

#define ASSERT_BYTES(at, ...)                                   \
	CU_ASSERT(!memcmp(at, (const uint8_t[]){ __VA_ARGS__ }, \
			  sizeof((const uint8_t[]){ __VA_ARGS__ })))

static inline void initiator_event(void *arg, enum plx_bdev_event event)
{
	plx_event_set(&((struct initiator *)arg)->resized);
}

static inline void initiator_join(struct initiator *initiator, const char *name, unsigned reactor)
{
	struct plx_bdev_user user = { name, PLX_BDEV_WRITE, initiator_event, initiator };

	*initiator = (struct initiator){ .reactor = plx_reactor_at(reactor) };
	if (plx_scsi_nexus_open("disk", name, &user, &initiator->nexus, NULL) ||
	    plx_scsi_path_open(initiator->nexus, initiator->reactor, &initiator->path, NULL))
		abort();
	CU_ASSERT_EQUAL(probe(initiator), PLX_SCSI_POWERED_ON);
}

static inline void rig_end(void)
{
	if (!alice.nexus)
		return;
	plx_scsi_nexus_close(alice.nexus);
	plx_scsi_nexus_close(bob.nexus);
	plx_scsi_nexus_close(carol.nexus);
	if (plx_bdev_delete("disk", &disk_ops, NULL))
		abort();
}

/* A new disk and three initiators. Zero `blocks` or `types` stands for the usual. */
static inline void rig_begin_with(struct plx_bdev_info info, uint32_t types)
{
	rig_end();
	memset(&disk, 0, sizeof(disk));
	info.name = "disk";
	info.product_name = "Test disk";
	info.block_size = BLOCK;
	info.num_blocks = info.num_blocks ? info.num_blocks : BLOCKS;
	info.numa_node = PLX_NUMA_ANY;
	disk.bdev = (struct plx_bdev){ .info = info, .ops = &disk_ops, .skips_examine = true };
	disk.bdev.limits.types = types ? types : PLX_IO_ALL_TYPES & ~PLX_IO_BIT(PLX_IO_COMPARE);
	disk.bdev.limits.fua_types = PLX_IO_BIT(PLX_IO_WRITE);
	if (plx_bdev_register(&disk.bdev, NULL))
		abort();
	initiator_join(&alice, "alice", 0);
	initiator_join(&bob, "bob", 1);
	initiator_join(&carol, "carol", 1);
}

static inline void rig_begin(void)
{
	rig_begin_with((struct plx_bdev_info){ .has_write_cache = true,
					       .unmap_reads_zeroes = true,
					       .physical_block_size = 4096 },
		       0);
}

static inline int rig_run(const char *name)
{
	unit_start_reactors(2);
	if (plx_components_init(NULL))
		abort();
	int status = unit_run(name);
	rig_end();
	plx_components_fini();
	plx_reactors_stop();
	return status;
}
