/* Attaches the controllers, and makes a job for each namespace and core. */
#include "nvme_perf.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RECONNECT_DELAY_US = 250000, LEAST_QUEUE_SIZE = 256, MOST_QUEUE_SIZE = 65536 };

struct controller {
	struct plx_nvme_ctrlr *ctrlr;
	uint32_t only_ns;
	bool is_in_event;
	struct plx_list link;
};

/* What one job submits to. */
struct lane {
	struct controller *controller;
	struct plx_nvme_ns ns;
	struct plx_list link;
	unsigned qpair_count;
	struct plx_nvme_qpair *qpairs[];
};

struct request {
	struct plx_load_io io;
	struct plx_nvme_request nvme;
	struct plx_nvme_qpair *qpair;
	const struct plx_nvme_ns *ns;
	uint32_t blocks;
	uint16_t write_control;
};

struct search {
	const struct perf_trid *given;
	struct plx_nvme_options options;
	struct plx_error *error;
	int result;
};

static struct plx_list controllers = PLX_LIST_INIT(controllers), lanes = PLX_LIST_INIT(lanes),
		       jobs = PLX_LIST_INIT(jobs);
static bool is_finishing;

/* ---- I/O ---- */

static void request_done(struct plx_nvme_request *nvme, uint16_t status)
{
	plx_load_complete(&plx_container_of(nvme, struct request, nvme)->io, status);
}

static void prepare(void *context, struct plx_load_io *io, unsigned index, uint32_t blocks)
{
	struct request *request = plx_container_of(io, struct request, io);
	struct lane *lane = context;

	request->nvme.done = request_done;
	request->qpair = lane->qpairs[index % lane->qpair_count];
	request->ns = &lane->ns;
	request->blocks = blocks;
	request->write_control = plx_load_settings.spec.uses_fua ? PLX_NVME_RW_FUA : 0;
}

static bool offer(struct request *request)
{
	const struct plx_load_io *io = &request->io;

	switch (io->op) {
	case PLX_LOAD_READ:
		return plx_nvme_read(request->qpair, request->ns, &request->nvme, io->iov,
				     io->iov_count, io->offset_blocks, request->blocks, 0);
	case PLX_LOAD_WRITE:
		return plx_nvme_write(request->qpair, request->ns, &request->nvme, io->iov,
				      io->iov_count, io->offset_blocks, request->blocks,
				      request->write_control);
	case PLX_LOAD_FLUSH:
		return plx_nvme_flush(request->qpair, request->ns, &request->nvme);
	case PLX_LOAD_UNMAP:
		return plx_nvme_unmap(request->qpair, request->ns, &request->nvme,
				      io->offset_blocks, request->blocks);
	default:
		return plx_nvme_write_zeroes(request->qpair, request->ns, &request->nvme,
					     io->offset_blocks, request->blocks,
					     request->write_control);
	}
}

static uint32_t submit(struct plx_load_io *io)
{
	return offer(plx_container_of(io, struct request, io)) ? PLX_LOAD_PENDING
							       : PLX_NVME_PATH_DOWN;
}

static const char *status_text(uint32_t status)
{
	return plx_nvme_status_text((uint16_t)status);
}

static int reset(void *context, struct plx_error *error)
{
	return plx_nvme_reset(((struct lane *)context)->controller->ctrlr, error);
}

static const struct plx_load_ops ops = { sizeof(struct request), prepare, submit, status_text,
					 reset };

/* ---- Controllers ---- */

static void handle_event(void *arg, enum plx_nvme_event event)
{
	struct controller *controller = arg;
	struct plx_error error;

	if (event == PLX_NVME_WAS_REMOVED)
		plx_load_abandon(&jobs, controller);
	if (event != PLX_NVME_WENT_DOWN || !plx_load_settings.log_each_error)
		return;
	controller->is_in_event = true;
	while (!is_finishing && plx_nvme_reset(controller->ctrlr, &error))
		plx_task_sleep(RECONNECT_DELAY_US);
	controller->is_in_event = false;
}

static void attach(void *arg, const struct plx_nvme_trid *trid)
{
	struct search *search = arg;

	if (search->result)
		return;
	struct controller *controller = calloc(1, sizeof(*controller));
	if (!controller) {
		search->result = plx_fail_no_memory(search->error);
		return;
	}
	struct plx_nvme_options options = search->options;
	options.event = handle_event;
	options.arg = controller;
	controller->only_ns = search->given->extras.ns;
	search->result = plx_nvme_attach(trid, &options, &controller->ctrlr, search->error);
	if (search->result)
		free(controller);
	else
		plx_list_append(&controllers, &controller->link);
}

static int attach_all(const struct perf_trid *given, struct plx_error *error)
{
	struct search search = { given, perf_settings.options, error };
	struct plx_nvme_options *options = &search.options;
	uint32_t depth = plx_load_settings.spec.depth / perf_settings.qpair_count + 1;

	if (!options->io_queue_size)
		options->io_queue_size =
			plx_min(plx_max(depth + 1, LEAST_QUEUE_SIZE), MOST_QUEUE_SIZE);
	if (given->extras.hostnqn[0])
		memcpy(options->hostnqn, given->extras.hostnqn, sizeof(options->hostnqn));
	memcpy(options->hostaddr, given->extras.hostaddr, sizeof(options->hostaddr));
	memcpy(options->hostsvcid, given->extras.hostsvcid, sizeof(options->hostsvcid));
	return plx_nvme_probe(&given->trid, options, attach, &search, error) ?: search.result;
}

static bool is_out_of_event(void *controller)
{
	return !((struct controller *)controller)->is_in_event;
}

static void detach_all(void)
{
	is_finishing = true;
	plx_list_for_each(struct controller, controller, &controllers, link) {
		if (controller->is_in_event)
			plx_nvme_cancel(controller->ctrlr);
		plx_task_wait_until(is_out_of_event, controller, PLX_WAIT_FOREVER);
	}
	for (struct lane *lane; (lane = plx_list_pop(&lanes, struct lane, link)); free(lane)) {
		while (lane->qpair_count)
			plx_nvme_qpair_close(lane->qpairs[--lane->qpair_count]);
	}
	for (struct controller *each; (each = plx_list_pop(&controllers, struct controller, link));
	     free(each))
		plx_nvme_detach(each->ctrlr);
}

/* ---- Jobs ---- */

/* The wanted namespaces of all the controllers, numbered from 0. */
static const struct plx_nvme_ns *namespace_at(size_t number, struct controller **owner)
{
	plx_list_for_each(struct controller, controller, &controllers, link) {
		const struct plx_nvme_ns *ns;

		*owner = controller;
		for (size_t i = 0; (ns = plx_nvme_ns_at(controller->ctrlr, i)); i++) {
			if ((!controller->only_ns || ns->id == controller->only_ns) && !number--)
				return ns;
		}
	}
	return NULL;
}

/* Several paths to one namespace have to share it out as well. */
static bool is_same_namespace(const struct lane *a, const struct lane *b)
{
	const struct plx_nvme_info *one = plx_nvme_info(a->controller->ctrlr),
				   *other = plx_nvme_info(b->controller->ctrlr);

	return a->ns.id == b->ns.id && !strcmp(one->serial, other->serial) &&
	       !strcmp(one->trid.subnqn, other->trid.subnqn);
}

static void name_lane(const struct lane *lane, char *name, size_t room)
{
	const struct plx_nvme_trid *trid = &plx_nvme_info(lane->controller->ctrlr)->trid;
	const char *type = plx_nvme_trtype_name(trid->trtype);

	if (trid->trsvcid[0])
		snprintf(name, room, "%s (addr:%s subnqn:%s) NSID %u", type, trid->traddr,
			 trid->subnqn, lane->ns.id);
	else
		snprintf(name, room, "%s (%s) NSID %u", type, trid->traddr, lane->ns.id);
}

static int add_job(struct lane *lane, struct plx_reactor *reactor, struct plx_error *error)
{
	enum plx_load_op op = plx_load_settings.spec.pattern->op;
	char name[PLX_NVME_TRID_TEXT_BYTES];
	struct plx_load_target target = { .name = name,
					  .device = lane->controller,
					  .reactor = reactor,
					  .block_size = lane->ns.block_size,
					  .num_blocks = lane->ns.num_blocks,
					  .ops = &ops,
					  .context = lane };

	name_lane(lane, name, sizeof(name));
	if ((op == PLX_LOAD_UNMAP && !lane->ns.max_unmap_blocks) ||
	    (op == PLX_LOAD_ZERO && !lane->ns.max_zeroes_blocks))
		return plx_fail(error, -ENOTSUP, "not_supported", "io-pattern",
				"%s does not support %s.", name,
				plx_load_settings.spec.pattern->name);
	plx_list_for_each(struct lane, other, &lanes, link) {
		if (other == lane)
			target.part = target.part_count;
		target.part_count += is_same_namespace(lane, other);
	}
	for (; lane->qpair_count < perf_settings.qpair_count; lane->qpair_count++) {
		int result = plx_nvme_qpair_open(lane->controller->ctrlr, reactor,
						 &lane->qpairs[lane->qpair_count], error);
		if (result)
			return result;
	}
	return plx_load_add_job(&jobs, &plx_load_settings.spec, &target, error);
}

/* Namespaces and cores are paired in turn, until each of both has a job. */
static int add_jobs(struct plx_error *error)
{
	struct controller *controller;
	size_t count = 0, number = 0;

	while (namespace_at(count, &controller))
		count++;
	if (!count)
		return plx_fail(error, -ENODEV, "not_found", "transport", "%s",
				plx_list_is_empty(&controllers)
					? "No controller was found. Name one with -r, or bind a "
					  "drive with scripts/setup.sh."
					: "No such namespace was found.");
	for (size_t i = 0; i < plx_max(count, plx_reactor_count()); i++) {
		struct lane *lane =
			calloc(1, sizeof(*lane) + perf_settings.qpair_count * sizeof(void *));

		if (!lane)
			return plx_fail_no_memory(error);
		lane->ns = *namespace_at(i % count, &lane->controller);
		plx_list_append(&lanes, &lane->link);
	}
	plx_list_for_each(struct lane, lane, &lanes, link) {
		int result = add_job(lane, plx_reactor_at(number++ % plx_reactor_count()), error);

		if (result)
			return result;
	}
	return 0;
}

int perf_run(struct plx_error *error)
{
	int result = 0;

	for (unsigned i = 0; i < perf_settings.trid_count && !result; i++)
		result = attach_all(&perf_settings.trids[i], error);
	result = result ?: add_jobs(error) ?: plx_load_run(&jobs, NULL, error);
	plx_load_free_jobs(&jobs);
	detach_all();
	return result;
}
