/* The results of a run, as JSON. docs/tools.md describes the format. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>

enum { FORMAT_VERSION = 1 };

static double microseconds(uint64_t ticks)
{
	return load_seconds(ticks) * 1e6;
}

static json_t *percentiles(const struct load_stats *stats)
{
	static const char *const percents[] = { "1",  "10", "25",   "50",   "75",    "90",    "95",
						"98", "99", "99.5", "99.9", "99.99", "99.999" };
	json_t *object = json_object();

	for (size_t i = 0; i < PLX_COUNT_OF(percents); i++) {
		uint64_t ticks = load_stats_percentile(stats, strtod(percents[i], NULL));

		json_object_set_new(object, percents[i], json_real(microseconds(ticks)));
	}
	return object;
}

static json_t *histogram(const struct load_stats *stats)
{
	json_t *rows = json_array();

	for (unsigned i = 0; i < LOAD_BUCKET_COUNT; i++) {
		if (stats->buckets[i])
			json_array_append_new(
				rows, json_pack("{s:f, s:f, s:o}", "from_us",
						microseconds(i ? load_bucket_end(i - 1) : 0),
						"to_us", microseconds(load_bucket_end(i)), "count",
						plx_json_u64(stats->buckets[i])));
	}
	return rows;
}

static json_t *describe(const struct load_stats *stats, double seconds, double iops, double mibps)
{
	const struct load_counts *counts = &stats->counts;
	json_t *object = json_pack(
		"{s:f, s:f, s:f, s:o, s:o, s:o, s:o, s:f, s:f, s:f, s:o}", "runtime", seconds,
		"iops", iops, "mibps", mibps, "io_completed", plx_json_u64(counts->ios),
		"io_verified", plx_json_u64(counts->verified), "io_failed",
		plx_json_u64(counts->failed), "io_timeout", plx_json_u64(counts->stalled),
		"avg_latency_us", microseconds(counts->ticks) / (double)plx_max(counts->ios, 1),
		"min_latency_us", microseconds(plx_min(stats->min_ticks, stats->max_ticks)),
		"max_latency_us", microseconds(stats->max_ticks), "latency_percentiles_us",
		percentiles(stats));

	if (plx_load_settings.latency_detail > 1)
		json_object_set_new(object, "latency_histogram", histogram(stats));
	return object;
}

static json_t *identify(const struct plx_load_job *job)
{
	unsigned core = plx_reactor_core(job->target.reactor);
	char mask[2 + PLX_CPUSET_TEXT_BYTES] = "0x";
	struct plx_cpuset cores = { 0 };

	plx_cpuset_add(&cores, core);
	plx_cpuset_format(&cores, mask + 2);
	json_t *object = json_pack("{s:o, s:s, s:i, s:s, s:s, s:i, s:i}", "job",
				   plx_json_text(job->target.name), "core_mask", mask, "core", core,
				   "workload", job->spec.pattern->name, "status",
				   job->has_failed		 ? "failed"
				   : plx_app_stop_is_requested() ? "terminated"
								 : "finished",
				   "queue_depth", job->spec.depth, "io_size", job->spec.io_bytes);
	if (job->spec.pattern->is_mixed)
		json_object_set_new(object, "percentage", json_integer(job->read_percent));
	return object;
}

json_t *load_results(struct plx_list *jobs)
{
	struct load_stats *sum = malloc(sizeof(*sum));
	double longest = 0, total_iops = 0, total_mibps = 0;

	if (!sum)
		return NULL;
	json_t *rows = json_array();
	load_stats_clear(sum);
	plx_list_for_each(struct plx_load_job, job, jobs, link) {
		double seconds = load_seconds(plx_max(job->ended_ticks - job->started_ticks, 1));
		double iops = (double)job->stats.counts.ios / seconds;
		double mibps = iops * job->spec.io_bytes / PLX_MIB;
		json_t *row = identify(job);

		json_object_update_new(row, describe(&job->stats, seconds, iops, mibps));
		json_array_append_new(rows, row);
		load_stats_add(sum, &job->stats);
		longest = seconds > longest ? seconds : longest;
		total_iops += iops;
		total_mibps += mibps;
	}
	json_t *total = describe(sum, longest, total_iops, total_mibps);
	free(sum);
	return json_pack("{s:i, s:o, s:o, s:i, s:o}", "pollux_format", FORMAT_VERSION, "results",
			 rows, "total", total, "core_count", plx_reactor_count(), "tick_rate",
			 plx_json_u64(plx_ticks_per_second()));
}
