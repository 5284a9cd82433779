/* What the files of lib/load share. */
#pragma once

#include <pollux/load.h>

/* ---- Latencies, in ticks: 128 buckets for each power of two, so within 0.8% ---- */

enum { LOAD_BUCKET_BITS = 7, LOAD_BUCKET_COUNT = (64 - LOAD_BUCKET_BITS + 1) << LOAD_BUCKET_BITS };

struct load_counts {
	uint64_t ios, ticks; /* of those that succeeded */
	uint64_t failed, stalled, verified;
};

struct load_stats {
	struct load_counts counts;
	uint64_t min_ticks, max_ticks;
	uint64_t buckets[LOAD_BUCKET_COUNT];
};

static inline void load_stats_record(struct load_stats *stats, uint64_t ticks)
{
	unsigned shift = 63 - LOAD_BUCKET_BITS - __builtin_clzll(ticks | 1 << LOAD_BUCKET_BITS);

	stats->counts.ios++;
	stats->counts.ticks += ticks;
	stats->buckets[(shift << LOAD_BUCKET_BITS) + (ticks >> shift)]++;
	if (plx_unlikely(ticks < stats->min_ticks))
		stats->min_ticks = ticks;
	if (plx_unlikely(ticks > stats->max_ticks))
		stats->max_ticks = ticks;
}

void load_stats_clear(struct load_stats *stats);
void load_stats_add(struct load_stats *sum, const struct load_stats *stats);
/* The first latency that is too long for the bucket. */
uint64_t load_bucket_end(unsigned bucket);
uint64_t load_stats_percentile(const struct load_stats *stats, double percent);

/* ---- Random numbers ---- */

static inline uint64_t load_random(uint64_t *state)
{
	*state += UINT64_C(0xa0761d6478bd642f);
	unsigned __int128 product =
		(unsigned __int128)*state * (*state ^ UINT64_C(0xe7037ed1a0b428db));

	return (uint64_t)(product >> 64) ^ (uint64_t)product;
}

static inline uint64_t load_random_below(uint64_t *state, uint64_t bound)
{
	return (uint64_t)((unsigned __int128)load_random(state) * bound >> 64);
}

struct load_zipf {
	double theta, least_area, most_area;
	uint64_t count;
};

void load_zipf_init(struct load_zipf *zipf, uint64_t count, double theta);
/* From 0, the likeliest, to count - 1. */
uint64_t load_zipf_next(const struct load_zipf *zipf, uint64_t *random);

/* ---- Jobs ---- */

struct plx_load_job {
	/* On the reactor, once started. A chunk is the place of one I/O. */
	uint32_t (*submit)(struct plx_load_io *io);
	uint64_t random, next_chunk, chunk_count, first_block, ios_left;
	uint32_t io_blocks, read_percent, busy_count;
	uint8_t op;
	bool is_random, has_exact_clock, has_failed;
	/* Requests that ended inside `submit`, and those that pause after an error. */
	struct plx_load_io *finished, **finished_end, *resting;
	struct plx_poller poller;
	struct plx_timer rest;
	struct load_zipf zipf;
	uint32_t reset_count; /* odd during a reset */
	uint64_t started_ticks, ended_ticks;
	_Atomic bool has_ended;

	uint32_t *versions; /* for verifying: the state of each chunk */
	uint64_t nonce;

	struct plx_load_spec spec;
	struct plx_load_target target;
	char *requests, *buffers;
	struct iovec *iovs;
	struct plx_list link;
	struct load_stats stats;
};

static inline struct plx_load_io *load_job_request(const struct plx_load_job *job, unsigned index)
{
	return (void *)(job->requests + index * job->target.ops->request_bytes);
}

/* Each takes a job, on its reactor. */
void load_job_start(void *arg);
void load_job_stop(void *arg);
void load_job_fail(void *arg);

/* ---- Verification, on the job's reactor ---- */

/* Moves the I/O off a chunk that another has, and fills its buffer. */
void load_verify_begin(struct plx_load_job *job, struct plx_load_io *io);
/* True if it turned a finished write into the read that checks it. */
bool load_verify_read_back(struct plx_load_job *job, struct plx_load_io *io);
/* Frees the chunk. Logs the difference and returns false if a read brought wrong data. */
bool load_verify_end(struct plx_load_job *job, struct plx_load_io *io, bool succeeded);

/* ---- Reports, of jobs that have ended ---- */

json_t *load_results(struct plx_list *jobs);
void load_print(json_t *results);

static inline double load_seconds(uint64_t ticks)
{
	return (double)ticks / (double)plx_ticks_per_second();
}
