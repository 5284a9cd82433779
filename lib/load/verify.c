/*
 * Verification. Each 512 bytes hold their own offset on the device, a tag for the write, and noise
 * that follows from both. A job knows the tag of each chunk that it wrote, so it sees stale data
 * as well as damaged and misplaced data. A job that only reads takes the tags as it finds them.
 */
#include "internal.h"

#include <inttypes.h>
#include <string.h>

enum { SECTOR_BYTES = 512, SECTOR_WORDS = SECTOR_BYTES / 8 };

/* A chunk's state: these, and above them the number of writes to it. */
enum { IS_BUSY = 1, IS_KNOWN = 2, ONE_WRITE = 4 };

static void stamp(uint64_t *sector, uint64_t offset, uint64_t tag)
{
	uint64_t random = offset ^ tag;

	sector[0] = offset;
	sector[1] = tag;
	for (unsigned i = 2; i < SECTOR_WORDS; i++)
		sector[i] = load_random(&random);
}

static uint64_t offset_of(const struct plx_load_job *job, const struct plx_load_io *io)
{
	return (job->first_block + io->chunk * job->io_blocks) * job->target.block_size;
}

static uint64_t tag_of(const struct plx_load_job *job, const struct plx_load_io *io)
{
	return job->nonce + job->versions[io->chunk] / ONE_WRITE;
}

/* So that a read which moves no data cannot pass on what the buffer held. */
static void spoil(const struct plx_load_job *job, struct plx_load_io *io)
{
	memset(io->data, 0xa5, job->spec.io_bytes);
}

void load_verify_begin(struct plx_load_job *job, struct plx_load_io *io)
{
	while (job->versions[io->chunk] & IS_BUSY)
		io->chunk = (io->chunk + 1) % job->chunk_count;
	job->versions[io->chunk] |= IS_BUSY;
	if (io->op == PLX_LOAD_READ) {
		spoil(job, io);
		return;
	}
	job->versions[io->chunk] = (job->versions[io->chunk] + ONE_WRITE) | IS_KNOWN;
	for (size_t at = 0; at < job->spec.io_bytes; at += SECTOR_BYTES)
		stamp((uint64_t *)io->data + at / 8, offset_of(job, io) + at, tag_of(job, io));
}

bool load_verify_read_back(struct plx_load_job *job, struct plx_load_io *io)
{
	if (io->op != PLX_LOAD_WRITE || job->read_percent)
		return false;
	io->op = PLX_LOAD_READ;
	spoil(job, io);
	return true;
}

static const char *diagnose(const uint64_t *found, uint64_t offset)
{
	uint64_t whole[SECTOR_WORDS];

	stamp(whole, found[0], found[1]);
	if (memcmp(found, whole, SECTOR_BYTES) != 0)
		return "is damaged, or was never written";
	return found[0] == offset ? "is from another write" : "belongs elsewhere";
}

bool load_verify_end(struct plx_load_job *job, struct plx_load_io *io, bool succeeded)
{
	uint32_t *version = &job->versions[io->chunk];
	uint64_t expected[SECTOR_WORDS];

	*version &= ~(IS_BUSY | (io->op == PLX_LOAD_WRITE && !succeeded ? IS_KNOWN : 0));
	if (!succeeded || io->op != PLX_LOAD_READ ||
	    !(*version & IS_KNOWN || job->read_percent == 100))
		return true;
	for (size_t at = 0; at < job->spec.io_bytes; at += SECTOR_BYTES) {
		const uint64_t *found = (const uint64_t *)io->data + at / 8;
		uint64_t offset = offset_of(job, io) + at;

		stamp(expected, offset, *version & IS_KNOWN ? tag_of(job, io) : found[1]);
		if (!memcmp(found, expected, SECTOR_BYTES))
			continue;
		plx_log_error("%s: verification failed: the data at byte %" PRIu64 " %s",
			      job->target.name, offset, diagnose(found, offset));
		return false;
	}
	job->stats.counts.verified++;
	return true;
}
