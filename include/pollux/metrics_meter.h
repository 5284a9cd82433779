/*
 * What a front end counts of its clients' requests, and the record of the slow ones.
 *
 * A meter belongs to one queue, and so to one reactor. Times are the pass's clock: a request that
 * ends in the pass in which it arrived took no time, and costs two additions.
 */
#pragma once

#include <pollux/metrics.h>

/* The first three are those of enum plx_io_type. */
enum plx_op { PLX_OP_READ, PLX_OP_WRITE, PLX_OP_FLUSH, PLX_OP_OTHER, PLX_OP_COUNT };

enum plx_stage {
	PLX_STAGE_NETWORK, /* for the client to send its data, and to take the answer */
	PLX_STAGE_BUFFER,
	PLX_STAGE_QOS,
	PLX_STAGE_DEVICE,
	PLX_STAGE_COUNT,
};

/* Zeroed at first. */
struct plx_meter {
	struct plx_meter_op {
		uint64_t errors; /* a request that fails is counted nowhere else */
		uint64_t bytes;
		struct plx_latencies latencies;
	} ops[PLX_OP_COUNT];
	uint64_t stage_ticks[PLX_STAGE_COUNT];
	uint64_t slow_requests;
};

/* A request that has ended. */
struct plx_outcome {
	enum plx_op op;
	uint32_t status; /* the protocol's own; 0 for success */
	uint64_t bytes;
	uint64_t stage_ticks[PLX_STAGE_COUNT];
};

/* Whose request it was, and what it asked for. A name may be NULL. */
struct plx_slow_details {
	const char *protocol; /* a constant, such as "TCP" */
	const char *client;   /* a host's NQN, a vhost controller or a VM's socket */
	const char *subsystem, *bdev;
	uint32_t queue;
	uint64_t offset_blocks, num_blocks;
};

/* ---- On the meter's reactor ---- */

/* For a request that ends in the pass in which it arrived. */
static inline void plx_meter_count(struct plx_meter *meter, enum plx_op op, uint64_t bytes,
				   bool has_failed)
{
	if (plx_unlikely(has_failed)) {
		meter->ops[op].errors++;
		return;
	}
	meter->ops[op].bytes += bytes;
	meter->ops[op].latencies.buckets[0]++;
}

/* For any other. True if it was slow: then call plx_slow_record(). */
bool plx_meter_time(struct plx_meter *meter, const struct plx_outcome *outcome);
/* Copies the names. */
void plx_slow_record(const struct plx_outcome *outcome, const struct plx_slow_details *details);

/*
 * When a request reached a stage, given when it reached the one before. A request that skips a
 * stage need not stamp it: what an earlier request left there is older, and counts for nothing.
 */
static inline uint64_t plx_stamp_after(uint64_t previous, uint64_t stamp)
{
	return stamp > previous && stamp <= plx_now() ? stamp : previous;
}

/* ---- In a control task ---- */

const char *plx_op_name(enum plx_op op);
/* `meter` may be a running reactor's. */
void plx_meter_add(struct plx_meter *sum, const struct plx_meter *meter);

/* The families in which one kind of client appears. */
struct plx_meter_metrics {
	struct plx_metric requests, bytes, errors, latency, stages, slow;
};

/* At file scope: PLX_METER_METRICS(host) defines host_metrics, for pollux_host_bytes_total etc. */
#define PLX_METER_METRICS(kind)                                                                 \
	static const struct plx_meter_metrics kind##_metrics = {                                \
		{ "pollux_" #kind "_requests_total", "counter", "Requests that succeeded." },   \
		{ "pollux_" #kind "_bytes_total", "counter", "Bytes that those moved." },       \
		{ "pollux_" #kind "_errors_total", "counter", "Requests that failed." },        \
		{ "pollux_" #kind "_latency_seconds", "histogram", "From arrival to answer." }, \
		{ "pollux_" #kind "_stage_seconds_total", "counter", "Where that time went." }, \
		{ "pollux_" #kind "_slow_requests_total", "counter", "Those that were slow." }, \
	}

/* It leaves `labels` as they were. */
void plx_scrape_add_meter(struct plx_scrape *scrape, const struct plx_meter_metrics *metrics,
			  struct plx_labels *labels, const struct plx_meter *meter);
