/*
 * Latency histograms. Range 0 counts single ticks below 2^granularity. Range N covers the Nth
 * doubling after that, in 2^granularity equal buckets.
 */
#include "internal.h"
#include "rpc_schema.h"

#include <errno.h>
#include <stdlib.h>

static unsigned range_of(unsigned granularity, uint64_t ticks)
{
	return ticks >> granularity ? 64 - __builtin_clzl(ticks >> granularity) : 0;
}

size_t bdev_histogram_bucket_count(const struct bdev_histogram *histogram)
{
	return (size_t)(histogram->max_range - histogram->min_range + 1) << histogram->granularity;
}

struct bdev_histogram *bdev_histogram_like(const struct bdev_histogram *model)
{
	struct bdev_histogram *histogram = calloc(
		1, sizeof(*model) + bdev_histogram_bucket_count(model) * sizeof(model->buckets[0]));

	if (histogram)
		*histogram = *model;
	return histogram;
}

void bdev_histogram_record(struct bdev_histogram *histogram, enum plx_io_type type, uint64_t ticks)
{
	unsigned granularity = histogram->granularity, range = range_of(granularity, ticks);
	size_t bucket = 0;

	if (!(histogram->types & PLX_IO_BIT(type)))
		return;
	if (range > histogram->max_range)
		bucket = bdev_histogram_bucket_count(histogram) - 1;
	else if (range >= histogram->min_range)
		bucket = (size_t)(range - histogram->min_range) << granularity |
			 (ticks >> (range ? range - 1 : 0) & ((1U << granularity) - 1));
	histogram->buckets[bucket]++;
}

void bdev_histogram_add(struct bdev_histogram *sum, const struct bdev_histogram *histogram)
{
	for (size_t i = 0; i < bdev_histogram_bucket_count(sum); i++)
		sum->buckets[i] += histogram->buckets[i];
}

struct visit {
	struct plx_bdev_channel *channel;
	struct bdev_histogram *histogram;
};

static void exchange(void *arg)
{
	struct visit *visit = arg;
	struct bdev_histogram *old = visit->channel->histogram;

	visit->channel->histogram = visit->histogram;
	visit->histogram = old;
	bdev_choose_path(visit->channel);
}

bool bdev_histogram_install(struct bdev_core *core, const struct bdev_histogram *model)
{
	free(core->histogram);
	core->histogram = model ? bdev_histogram_like(model) : NULL;
	bool is_whole = !model || core->histogram;

	plx_list_for_each(struct plx_bdev_channel, channel, &core->channels, link) {
		struct visit visit = { channel, model ? bdev_histogram_like(model) : NULL };

		is_whole &= !model || visit.histogram;
		plx_reactor_call(channel->reactor, exchange, &visit);
		free(visit.histogram);
	}
	return is_whole;
}

static uint64_t ticks_from_ns(uint64_t ns)
{
	return plx_ticks_from_us(ns) / 1000;
}

json_t *rpc_bdev_enable_histogram(const struct rpc_bdev_enable_histogram *params,
				  struct plx_error *error)
{
	/* The values of `opc` are in the order of enum plx_io_type. */
	struct bdev_histogram model = {
		.types = params->has.opc ? PLX_IO_BIT(params->opc) : BDEV_EVERY_TYPE,
		.granularity = params->granularity,
		.min_range = range_of(params->granularity, ticks_from_ns(params->min_nsec)),
		.max_range = range_of(params->granularity, ticks_from_ns(params->max_nsec)),
	};
	struct bdev_core *core = bdev_lookup_live(params->name, error);

	if (!core)
		return NULL;
	if (params->min_nsec >= params->max_nsec)
		return plx_rpc_fail(error, -EINVAL, "out_of_range", "min_nsec",
				    "min_nsec must be less than max_nsec.");
	if (bdev_histogram_install(core, params->enable ? &model : NULL))
		return json_true();
	bdev_histogram_install(core, NULL);
	return plx_rpc_status(plx_fail_no_memory(error));
}

static json_t *base64(const uint8_t *data, size_t bytes)
{
	static const char digits[] =
		"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=";
	char *text = malloc(bytes / 3 * 4 + 4);
	size_t length = 0;

	if (!text)
		return NULL;
	for (size_t at = 0; at < bytes; at += 3) {
		size_t taken = plx_min(bytes - at, 3);
		uint32_t group = 0;

		for (size_t i = 0; i < taken; i++)
			group |= (uint32_t)data[at + i] << (16 - 8 * i);
		for (size_t i = 0; i < 4; i++)
			text[length++] = digits[i <= taken ? group >> (18 - 6 * i) & 63 : 64];
	}
	json_t *string = json_stringn_nocheck(text, length);
	free(text);
	return string;
}

static void collect(void *arg)
{
	struct visit *visit = arg;

	bdev_histogram_add(visit->histogram, visit->channel->histogram);
}

json_t *rpc_bdev_get_histogram(const struct rpc_bdev_get_histogram *params, struct plx_error *error)
{
	struct bdev_core *core = bdev_lookup_live(params->name, error);

	if (!core)
		return NULL;
	if (!core->histogram)
		return plx_rpc_fail(error, -EFAULT, "histogram_disabled", "name",
				    "The bdev '%s' has no histogram. Call bdev_enable_histogram.",
				    core->name);
	struct bdev_histogram *sum = bdev_histogram_like(core->histogram);
	if (!sum)
		return plx_rpc_status(plx_fail_no_memory(error));
	bdev_histogram_add(sum, core->histogram);
	plx_list_for_each(struct plx_bdev_channel, channel, &core->channels, link)
		plx_reactor_call(channel->reactor, collect, &(struct visit){ channel, sum });

	json_t *result =
		json_pack("{so si si si so}", "histogram",
			  base64((const uint8_t *)sum->buckets,
				 bdev_histogram_bucket_count(sum) * sizeof(sum->buckets[0])),
			  "granularity", sum->granularity, "min_range", sum->min_range, "max_range",
			  sum->max_range, "tsc_rate", plx_json_u64(plx_ticks_per_second()));
	free(sum);
	return result ? result : plx_rpc_status(plx_fail_no_memory(error));
}
