/* The buckets of latency histograms. */
#include "internal.h"

#define BOUND(us, seconds)                \
	{                                 \
		us, "le=\"" #seconds "\"" \
	}

/* Each is at least twice the one before. */
static const struct {
	uint64_t us;
	const char *label;
} bounds[PLX_LATENCY_BUCKETS] = {
	BOUND(10, 1e-05),    BOUND(25, 2.5e-05), BOUND(50, 5e-05),    BOUND(100, 0.0001),
	BOUND(250, 0.00025), BOUND(500, 0.0005), BOUND(1000, 0.001),  BOUND(2500, 0.0025),
	BOUND(5000, 0.005),  BOUND(10000, 0.01), BOUND(25000, 0.025), BOUND(100000, 0.1),
	BOUND(250000, 0.25), BOUND(1000000, 1),	 BOUND(10000000, 10), { 0, "le=\"+Inf\"" },
};

struct plx_latency_scale plx_latency_scale;

void metrics_scale_init(void)
{
	struct plx_latency_scale *scale = &plx_latency_scale;
	uint8_t bucket = 0;

	for (unsigned i = 0; i < PLX_LATENCY_BUCKETS; i++)
		scale->bound_ticks[i] = bounds[i].us ? plx_ticks_from_us(bounds[i].us) : UINT64_MAX;
	for (unsigned power = 0; power < PLX_COUNT_OF(scale->lowest_bucket); power++) {
		while (scale->bound_ticks[bucket] < UINT64_C(1) << power)
			bucket++;
		scale->lowest_bucket[power] = bucket;
	}
}

void plx_latencies_add(struct plx_latencies *sum, const struct plx_latencies *latencies)
{
	for (unsigned i = 0; i < PLX_LATENCY_BUCKETS; i++)
		sum->buckets[i] += plx_peek(&latencies->buckets[i]);
	sum->ticks += plx_peek(&latencies->ticks);
}

uint64_t plx_latencies_count(const struct plx_latencies *latencies)
{
	uint64_t count = 0;

	for (unsigned i = 0; i < PLX_LATENCY_BUCKETS; i++)
		count += latencies->buckets[i];
	return count;
}

void plx_scrape_add_latencies(struct plx_scrape *scrape, const struct plx_metric *metric,
			      const struct plx_labels *labels,
			      const struct plx_latencies *latencies)
{
	struct metrics_sample samples[PLX_LATENCY_BUCKETS + 2];
	uint64_t count = 0;

	for (unsigned i = 0; i < PLX_LATENCY_BUCKETS; i++) {
		count += latencies->buckets[i];
		samples[i] = (struct metrics_sample){ "_bucket", bounds[i].label, count };
	}
	samples[PLX_LATENCY_BUCKETS] =
		(struct metrics_sample){ "_sum", NULL, latencies->ticks, true };
	samples[PLX_LATENCY_BUCKETS + 1] = (struct metrics_sample){ "_count", NULL, count };
	if (count)
		metrics_scrape_add_samples(scrape, metric, labels, samples, PLX_COUNT_OF(samples));
}
