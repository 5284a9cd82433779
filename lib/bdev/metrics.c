/* Metrics of block devices. */
#include "internal.h"

#include <pollux/metrics_meter.h>

_Static_assert((int)PLX_IO_READ == PLX_OP_READ && (int)PLX_IO_WRITE == PLX_OP_WRITE &&
		       (int)PLX_IO_FLUSH == PLX_OP_FLUSH,
	       "plx_io_op() relies on this");

PLX_GAUGE(bdev_info, "Always 1; the labels describe the device.");
PLX_GAUGE(bdev_size_bytes, "The device's size.");
PLX_COUNTER(bdev_requests_total, "I/O that succeeded.");
PLX_COUNTER(bdev_bytes_total, "Bytes that it moved.");
PLX_COUNTER(bdev_errors_total, "I/O that failed.");
PLX_HISTOGRAM(bdev_latency_seconds, "From submission to completion, with any wait for QoS.");
PLX_GAUGE(bdev_in_flight, "I/O that has been submitted and has not completed.");
PLX_COUNTER(bdev_qos_delayed_total, "I/O that a rate limit held back.");
PLX_COUNTER(bdev_qos_delay_seconds_total, "How long it was held, in all.");

struct totals {
	struct plx_latencies latencies[PLX_OP_COUNT];
	uint64_t blocks[PLX_OP_COUNT];
	uint64_t errors[BDEV_STATUS_COUNT];
	uint64_t throttled_ops, throttled_ticks, in_flight;
};

static void add_stats(struct totals *totals, const struct bdev_stats *stats)
{
	for (int type = 0; type < PLX_IO_TYPE_COUNT; type++) {
		enum plx_op op = plx_io_op(type);

		totals->blocks[op] += plx_peek(&stats->counts[type].blocks);
		totals->latencies[op].buckets[0] += plx_peek(&stats->counts[type].untimed_ops);
		plx_latencies_add(&totals->latencies[op], &stats->latencies[type].times);
	}
	for (int status = 0; status < BDEV_STATUS_COUNT; status++)
		totals->errors[status] += plx_peek(&stats->errors[status]);
	totals->throttled_ops += plx_peek(&stats->throttled_ops);
	totals->throttled_ticks += plx_peek(&stats->throttled_ticks);
}

static void add_device(struct totals *totals, const struct bdev_core *core)
{
	add_stats(totals, &core->cleared_stats);
	add_stats(totals, &core->stats);
	plx_list_for_each(struct plx_bdev_channel, channel, &core->channels, link) {
		add_stats(totals, &channel->stats);
		totals->in_flight += plx_peek32(&channel->in_flight);
	}
}

static void write_ops(struct plx_scrape *scrape, struct plx_labels *labels,
		      const struct totals *totals, uint32_t block_size)
{
	size_t name_bytes = labels->bytes;

	for (enum plx_op op = 0; op < PLX_OP_COUNT; op++) {
		plx_labels_add(labels, "op", plx_op_name(op));
		plx_scrape_add(scrape, &bdev_requests_total, labels,
			       plx_latencies_count(&totals->latencies[op]));
		if (op == PLX_OP_READ || op == PLX_OP_WRITE)
			plx_scrape_add(scrape, &bdev_bytes_total, labels,
				       totals->blocks[op] * block_size);
		plx_scrape_add_latencies(scrape, &bdev_latency_seconds, labels,
					 &totals->latencies[op]);
		labels->bytes = name_bytes;
	}
}

/* Those of a failing medium are there from the start: Prometheus sees no rise in a new series. */
static void write_errors(struct plx_scrape *scrape, struct plx_labels *labels,
			 const struct totals *totals)
{
	size_t name_bytes = labels->bytes;

	for (int status = 0; status < BDEV_STATUS_COUNT; status++) {
		if (!totals->errors[status] && status != PLX_IO_FAILED &&
		    status != PLX_IO_NVME_ERROR && status != PLX_IO_NO_SPACE)
			continue;
		plx_labels_add(labels, "status", plx_io_status_name(status));
		plx_scrape_add(scrape, &bdev_errors_total, labels, totals->errors[status]);
		labels->bytes = name_bytes;
	}
}

static void collect_device(struct plx_scrape *scrape, const struct bdev_core *core)
{
	const struct plx_bdev_info *info = &core->bdev->info;
	struct totals totals = { 0 };
	struct plx_labels labels;

	add_device(&totals, core);
	labels.bytes = 0;
	plx_labels_add(&labels, "bdev", core->name);
	write_ops(scrape, &labels, &totals, info->block_size);
	write_errors(scrape, &labels, &totals);
	plx_scrape_add(scrape, &bdev_in_flight, &labels, totals.in_flight);
	plx_scrape_add(scrape, &bdev_qos_delayed_total, &labels, totals.throttled_ops);
	plx_scrape_add_seconds(scrape, &bdev_qos_delay_seconds_total, &labels,
			       totals.throttled_ticks);
	plx_scrape_add(scrape, &bdev_size_bytes, &labels, info->num_blocks * info->block_size);
	plx_labels_add(&labels, "product", info->product_name);
	plx_labels_add(&labels, "uuid", core->uuid);
	plx_scrape_add(scrape, &bdev_info, &labels, 1);
}

static void collect_devices(struct plx_scrape *scrape)
{
	plx_list_for_each(struct bdev_core, core, &bdev_devices, link)
		collect_device(scrape, core);
}

PLX_COLLECTOR(collect_devices);
