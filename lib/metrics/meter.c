/* Meters: timing a request, adding queues up, and writing the sum. */
#include "internal.h"

const char *const metrics_stage_names[PLX_STAGE_COUNT] = { "network", "buffer", "qos", "device" };

const char *plx_op_name(enum plx_op op)
{
	static const char *const names[PLX_OP_COUNT] = { "read", "write", "flush", "other" };

	return names[op];
}

uint64_t metrics_total_ticks(const struct plx_outcome *outcome)
{
	const uint64_t *ticks = outcome->stage_ticks;

	return ticks[PLX_STAGE_NETWORK] + ticks[PLX_STAGE_BUFFER] + ticks[PLX_STAGE_QOS] +
	       ticks[PLX_STAGE_DEVICE];
}

bool plx_meter_time(struct plx_meter *meter, const struct plx_outcome *outcome)
{
	struct plx_meter_op *op = &meter->ops[outcome->op];
	uint64_t ticks = metrics_total_ticks(outcome);

	if (plx_unlikely(outcome->status)) {
		op->errors++;
	} else {
		op->bytes += outcome->bytes;
		plx_latencies_record(&op->latencies, ticks);
		for (unsigned stage = 0; stage < PLX_STAGE_COUNT; stage++)
			meter->stage_ticks[stage] += outcome->stage_ticks[stage];
	}
	if (plx_likely(ticks < metrics_slow_ticks))
		return false;
	meter->slow_requests++;
	return true;
}

void plx_meter_add(struct plx_meter *sum, const struct plx_meter *meter)
{
	for (unsigned op = 0; op < PLX_OP_COUNT; op++) {
		sum->ops[op].errors += plx_peek(&meter->ops[op].errors);
		sum->ops[op].bytes += plx_peek(&meter->ops[op].bytes);
		plx_latencies_add(&sum->ops[op].latencies, &meter->ops[op].latencies);
	}
	for (unsigned stage = 0; stage < PLX_STAGE_COUNT; stage++)
		sum->stage_ticks[stage] += plx_peek(&meter->stage_ticks[stage]);
	sum->slow_requests += plx_peek(&meter->slow_requests);
}

void plx_scrape_add_meter(struct plx_scrape *scrape, const struct plx_meter_metrics *metrics,
			  struct plx_labels *labels, const struct plx_meter *meter)
{
	size_t common_bytes = labels->bytes;

	for (enum plx_op op = 0; op < PLX_OP_COUNT; op++) {
		const struct plx_meter_op *counts = &meter->ops[op];

		plx_labels_add(labels, "op", plx_op_name(op));
		plx_scrape_add(scrape, &metrics->requests, labels,
			       plx_latencies_count(&counts->latencies));
		if (op == PLX_OP_READ || op == PLX_OP_WRITE)
			plx_scrape_add(scrape, &metrics->bytes, labels, counts->bytes);
		plx_scrape_add(scrape, &metrics->errors, labels, counts->errors);
		plx_scrape_add_latencies(scrape, &metrics->latency, labels, &counts->latencies);
		labels->bytes = common_bytes;
	}
	for (unsigned stage = 0; stage < PLX_STAGE_COUNT; stage++) {
		plx_labels_add(labels, "stage", metrics_stage_names[stage]);
		plx_scrape_add_seconds(scrape, &metrics->stages, labels, meter->stage_ticks[stage]);
		labels->bytes = common_bytes;
	}
	plx_scrape_add(scrape, &metrics->slow, labels, meter->slow_requests);
}
