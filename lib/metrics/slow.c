/* The record of slow requests: a ring for each reactor, which holds its last few. */
#include "internal.h"
#include "rpc_schema.h"

#include <pollux/metrics_probe.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { RING_ENTRIES = 128, NAME_BYTES = 256, DEFAULT_THRESHOLD_US = 10000 };

/* It holds names, since what they name may have gone by the time that anyone asks. */
struct entry {
	uint64_t ended_ticks;
	struct plx_outcome outcome;
	const char *protocol;
	uint32_t queue, core;
	uint64_t offset_blocks, num_blocks;
	char client[NAME_BYTES], subsystem[NAME_BYTES], bdev[NAME_BYTES];
};

struct ring {
	uint64_t count;
	struct entry entries[RING_ENTRIES];
};

_Atomic uint64_t metrics_slow_ticks = UINT64_MAX;
static struct ring *rings[PLX_MAX_REACTORS];
static uint64_t threshold_us = DEFAULT_THRESHOLD_US;

/* ---- On a reactor ---- */

static void copy_name(char *to, const char *name)
{
	if (name)
		to = mempcpy(to, name, plx_min(strlen(name), NAME_BYTES - 1));
	*to = '\0';
}

void plx_slow_record(const struct plx_outcome *outcome, const struct plx_slow_details *details)
{
	struct ring *ring = rings[plx_reactor_current_index()];
	struct entry *entry = &ring->entries[ring->count++ % RING_ENTRIES];
	const uint64_t *ticks = outcome->stage_ticks;

	entry->ended_ticks = plx_now();
	entry->outcome = *outcome;
	entry->protocol = details->protocol;
	entry->queue = details->queue;
	entry->core = plx_reactor_core(plx_reactor_current());
	entry->offset_blocks = details->offset_blocks;
	entry->num_blocks = details->num_blocks;
	copy_name(entry->client, details->client);
	copy_name(entry->subsystem, details->subsystem);
	copy_name(entry->bdev, details->bdev);
	PLX_PROBE(slow_request, &entry->client[0], &entry->bdev[0],
		  plx_ticks_to_ns(ticks[PLX_STAGE_NETWORK]),
		  plx_ticks_to_ns(ticks[PLX_STAGE_BUFFER]), plx_ticks_to_ns(ticks[PLX_STAGE_QOS]),
		  plx_ticks_to_ns(ticks[PLX_STAGE_DEVICE]));
}

struct reading {
	struct entry *entries;
	size_t count;
	bool clears;
};

/* Oldest first. */
static void read_ring(void *arg)
{
	struct ring *ring = rings[plx_reactor_current_index()];
	struct reading *reading = arg;

	for (uint64_t i = ring->count - plx_min(ring->count, RING_ENTRIES); i < ring->count; i++)
		reading->entries[reading->count++] = ring->entries[i % RING_ENTRIES];
	if (reading->clears)
		ring->count = 0;
}

/* ---- In a control task ---- */

static void publish_threshold(void)
{
	bool is_on = threshold_us && rings[plx_reactor_count() - 1];

	metrics_slow_ticks = is_on ? plx_ticks_from_us(threshold_us) : UINT64_MAX;
}

int metrics_slow_init(struct plx_error *error)
{
	for (unsigned i = 0; i < plx_reactor_count(); i++) {
		if (!rings[i] && !(rings[i] = calloc(1, sizeof(struct ring))))
			return plx_fail_no_memory(error);
	}
	publish_threshold();
	return 0;
}

json_t *rpc_metrics_set_slow_threshold(const struct rpc_metrics_set_slow_threshold *params,
				       struct plx_error *error)
{
	threshold_us = params->threshold_us;
	publish_threshold();
	return json_true();
}

static json_t *microseconds(uint64_t ticks)
{
	return plx_json_u64(plx_ticks_to_ns(ticks) / 1000);
}

static json_t *unix_microseconds(uint64_t ticks)
{
	uint64_t age_ns = plx_ticks_to_ns(plx_max(plx_ticks(), ticks) - ticks);
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return json_integer(now.tv_sec * 1000000 + (now.tv_nsec - (int64_t)age_ns) / 1000);
}

static json_t *name_or_nothing(const char *name)
{
	return name[0] ? plx_json_text(name) : NULL;
}

static json_t *describe(const struct entry *entry)
{
	const struct plx_outcome *outcome = &entry->outcome;
	json_t *stages = json_object();

	for (unsigned stage = 0; stage < PLX_STAGE_COUNT; stage++)
		json_object_set_new(stages, metrics_stage_names[stage],
				    microseconds(outcome->stage_ticks[stage]));
	return json_pack("{so si ss so* so* si so* ss so so sI so so}", "ended_unix_us",
			 unix_microseconds(entry->ended_ticks), "core", entry->core, "protocol",
			 entry->protocol, "client", name_or_nothing(entry->client), "subsystem",
			 name_or_nothing(entry->subsystem), "queue", entry->queue, "bdev",
			 name_or_nothing(entry->bdev), "op", plx_op_name(outcome->op),
			 "offset_blocks", plx_json_u64(entry->offset_blocks), "num_blocks",
			 plx_json_u64(entry->num_blocks), "status", (json_int_t)outcome->status,
			 "total_us", microseconds(metrics_total_ticks(outcome)), "stages_us",
			 stages);
}

static int compare_ends(const void *a, const void *b)
{
	const struct entry *first = a, *second = b;

	return (first->ended_ticks > second->ended_ticks) -
	       (first->ended_ticks < second->ended_ticks);
}

json_t *rpc_metrics_get_slow_requests(const struct rpc_metrics_get_slow_requests *params,
				      struct plx_error *error)
{
	struct reading reading = {
		.entries = calloc(plx_reactor_count(), sizeof(rings[0]->entries)),
		.clears = params->clear,
	};

	if (!reading.entries)
		return plx_rpc_status(plx_fail_no_memory(error));
	plx_reactor_call_all(read_ring, &reading);
	qsort(reading.entries, reading.count, sizeof(struct entry), compare_ends);

	json_t *requests = json_array();
	for (size_t i = 0; i < reading.count; i++)
		json_array_append_new(requests, describe(&reading.entries[i]));
	free(reading.entries);
	return json_pack("{so so}", "threshold_us", plx_json_u64(threshold_us), "requests",
			 requests);
}
