/* Sums and percentiles of latencies. */
#include "internal.h"

#include <math.h>
#include <string.h>

void load_stats_clear(struct load_stats *stats)
{
	memset(stats, 0, sizeof(*stats));
	stats->min_ticks = UINT64_MAX;
}

void load_stats_add(struct load_stats *sum, const struct load_stats *stats)
{
	sum->counts.ios += stats->counts.ios;
	sum->counts.ticks += stats->counts.ticks;
	sum->counts.failed += stats->counts.failed;
	sum->counts.stalled += stats->counts.stalled;
	sum->counts.verified += stats->counts.verified;
	sum->min_ticks = plx_min(sum->min_ticks, stats->min_ticks);
	sum->max_ticks = plx_max(sum->max_ticks, stats->max_ticks);
	for (unsigned i = 0; i < LOAD_BUCKET_COUNT; i++)
		sum->buckets[i] += stats->buckets[i];
}

uint64_t load_bucket_end(unsigned bucket)
{
	unsigned shift = plx_max(bucket >> LOAD_BUCKET_BITS, 1) - 1;

	return (uint64_t)(bucket + 1 - (shift << LOAD_BUCKET_BITS)) << shift;
}

uint64_t load_stats_percentile(const struct load_stats *stats, double percent)
{
	uint64_t rank = (uint64_t)ceil((double)stats->counts.ios * percent / 100), seen = 0;

	for (unsigned i = 0; i < LOAD_BUCKET_COUNT; i++) {
		seen += stats->buckets[i];
		if (seen && seen >= rank)
			return plx_min(load_bucket_end(i) - 1, stats->max_ticks);
	}
	return stats->max_ticks;
}
