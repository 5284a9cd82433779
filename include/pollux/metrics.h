/*
 * Metrics, in Prometheus's text format. A part that has some registers a collector.
 *
 * A collector runs in a control task and must not yield. It reads what reactors count with
 * plx_peek() and never calls one, so a scrape neither wakes a reactor nor waits for a stuck one.
 */
#pragma once

#include <pollux/rpc.h>

struct plx_scrape;

/* A family of samples. Declare it `static const`: a scrape knows it by its address. */
struct plx_metric {
	const char *name, *type, *help;
};

#define PLX_METRIC(id, type, help) static const struct plx_metric id = { "pollux_" #id, type, help }
/* At file scope: PLX_COUNTER(bdev_bytes_total, "Bytes moved.") is pollux_bdev_bytes_total. */
#define PLX_COUNTER(id, help) PLX_METRIC(id, "counter", help)
#define PLX_GAUGE(id, help) PLX_METRIC(id, "gauge", help)
#define PLX_HISTOGRAM(id, help) PLX_METRIC(id, "histogram", help)

#define PLX_LABELS_BYTES 8192

/* Labels as they are written. Set `bytes` to 0 at first, and back to drop those added since. */
struct plx_labels {
	size_t bytes;
	char text[PLX_LABELS_BYTES];
};

/*
 * `value` may hold any bytes. Control characters but newline, and bytes that are not UTF-8, become
 * the text \xNN; different values stay different. A label that does not fit is left out.
 */
void plx_labels_add(struct plx_labels *labels, const char *name, const char *value);
void plx_labels_add_number(struct plx_labels *labels, const char *name, uint64_t value);

/* Samples may be added in any order. `labels` may be NULL. */
void plx_scrape_add(struct plx_scrape *scrape, const struct plx_metric *metric,
		    const struct plx_labels *labels, uint64_t value);
void plx_scrape_add_seconds(struct plx_scrape *scrape, const struct plx_metric *metric,
			    const struct plx_labels *labels, uint64_t ticks);

struct plx_collector {
	void (*collect)(struct plx_scrape *scrape);
	struct plx_list link; /* the registry's own */
};

void plx_collector_register(struct plx_collector *collector);

/* At file scope, after the function. */
#define PLX_COLLECTOR(function)                                            \
	__attribute__((constructor)) static void register_##function(void) \
	{                                                                  \
		static struct plx_collector collector = { function };      \
		plx_collector_register(&collector);                        \
	}                                                                  \
	struct plx_scrape

/* In a control task; it does not yield. Returns text to free(), or NULL if memory is short. */
char *plx_metrics_render(size_t *bytes);

/* ---- Latency histograms. They all have the same buckets, from 10 us to 10 s. ---- */

#define PLX_LATENCY_BUCKETS 16

struct plx_latencies {
	uint64_t buckets[PLX_LATENCY_BUCKETS]; /* not cumulative */
	uint64_t ticks;
};

/* Constant once the components have started. */
extern struct plx_latency_scale {
	/* No two bounds lie between the same powers of two, so one comparison settles a bucket. */
	uint8_t lowest_bucket[64];
	uint64_t bound_ticks[PLX_LATENCY_BUCKETS];
} plx_latency_scale;

static inline void plx_latencies_record(struct plx_latencies *latencies, uint64_t ticks)
{
	unsigned bucket = plx_latency_scale.lowest_bucket[63 - __builtin_clzl(ticks | 1)];

	latencies->buckets[bucket + (ticks > plx_latency_scale.bound_ticks[bucket])]++;
	latencies->ticks += ticks;
}

/* `latencies` may be a running reactor's. */
void plx_latencies_add(struct plx_latencies *sum, const struct plx_latencies *latencies);
uint64_t plx_latencies_count(const struct plx_latencies *latencies);
/* An empty histogram is left out, so that idle objects cost a scrape little. */
void plx_scrape_add_latencies(struct plx_scrape *scrape, const struct plx_metric *metric,
			      const struct plx_labels *labels,
			      const struct plx_latencies *latencies);
