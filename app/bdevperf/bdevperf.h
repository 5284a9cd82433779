/* What the files of bdevperf share. */
#pragma once

#include <pollux/bdev.h>
#include <pollux/load.h>

/* One bdev's load, from the flags or from a section of a job file. */
struct perf_plan {
	const char *bdev_name;
	struct plx_load_spec spec;
	uint64_t offset_blocks, num_blocks; /* 0 blocks: to the end */
	struct plx_cpuset cores;	    /* empty: any */
};

extern struct perf_settings {
	const char *bdev_name; /* NULL: every bdev that is not claimed */
	const char *job_file;
	bool uses_every_core;
} perf_settings;

/* These need a control task, and yield. */

/* Opens the bdev, and makes the jobs. */
int perf_add_plan(const struct perf_plan *plan, struct plx_error *error);
int perf_add_job_file(const char *path, struct plx_error *error);
/* One whole run. `results` is as for plx_load_run(). */
int perf_run(json_t **results, struct plx_error *error);
