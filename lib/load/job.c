/* The data path of a job: each request is sent again as soon as it ends. */
#include "internal.h"

#include <inttypes.h>

/* A device that fails everything at once would otherwise be asked millions of times a second. */
enum { REST_AFTER_ERROR_US = 1000 };

static inline uint64_t read_clock(const struct plx_load_job *job)
{
	return plx_unlikely(job->has_exact_clock) ? plx_ticks() : plx_now();
}

static inline void submit(struct plx_load_job *job, struct plx_load_io *io, uint64_t now)
{
	io->started_ticks = now;
	io->reset_count = job->reset_count;
	io->has_stalled = false;
	uint32_t status = job->submit(io);
	if (status == PLX_LOAD_PENDING)
		return;
	/* It ends in the next pass, so that a device that never waits lets the reactor turn. */
	io->status = status;
	io->next = NULL;
	*job->finished_end = io;
	job->finished_end = &io->next;
	plx_poller_wake(&job->poller);
}

static inline uint64_t choose_chunk(struct plx_load_job *job)
{
	if (job->is_random)
		return plx_unlikely(job->zipf.count)
			       ? load_zipf_next(&job->zipf, &job->random)
			       : load_random_below(&job->random, job->chunk_count);
	if (job->next_chunk == job->chunk_count)
		job->next_chunk = 0;
	return job->next_chunk++;
}

static void retire(struct plx_load_job *job, struct plx_load_io *io)
{
	io->is_in_flight = false;
	if (--job->busy_count)
		return;
	plx_poller_stop(&job->poller);
	job->ended_ticks = plx_ticks();
	job->has_ended = true;
}

static inline void start_next(struct plx_load_job *job, struct plx_load_io *io, uint64_t now)
{
	if (plx_unlikely(!job->ios_left)) {
		retire(job, io);
		return;
	}
	job->ios_left--;
	io->chunk = choose_chunk(job);
	io->op = job->op;
	if (job->op == PLX_LOAD_WRITE && job->read_percent &&
	    load_random_below(&job->random, 100) < job->read_percent)
		io->op = PLX_LOAD_READ;
	if (plx_unlikely(job->versions))
		load_verify_begin(job, io);
	io->offset_blocks = job->first_block + io->chunk * job->io_blocks;
	submit(job, io, now);
}

static void end_rest(struct plx_timer *timer)
{
	struct plx_load_job *job = plx_container_of(timer, struct plx_load_job, rest);

	for (struct plx_load_io *io; (io = job->resting);) {
		job->resting = io->next;
		io->is_in_flight = true;
		start_next(job, io, read_clock(job));
	}
}

static void rest(struct plx_load_job *job, struct plx_load_io *io)
{
	if (!job->resting)
		plx_timer_start(&job->rest, REST_AFTER_ERROR_US);
	io->is_in_flight = false;
	io->next = job->resting;
	job->resting = io;
}

static void count_error(struct plx_load_job *job, const struct plx_load_io *io, uint32_t status)
{
	static const char *const op_names[] = { "read", "write", "flush", "unmap", "write-zeroes" };
	uint64_t period = plx_load_settings.log_each_error, earlier = job->stats.counts.failed++;

	if (period ? earlier % period == 0 : !job->has_failed)
		plx_log_limited(PLX_LOG_ERROR, "%s: the %s at block %" PRIu64 " failed: %s",
				job->target.name, op_names[io->op], io->offset_blocks,
				job->target.ops->status_text(status));
	if (!period)
		load_job_fail(job);
}

static __attribute__((noinline)) void complete_with_checks(struct plx_load_job *job,
							   struct plx_load_io *io, uint32_t status)
{
	uint64_t now = read_clock(job);
	bool met_reset = io->reset_count != job->reset_count || job->reset_count % 2;

	if (!status)
		load_stats_record(&job->stats, plx_max(now, io->started_ticks) - io->started_ticks);
	else if (!met_reset)
		count_error(job, io, status);
	if (!status && load_verify_read_back(job, io)) {
		submit(job, io, read_clock(job));
		return;
	}
	/* Wrong data ends a job even if errors do not. */
	if (job->versions && !load_verify_end(job, io, !status)) {
		job->stats.counts.failed++;
		load_job_fail(job);
	}
	if (status)
		rest(job, io);
	else
		start_next(job, io, read_clock(job));
}

static inline void complete(struct plx_load_job *job, struct plx_load_io *io, uint32_t status)
{
	if (plx_unlikely(status || job->versions)) {
		complete_with_checks(job, io, status);
		return;
	}
	uint64_t now = plx_max(read_clock(job), io->started_ticks);

	load_stats_record(&job->stats, now - io->started_ticks);
	start_next(job, io, now);
}

void plx_load_complete(struct plx_load_io *io, uint32_t status)
{
	complete(io->job, io, status);
}

static bool complete_finished(struct plx_poller *poller)
{
	struct plx_load_job *job = plx_container_of(poller, struct plx_load_job, poller);
	struct plx_load_io *first = job->finished, *next;

	job->finished = NULL;
	job->finished_end = &job->finished;
	for (struct plx_load_io *io = first; io; io = next) {
		next = io->next;
		complete(job, io, io->status);
	}
	return first;
}

void load_job_start(void *arg)
{
	static const struct plx_poller_ops ops = { .name = "load", .poll = complete_finished };
	struct plx_load_job *job = arg;

	plx_poller_start(&job->poller, &ops, -1);
	job->finished_end = &job->finished;
	job->rest.fire = end_rest;
	job->busy_count = job->spec.depth;
	job->started_ticks = plx_ticks();
	for (unsigned i = 0; i < job->spec.depth; i++) {
		load_job_request(job, i)->is_in_flight = true;
		start_next(job, load_job_request(job, i), job->started_ticks);
	}
}

void load_job_stop(void *arg)
{
	((struct plx_load_job *)arg)->ios_left = 0;
}

void load_job_fail(void *arg)
{
	((struct plx_load_job *)arg)->has_failed = true;
	load_job_stop(arg);
}
