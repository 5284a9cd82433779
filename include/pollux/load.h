/*
 * The load generator inside nvme_perf and bdevperf: patterns, verification, statistics, reports.
 *
 * A tool makes a job for each device and reactor, gives it a way to submit, and runs them all.
 */
#pragma once

#include <pollux/app.h>

enum plx_load_op { PLX_LOAD_READ, PLX_LOAD_WRITE, PLX_LOAD_FLUSH, PLX_LOAD_UNMAP, PLX_LOAD_ZERO };

struct plx_load_pattern {
	const char *name;
	enum plx_load_op op; /* a mixed pattern also reads */
	bool is_random, is_mixed, verifies, resets;
};

/* What one job does. */
struct plx_load_spec {
	const struct plx_load_pattern *pattern;
	uint32_t depth, io_bytes;
	uint32_t piece_bytes; /* of each element of an I/O's vector; 0 for one element */
	uint32_t buffer_alignment;
	int read_percent;  /* -1: not given */
	double zipf_theta; /* 0: uniform */
	uint64_t io_limit; /* 0: none */
	uint64_t seed;
	bool verifies, uses_fua;
};

/* What the flags say. */
struct plx_load_settings {
	struct plx_load_spec spec;
	double seconds, warmup_seconds, progress_seconds;
	double stall_seconds;	 /* 0: stalls are not looked for */
	bool resets_on_stall;	 /* and the I/O that this ends is no failure */
	uint64_t log_each_error; /* carry on past errors, and log every Nth; 0 stops at the first */
	unsigned latency_detail; /* 1: an exact clock and all percentiles; 2: the histogram too */
	bool shows_failures;	 /* bdevperf's wider table */
	const char *json_path;
};

extern struct plx_load_settings plx_load_settings;

/* ---- Flags ---- */

/* plx_app_parse() with the flags that the tools share, before those in `options`. */
void plx_load_parse(struct plx_app_options *options, int argc, char **argv);

/* For the flags whose letters differ between the tools. */
int plx_load_add_latency_detail(const char *value, struct plx_error *error);
int plx_load_set_progress(const char *value, struct plx_error *error);

/* A whole number from `least` to `most`, which may end in k, m or g (powers of 1024). */
int plx_load_parse_number(const char *text, uint64_t least, uint64_t most, uint64_t *number,
			  struct plx_error *error);
int plx_load_parse_seconds(const char *text, double *seconds, struct plx_error *error);
/* `key` is as in a job file: rw, bs, iodepth or rwmixread. */
int plx_load_spec_set(struct plx_load_spec *spec, const char *key, const char *value,
		      struct plx_error *error);
/* Whether it is complete, and agrees with itself and with the settings. */
int plx_load_spec_check(const struct plx_load_spec *spec, struct plx_error *error);
bool plx_load_spec_writes(const struct plx_load_spec *spec);

/* ---- Jobs ---- */

struct plx_load_job;

/* The first member of the tool's own request. */
struct plx_load_io {
	uint64_t offset_blocks;
	const struct iovec *iov;
	uint32_t iov_count;
	uint8_t op; /* enum plx_load_op */

	/* The generator's own. */
	bool is_in_flight, has_stalled;
	uint32_t status, reset_count;
	uint64_t started_ticks, chunk;
	struct plx_load_job *job;
	struct plx_load_io *next;
	void *data;
};

/* A status is 0 for success, this, or whatever the tool's `status_text` understands. */
#define PLX_LOAD_PENDING UINT32_MAX

struct plx_load_ops {
	size_t request_bytes;
	/* Once for each of a job's requests, with `iov` set. `blocks` is the size of every I/O. */
	void (*prepare)(void *context, struct plx_load_io *io, unsigned index, uint32_t blocks);
	/* On the job's reactor. After "pending", call plx_load_complete() from outside this. */
	uint32_t (*submit)(struct plx_load_io *io);
	const char *(*status_text)(uint32_t status);
	/* Optional. In a control task; may yield. */
	int (*reset)(void *context, struct plx_error *error);
};

struct plx_load_target {
	const char *name;   /* copied */
	const void *device; /* the same for all the jobs on one device */
	struct plx_reactor *reactor;
	uint32_t block_size;
	uint64_t first_block, num_blocks;
	/* Jobs that share a range and verify their writes each keep to one part of it. */
	unsigned part, part_count;
	const struct plx_load_ops *ops;
	void *context;
};

void plx_load_complete(struct plx_load_io *io, uint32_t status);

/* The rest needs a control task. `jobs` is a list head. */

int plx_load_add_job(struct plx_list *jobs, const struct plx_load_spec *spec,
		     const struct plx_load_target *target, struct plx_error *error);
/* Ends the jobs on a device that is going away, as failed. */
void plx_load_abandon(struct plx_list *jobs, const void *device);
/*
 * Yields until the time is up, the jobs have ended or the program is asked to stop; then prints
 * the report and writes the JSON file. Sets `*results` (if not NULL) even when a job has failed.
 * I/O that has not ended PLX_DRAIN_TIMEOUT_MS later ends the process, after the report.
 */
int plx_load_run(struct plx_list *jobs, json_t **results, struct plx_error *error);
void plx_load_free_jobs(struct plx_list *jobs);
