/* What each VM has done. A controller stands for its VM, and counts on across its sessions. */
#include "internal.h"

#include <pollux/bdev.h>
#include <pollux/metrics_probe.h>

PLX_METER_METRICS(vm);
PLX_GAUGE(vm_sessions, "Front ends that are connected to the controller.");
PLX_GAUGE(vm_queues, "Their started queues.");

static __attribute__((cold)) void record_slow(const struct plx_vhost_queue *queue,
					      const struct plx_outcome *outcome,
					      const struct plx_bdev_io *io)
{
	const struct plx_vhost_controller *controller = queue->session->controller;
	struct plx_slow_details details = { .protocol = controller->type->name,
					    .client = controller->name,
					    .queue = queue->index };

	if (io) {
		details.bdev = plx_bdev_channel_name(io->channel);
		details.offset_blocks = io->offset_blocks;
		details.num_blocks = io->num_blocks;
	}
	plx_slow_record(outcome, &details);
}

void plx_vhost_account(const struct plx_vhost_request *request, struct plx_outcome *outcome,
		       uint64_t arrived_ticks, const struct plx_bdev_io *io)
{
	uint64_t qos_ticks = io ? plx_bdev_io_qos_ticks(io, arrived_ticks, plx_now()) : 0;

	PLX_PROBE(vhost_answered, request, outcome->status);
	outcome->stage_ticks[PLX_STAGE_QOS] = qos_ticks;
	outcome->stage_ticks[PLX_STAGE_DEVICE] = plx_now() - arrived_ticks - qos_ticks;
	if (plx_unlikely(plx_meter_time(&request->queue->meter, outcome)))
		record_slow(request->queue, outcome, io);
}

static void collect_controller(struct plx_scrape *scrape, struct vhost_controller *controller)
{
	const struct plx_vhost_type *type = controller->public.type;
	struct plx_meter total = controller->retired;
	struct plx_labels labels;
	uint64_t queues = type->add_meters ? type->add_meters(&controller->public, &total) : 0;
	uint64_t sessions = type->count_sessions ? type->count_sessions(&controller->public, false)
						 : controller->session_count;

	plx_list_for_each(struct plx_vhost_queue, queue, &controller->public.queues, link) {
		plx_meter_add(&total, &queue->meter);
		queues++;
	}
	labels.bytes = 0;
	plx_labels_add(&labels, "vm", controller->public.name);
	plx_labels_add(&labels, "type", type->name);
	plx_scrape_add_meter(scrape, &vm_metrics, &labels, &total);
	plx_scrape_add(scrape, &vm_sessions, &labels, sessions);
	plx_scrape_add(scrape, &vm_queues, &labels, queues);
}

static void collect_controllers(struct plx_scrape *scrape)
{
	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link)
		collect_controller(scrape, controller);
}

PLX_COLLECTOR(collect_controllers);
