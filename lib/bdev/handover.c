/* The block layer in a takeover: the same devices on both sides, drained, with their counters. */
#include "internal.h"

#include <errno.h>
#include <pollux/metrics_handover.h>
#include <stdlib.h>
#include <string.h>

uint64_t bdev_change_count;
static uint64_t planned_change_count;

int plx_bdev_hand_over_nothing(struct plx_bdev *bdev, struct plx_record *record,
			       struct plx_error *error)
{
	return 0;
}

static struct plx_record *planned(const char *name)
{
	return plx_record_find(plx_handover_inherited("bdev"), name);
}

struct plx_record *plx_bdev_inherited(const char *name)
{
	return plx_record_nest(planned(name), "driver");
}

/* ---- The plan ---- */

static int check_settled(struct plx_error *error)
{
	plx_list_for_each(struct bdev_core, core, &bdev_devices, link) {
		if (core->is_draining || core->is_being_examined)
			return plx_fail(error, -EBUSY, "busy", NULL,
					"The bdev '%s' is still being %s.", core->name,
					core->is_draining ? "removed" : "examined");
	}
	return 0;
}

static void carry_shape(struct bdev_histogram *shape, struct plx_record *record)
{
	plx_record_carry(record, "types", shape->types);
	plx_record_carry(record, "granularity", shape->granularity);
	plx_record_carry(record, "min_range", shape->min_range);
	plx_record_carry(record, "max_range", shape->max_range);
}

static int export_plan(struct plx_record *all, struct plx_error *error)
{
	planned_change_count = bdev_change_count;
	plx_list_for_each(struct bdev_core, core, &bdev_devices, link) {
		struct plx_record *record = plx_record_add(all, core->name);
		struct plx_bdev *bdev = core->bdev;

		if (!bdev->ops->hand_over)
			return plx_fail(
				error, -ENOTSUP, "not_supported", NULL,
				"The bdev '%s' (%s) cannot be handed over. Delete it first, "
				"or restart instead.",
				core->name, bdev->info.product_name);
		plx_record_carry_bytes(record, "uuid", &bdev->info.uuid, sizeof(bdev->info.uuid));
		plx_record_put(record, "num_blocks", bdev->info.num_blocks);
		plx_record_put(record, "block_size", bdev->info.block_size);
		plx_record_put(record, "sampling_period_us", core->sampling_period_us);
		if (core->histogram)
			carry_shape(core->histogram, plx_record_add(record, "histogram"));
		if (bdev->ops->hand_over(bdev, plx_record_nest(record, "driver"), error))
			return error->code;
	}
	return 0;
}

/* A file may have grown without a rescan, and a UUID may follow from the host's name. */
void bdev_inherit_identity(struct plx_bdev_info *info)
{
	struct plx_record *record = info->name ? planned(info->name) : NULL;

	if (!record)
		return;
	plx_record_carry_bytes(record, "uuid", &info->uuid, sizeof(info->uuid));
	info->num_blocks =
		plx_min(info->num_blocks, plx_record_get(record, "num_blocks", UINT64_MAX));
}

static int import_histogram(struct bdev_core *core, struct plx_record *record,
			    struct plx_error *error)
{
	struct bdev_histogram shape = { 0 };

	if (!record)
		return 0;
	carry_shape(&shape, record);
	if (shape.granularity > 16 || shape.min_range > shape.max_range || shape.max_range > 64)
		plx_record_reject(record, "max_range");
	else if (!bdev_histogram_install(core, &shape))
		return plx_fail_no_memory(error);
	return 0;
}

static int import_plan(struct plx_record *all, struct plx_error *error)
{
	if (plx_bdev_wait_for_examine(error))
		return error->code;
	plx_list_for_each(struct bdev_core, core, &bdev_devices, link) {
		struct plx_record *record = plx_record_find(all, core->name);
		const struct plx_bdev_info *info = &core->bdev->info;

		if (!record)
			continue;
		if (plx_record_get(record, "num_blocks", UINT64_MAX) != info->num_blocks ||
		    plx_record_get(record, "block_size", UINT32_MAX) != info->block_size)
			return plx_fail(error, -EINVAL, "changed", NULL,
					"The bdev '%s' has another size in the new daemon.",
					core->name);
		plx_record_carry(record, "sampling_period_us", core->sampling_period_us);
		if (import_histogram(core, plx_record_find(record, "histogram"), error))
			return error->code;
	}
	return 0;
}

/* Calls are held, but a drive or a remote target changes when it likes. */
static int check_unchanged(struct plx_record *record, struct plx_error *error)
{
	if (bdev_change_count != planned_change_count)
		return plx_fail(error, -EAGAIN, "changed", NULL,
				"A bdev came, went or changed its size meanwhile. Try again.");
	return 0;
}

/* ---- The pause ---- */

/* I/O that a rate limit holds back goes at once, and is paid for after the pause. */
static void hurry_and_look(void *arg)
{
	const struct bdev_core **busy = arg;

	plx_list_for_each(struct bdev_core, core, &bdev_devices, link) {
		plx_list_for_each(struct plx_bdev_channel, channel, &core->channels, link) {
			if (channel->reactor != plx_reactor_current())
				continue;
			bdev_qos_release_all(channel);
			if (channel->in_flight && !*busy)
				*busy = core;
		}
	}
}

static int check_drained(struct plx_error *error)
{
	const struct bdev_core *busy = NULL;

	plx_reactor_call_all(hurry_and_look, &busy);
	if (busy)
		return plx_fail(error, -EBUSY, "busy", NULL,
				"The bdev '%s' has not finished its I/O.", busy->name);
	return 0;
}

static void carry_stats(struct bdev_stats *stats, struct plx_record *all)
{
	static const char *const types[] = {
		"read", "write", "flush", "unmap", "write_zeroes", "compare", "compare_and_write"
	};
	_Static_assert(PLX_COUNT_OF(types) == PLX_IO_TYPE_COUNT, "each type of I/O has a key");

	for (size_t type = 0; type < PLX_IO_TYPE_COUNT; type++) {
		struct plx_record *record = plx_record_nest(all, types[type]);
		struct bdev_latency *latency = &stats->latencies[type];

		plx_record_carry(record, "untimed_ops", stats->counts[type].untimed_ops);
		plx_record_carry(record, "blocks", stats->counts[type].blocks);
		plx_latencies_carry(&latency->times, record);
		plx_record_carry(record, "min_ticks", latency->min_ticks);
		plx_record_carry(record, "max_ticks", latency->max_ticks);
		plx_record_carry(record, "untimed_before", latency->untimed_before);
	}
	struct plx_record *errors = plx_record_nest(all, "errors");
	for (int status = 0; status < BDEV_STATUS_COUNT; status++)
		plx_record_carry(errors, plx_io_status_name(status), stats->errors[status]);
	plx_record_carry(all, "busy_ticks", stats->busy_ticks);
	plx_record_carry(all, "throttled_ops", stats->throttled_ops);
	plx_record_carry(all, "throttled_ticks", stats->throttled_ticks);
}

static bool is_blank(const struct bdev_stats *stats)
{
	static const struct bdev_stats none;

	return !memcmp(stats, &none, sizeof(none));
}

/* Both daemons read the same clock, so ticks mean the same to them. */
static void carry_device(struct bdev_core *core, struct bdev_stats *stats,
			 struct bdev_histogram *histogram, struct plx_record *record)
{
	struct plx_record *spent = plx_record_nest(record, "spent_until");

	carry_stats(stats, record);
	if (plx_record_is_incoming(record) || !is_blank(&core->cleared_stats))
		carry_stats(&core->cleared_stats, plx_record_nest(record, "cleared"));
	for (int limit = 0; limit < BDEV_LIMIT_COUNT; limit++)
		plx_record_carry(spent, bdev_limit_names[limit], core->qos.spent_until[limit]);
	if (histogram)
		plx_record_carry_bytes(record, "buckets", histogram->buckets,
				       bdev_histogram_bucket_count(histogram) * sizeof(uint64_t));
	if (core->bdev->ops->carry)
		core->bdev->ops->carry(core->bdev, plx_record_nest(record, "driver"));
}

static int export_device(struct bdev_core *core, struct plx_record *all, struct plx_error *error)
{
	struct bdev_histogram *sum = core->histogram ? bdev_histogram_like(core->histogram) : NULL;
	struct bdev_stats stats = core->stats;

	if (core->histogram && !sum)
		return plx_fail_no_memory(error);
	if (sum)
		bdev_histogram_add(sum, core->histogram);
	plx_list_for_each(struct plx_bdev_channel, channel, &core->channels, link) {
		bdev_stats_add(&stats, &channel->stats);
		if (sum)
			bdev_histogram_add(sum, channel->histogram);
	}
	if (sum || core->bdev->ops->carry || !is_blank(&stats) || !is_blank(&core->cleared_stats)) {
		struct plx_record *record = plx_record_add(all, "device");

		plx_record_put_text(record, "name", core->name);
		carry_device(core, &stats, sum, record);
	}
	free(sum);
	return 0;
}

static int export_state(struct plx_record *all, struct plx_error *error)
{
	int result = check_unchanged(all, error);

	plx_list_for_each(struct bdev_core, core, &bdev_devices, link)
		result = result ?: export_device(core, all, error);
	return result;
}

static int import_state(struct plx_record *all, struct plx_error *error)
{
	plx_record_for_each(record, all, "device") {
		struct bdev_core *core =
			bdev_lookup_live(plx_record_get_text(record, "name"), error);

		if (!core)
			return error->code;
		carry_device(core, &core->stats, core->histogram, record);
	}
	return 0;
}

PLX_HANDOVER(bdev, .version = 1, .layer = PLX_HANDOVER_DISKS,
	     .plan = { NULL, check_settled, export_plan, import_plan },
	     .sessions.export_to = check_unchanged,
	     .state = { NULL, check_drained, export_state, import_state });
