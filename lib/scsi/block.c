/* The commands that are one block I/O each, and the short way that most reads and writes take. */
#include "internal.h"

#include <stdlib.h>

/* The one bit in which each WRITE opcode differs from its READ. */
#define OPCODE_WRITES 0x02

static void io_done(struct plx_bdev_io *io, enum plx_io_status status)
{
	struct plx_scsi_command *command = plx_container_of(io, struct plx_scsi_command, io);

	scsi_finish(command, scsi_io_result(io, status));
}

static void sliced_io_done(struct plx_bdev_io *io, enum plx_io_status status)
{
	free(plx_container_of(io, struct plx_scsi_command, io)->slice);
	io_done(io, status);
}

static inline enum plx_scsi_result submit(struct plx_scsi_command *command)
{
	enum plx_io_status status = plx_bdev_submit(command->path->channel, &command->io);

	if (status == PLX_IO_OK)
		return PLX_SCSI_GOOD;
	if (status == PLX_IO_PENDING)
		return scsi_hold(command, false);
	command->moved_bytes = 0;
	return scsi_io_result(&command->io, status);
}

static inline void describe_io(struct plx_scsi_command *command, enum plx_io_type type,
			       unsigned flags, struct scsi_range range)
{
	command->io.type = type;
	command->io.flags = flags;
	command->io.iov = command->iov;
	command->io.iov_count = command->iov_count;
	command->io.offset_blocks = range.first;
	command->io.num_blocks = range.count;
	command->io.done = io_done;
}

/* The 6-byte forms have address bits where the others have flags. */
static inline unsigned parse_flags(const uint8_t *cdb)
{
	return scsi_cdb_bytes(cdb[0]) == 6 ? 0 : cdb[1];
}

static inline void describe_read_write(struct plx_scsi_command *command)
{
	const uint8_t *cdb = command->cdb;
	bool is_write = cdb[0] & OPCODE_WRITES;
	bool is_forced = parse_flags(cdb) & SCSI_CDB_FUA;

	describe_io(command, is_write ? PLX_IO_WRITE : PLX_IO_READ,
		    PLX_IO_OWN_BUFFER | (is_forced ? PLX_IO_FUA : 0), scsi_parse_range(cdb));
}

/* A plain command is a read or write of exactly its buffer, with nothing to refuse in its CDB. */
static inline bool is_plain(struct plx_scsi_command *command)
{
	const uint8_t *cdb = command->cdb;
	unsigned as_read = cdb[0] & ~OPCODE_WRITES;

	if (as_read != SCSI_READ_16 && as_read != SCSI_READ_10)
		return false;
	if (cdb[1] & SCSI_CDB_PROTECT || cdb[as_read == SCSI_READ_16 ? 15 : 9])
		return false;
	describe_read_write(command);
	return command->buffer_bytes &&
	       command->is_data_out == (command->io.type == PLX_IO_WRITE) &&
	       command->io.num_blocks * command->path->block_size == command->buffer_bytes;
}

void plx_scsi_prepare(struct plx_scsi_path *path, struct plx_scsi_command *command)
{
	command->path = path;
	command->is_plain = path && is_plain(command);
}

enum plx_scsi_result plx_scsi_execute(struct plx_scsi_command *command,
				      const struct plx_scsi_command *next)
{
	if (next && next->is_plain)
		plx_bdev_prefetch(next->path->channel, next->io.offset_blocks, next->io.num_blocks);
	if (plx_unlikely(!command->is_plain || atomic_load(&command->path->nexus->gate)))
		return scsi_dispatch(command);
	command->moved_bytes = command->buffer_bytes;
	return submit(command);
}

/* For a buffer that is longer than the transfer. */
static enum plx_scsi_result submit_slice(struct plx_scsi_command *command)
{
	struct iovec *slice = calloc(command->iov_count, sizeof(*slice));

	if (!slice) {
		command->moved_bytes = 0;
		return PLX_SCSI_BUSY;
	}
	command->io.iov = command->slice = slice;
	command->io.iov_count = plx_iov_slice(slice, command->iov_count, command->iov,
					      command->iov_count, 0, command->moved_bytes);
	command->io.done = sliced_io_done;
	enum plx_scsi_result result = submit(command);
	if (result != PLX_SCSI_PENDING)
		free(slice);
	return result;
}

/* Checks and runs the I/O that has been described. */
static enum plx_scsi_result transfer(struct plx_scsi_command *command)
{
	struct scsi_range range = { command->io.offset_blocks, command->io.num_blocks };
	uint64_t bytes = range.count * command->path->block_size;

	if (parse_flags(command->cdb) & SCSI_CDB_PROTECT)
		return PLX_SCSI_BAD_CDB_FIELD;
	if (!scsi_is_inside(command, range))
		return PLX_SCSI_OUT_OF_RANGE;
	if (!bytes)
		return PLX_SCSI_GOOD;
	if (bytes > command->buffer_bytes ||
	    command->is_data_out == (command->io.type == PLX_IO_READ))
		return PLX_SCSI_OVERRUN;
	command->moved_bytes = bytes;
	return bytes == command->buffer_bytes ? submit(command) : submit_slice(command);
}

enum plx_scsi_result scsi_read_write(struct plx_scsi_command *command)
{
	describe_read_write(command);
	return transfer(command);
}

enum plx_scsi_result scsi_verify(struct plx_scsi_command *command)
{
	enum { CHECK_MASK = 0x06, CHECK_MEDIUM = 0x00, CHECK_BYTES = 0x02 };
	struct scsi_range range = scsi_parse_range(command->cdb);

	switch (command->cdb[1] & (SCSI_CDB_PROTECT | CHECK_MASK)) {
	case CHECK_MEDIUM: /* a block device has no medium check to ask for */
		return scsi_is_inside(command, range) ? PLX_SCSI_GOOD : PLX_SCSI_OUT_OF_RANGE;
	case CHECK_BYTES:
		describe_io(command, PLX_IO_COMPARE, 0, range);
		return transfer(command);
	default:
		return PLX_SCSI_BAD_CDB_FIELD;
	}
}

static enum plx_scsi_result flush(struct plx_scsi_command *command)
{
	describe_io(command, PLX_IO_FLUSH, 0, (struct scsi_range){ 0 });
	return submit(command);
}

/* It flushes the whole disk, and waits even if IMMED allows an earlier answer. */
enum plx_scsi_result scsi_synchronize_cache(struct plx_scsi_command *command)
{
	if (!scsi_is_inside(command, scsi_parse_range(command->cdb)))
		return PLX_SCSI_OUT_OF_RANGE;
	return flush(command);
}

/* The disk is always ready. What is left of stopping it is the flush. */
enum plx_scsi_result scsi_start_stop(struct plx_scsi_command *command)
{
	enum { START = 0x01, EJECT = 0x02, NO_FLUSH = 0x04, POWER_CONDITION = 0xf0 };
	unsigned flags = command->cdb[4];

	if (flags & (EJECT | POWER_CONDITION))
		return PLX_SCSI_BAD_CDB_FIELD;
	if (!(flags & START) && atomic_load(&command->path->nexus->gate) & GATE_NO_WRITE)
		return PLX_SCSI_CONFLICT;
	return flags & (START | NO_FLUSH) ? PLX_SCSI_GOOD : flush(command);
}

static uint64_t last_block(const struct plx_scsi_command *command)
{
	return plx_max(scsi_capacity(command), 1) - 1;
}

enum plx_scsi_result scsi_read_capacity_10(struct plx_scsi_command *command)
{
	uint8_t data[8];

	scsi_put(data, 4, plx_min(last_block(command), UINT32_MAX));
	scsi_put(data + 4, 4, command->path->block_size);
	return scsi_reply(command, data, sizeof(data), sizeof(data));
}

enum plx_scsi_result scsi_read_capacity_16(struct plx_scsi_command *command)
{
	enum { THIN = 0x80, UNMAPPED_IS_ZERO = 0x40 };
	const struct plx_bdev_info *disk = scsi_disk(command);
	uint32_t per_physical = disk->physical_block_size / disk->block_size;
	uint8_t data[32] = { 0 };

	scsi_put(data, 8, last_block(command));
	scsi_put(data + 8, 4, disk->block_size);
	if (plx_is_power_of_two(per_physical))
		data[13] = plx_min(__builtin_ctz(per_physical), 15);
	if (disk->can_unmap)
		data[14] = THIN | (disk->unmap_reads_zeroes ? UNMAPPED_IS_ZERO : 0);
	return scsi_reply(command, data, sizeof(data), scsi_get(command->cdb + 10, 4));
}
