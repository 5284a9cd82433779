/* Adding up, reporting and resetting what channels count. */
#include "internal.h"
#include "rpc_schema.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

static uint64_t least_non_zero(uint64_t a, uint64_t b)
{
	return a && b ? plx_min(a, b) : a | b;
}

static void add_latency(struct bdev_latency *sum, const struct bdev_latency *latency)
{
	plx_latencies_add(&sum->times, &latency->times);
	sum->untimed_before += latency->untimed_before;
	sum->min_ticks = least_non_zero(sum->min_ticks, latency->min_ticks);
	sum->max_ticks = plx_max(sum->max_ticks, latency->max_ticks);
}

void bdev_stats_add(struct bdev_stats *sum, const struct bdev_stats *stats)
{
	for (int type = 0; type < PLX_IO_TYPE_COUNT; type++) {
		sum->counts[type].untimed_ops += stats->counts[type].untimed_ops;
		sum->counts[type].blocks += stats->counts[type].blocks;
		add_latency(&sum->latencies[type], &stats->latencies[type]);
	}
	for (int status = 0; status < BDEV_STATUS_COUNT; status++)
		sum->errors[status] += stats->errors[status];
	sum->busy_ticks += stats->busy_ticks;
	sum->throttled_ops += stats->throttled_ops;
	sum->throttled_ticks += stats->throttled_ticks;
}

static uint64_t ops_of(const struct bdev_stats *stats, int type)
{
	return stats->counts[type].untimed_ops + plx_latencies_count(&stats->latencies[type].times);
}

static void reset(struct bdev_core *core, struct bdev_stats *stats,
		  enum rpc_bdev_get_iostat_reset_mode mode)
{
	if (mode == RPC_BDEV_GET_IOSTAT_RESET_MODE_ALL) {
		bdev_stats_add(&core->cleared_stats, stats);
		memset(stats, 0, sizeof(*stats));
	}
	if (mode == RPC_BDEV_GET_IOSTAT_RESET_MODE_ERROR) {
		for (int status = 0; status < BDEV_STATUS_COUNT; status++)
			core->cleared_stats.errors[status] += stats->errors[status];
		memset(stats->errors, 0, sizeof(stats->errors));
	}
	if (mode != RPC_BDEV_GET_IOSTAT_RESET_MODE_MAXMIN)
		return;
	for (int type = 0; type < PLX_IO_TYPE_COUNT; type++) {
		stats->latencies[type].min_ticks = stats->latencies[type].max_ticks = 0;
		stats->latencies[type].untimed_before = stats->counts[type].untimed_ops;
	}
}

struct reading {
	enum rpc_bdev_get_iostat_reset_mode reset_mode;
	struct plx_bdev_channel *channel;
	struct bdev_stats stats;
	uint64_t in_flight;
};

static void read_on_reactor(void *arg)
{
	struct reading *reading = arg;
	struct plx_bdev_channel *channel = reading->channel;

	if (channel->in_flight) {
		channel->stats.busy_ticks += plx_now() - channel->busy_since;
		channel->busy_since = plx_now();
	}
	reading->in_flight += channel->in_flight;
	bdev_stats_add(&reading->stats, &channel->stats);
	reset(channel->bdev->core, &channel->stats, reading->reset_mode);
}

static void read_channel(struct reading *reading, struct plx_bdev_channel *channel)
{
	reading->channel = channel;
	plx_reactor_call(channel->reactor, read_on_reactor, reading);
}

static void put(json_t *object, const char *before, const char *word, const char *after,
		uint64_t value)
{
	char key[48];

	snprintf(key, sizeof(key), "%s%s%s", before, word, after);
	json_object_set_new(object, key, plx_json_u64(value));
}

static void describe_kinds(json_t *object, const struct bdev_stats *stats, uint32_t block_size)
{
	static const struct {
		const char *verb, *participle;
		uint32_t types;
	} kinds[] = {
		{ "read", "read", PLX_IO_BIT(PLX_IO_READ) | PLX_IO_BIT(PLX_IO_COMPARE) },
		{ "write", "written", BDEV_CHANGING_TYPES & ~PLX_IO_BIT(PLX_IO_UNMAP) },
		{ "unmap", "unmapped", PLX_IO_BIT(PLX_IO_UNMAP) },
		{ "copy", "copied", 0 },
	};

	for (size_t i = 0; i < PLX_COUNT_OF(kinds); i++) {
		struct bdev_latency latency = { 0 };
		uint64_t ops = 0, blocks = 0;

		for (int type = 0; type < PLX_IO_TYPE_COUNT; type++) {
			if (!(kinds[i].types & PLX_IO_BIT(type)))
				continue;
			ops += ops_of(stats, type);
			blocks += stats->counts[type].blocks;
			add_latency(&latency, &stats->latencies[type]);
		}
		bool has_untimed =
			ops - plx_latencies_count(&latency.times) > latency.untimed_before;

		put(object, "bytes_", kinds[i].participle, "", blocks * block_size);
		put(object, "num_", kinds[i].verb, "_ops", ops);
		put(object, "", kinds[i].verb, "_latency_ticks", latency.times.ticks);
		put(object, "max_", kinds[i].verb, "_latency_ticks", latency.max_ticks);
		put(object, "min_", kinds[i].verb, "_latency_ticks",
		    has_untimed ? 0 : latency.min_ticks);
	}
	put(object, "num_", "flush", "_ops", ops_of(stats, PLX_IO_FLUSH));
}

/* The depth of the queue, added up over time, is the sum of the latencies: nothing is sampled. */
static void describe_queue(json_t *object, const struct reading *reading, uint64_t period_us)
{
	uint64_t weighted_ticks = 0;

	for (int type = 0; type < PLX_IO_TYPE_COUNT; type++)
		weighted_ticks += reading->stats.latencies[type].times.ticks;
	json_object_set_new(object, "queue_depth_polling_period", plx_json_u64(period_us));
	json_object_set_new(object, "queue_depth", plx_json_u64(reading->in_flight));
	json_object_set_new(object, "io_time",
			    plx_json_u64(plx_ticks_to_ns(reading->stats.busy_ticks) / 1000));
	json_object_set_new(object, "weighted_io_time",
			    plx_json_u64(plx_ticks_to_ns(weighted_ticks) / 1000));
}

static json_t *describe(json_t *object, const struct bdev_core *core, const struct reading *reading)
{
	json_t *errors = json_object();

	describe_kinds(object, &reading->stats, core->bdev->info.block_size);
	for (int status = 0; status < BDEV_STATUS_COUNT; status++) {
		if (reading->stats.errors[status])
			json_object_set_new(errors, plx_io_status_name(status),
					    plx_json_u64(reading->stats.errors[status]));
	}
	json_object_set_new(object, "io_error", errors);
	if (core->sampling_period_us)
		describe_queue(object, reading, core->sampling_period_us);
	return object;
}

static json_t *read_device(struct bdev_core *core, enum rpc_bdev_get_iostat_reset_mode mode)
{
	struct reading reading = { .reset_mode = mode, .stats = core->stats };

	reset(core, &core->stats, mode);
	plx_list_for_each(struct plx_bdev_channel, channel, &core->channels, link)
		read_channel(&reading, channel);
	return describe(json_pack("{ss}", "name", core->name), core, &reading);
}

static json_t *read_channels(struct bdev_core *core, enum rpc_bdev_get_iostat_reset_mode mode)
{
	json_t *channels = json_array();

	reset(core, &core->stats, mode);
	plx_list_for_each(struct plx_bdev_channel, channel, &core->channels, link) {
		struct reading reading = { .reset_mode = mode };
		json_t *entry =
			json_pack("{si}", "thread_id", plx_reactor_index(channel->reactor) + 1);

		read_channel(&reading, channel);
		json_array_append_new(channels, describe(entry, core, &reading));
	}
	return channels;
}

static json_t *read_devices(const struct plx_rpc_strings *names,
			    enum rpc_bdev_get_iostat_reset_mode mode)
{
	json_t *bdevs = json_array();

	for (size_t i = 0; i < names->count; i++)
		json_array_append_new(bdevs, read_device(bdev_lookup(names->items[i]), mode));
	if (names->count)
		return bdevs;
	plx_list_for_each(struct bdev_core, core, &bdev_devices, link)
		json_array_append_new(bdevs, read_device(core, mode));
	return bdevs;
}

json_t *rpc_bdev_get_iostat(const struct rpc_bdev_get_iostat *params, struct plx_error *error)
{
	struct plx_rpc_strings names = params->names;

	if (params->name && names.count)
		return plx_rpc_fail(error, -EINVAL, "conflicting_parameters", "name",
				    "Give either name or names, not both.");
	if (params->name)
		names = (struct plx_rpc_strings){ &params->name, 1 };
	if (params->per_channel && names.count != 1)
		return plx_rpc_fail(error, -EINVAL, "conflicting_parameters", "per_channel",
				    "per_channel needs the name of exactly one bdev.");
	for (size_t i = 0; i < names.count; i++) {
		if (!bdev_lookup_live(names.items[i], error))
			return NULL;
	}

	json_t *result = json_pack("{so so}", "tick_rate", plx_json_u64(plx_ticks_per_second()),
				   "ticks", plx_json_u64(plx_ticks()));
	if (params->per_channel) {
		struct bdev_core *core = bdev_lookup(names.items[0]);

		json_object_set_new(result, "name", json_string(core->name));
		json_object_set_new(result, "channels", read_channels(core, params->reset_mode));
	} else {
		json_object_set_new(result, "bdevs", read_devices(&names, params->reset_mode));
	}
	return result;
}

json_t *rpc_bdev_reset_iostat(const struct rpc_bdev_reset_iostat *params, struct plx_error *error)
{
	/* The two methods list their modes in the same order. */
	struct rpc_bdev_get_iostat reading = { .name = params->name,
					       .reset_mode = (int)params->mode };
	json_t *result = rpc_bdev_get_iostat(&reading, error);

	if (!result)
		return NULL;
	json_decref(result);
	return json_true();
}

json_t *rpc_bdev_set_qd_sampling_period(const struct rpc_bdev_set_qd_sampling_period *params,
					struct plx_error *error)
{
	struct bdev_core *core = bdev_lookup_live(params->name, error);

	if (!core)
		return NULL;
	core->sampling_period_us = params->period;
	return json_true();
}
