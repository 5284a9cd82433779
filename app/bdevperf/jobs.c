/* Opens the bdevs, and makes their jobs. */
#include "bdevperf.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

/* What one job submits to. */
struct lane {
	struct plx_bdev_handle *handle;
	struct plx_bdev_channel *channel;
	bool uses_fua;
	struct plx_list link;
};

struct request {
	struct plx_load_io io;
	struct plx_bdev_channel *channel;
	uint8_t flags[PLX_LOAD_ZERO + 1]; /* for each operation */
	struct plx_bdev_io bdev;
};

static struct plx_list lanes = PLX_LIST_INIT(lanes), jobs = PLX_LIST_INIT(jobs);
static unsigned next_reactor;

/* ---- I/O ---- */

_Static_assert((int)PLX_LOAD_READ == PLX_IO_READ && (int)PLX_LOAD_WRITE == PLX_IO_WRITE &&
		       (int)PLX_LOAD_FLUSH == PLX_IO_FLUSH && (int)PLX_LOAD_UNMAP == PLX_IO_UNMAP &&
		       (int)PLX_LOAD_ZERO == PLX_IO_WRITE_ZEROES,
	       "an operation is used as an I/O type");

static void request_done(struct plx_bdev_io *io, enum plx_io_status status)
{
	plx_load_complete(&plx_container_of(io, struct request, bdev)->io, status);
}

static void prepare(void *context, struct plx_load_io *io, unsigned index, uint32_t blocks)
{
	struct request *request = plx_container_of(io, struct request, io);
	const struct lane *lane = context;

	request->channel = lane->channel;
	request->flags[PLX_LOAD_READ] = PLX_IO_OWN_BUFFER;
	request->flags[PLX_LOAD_WRITE] = lane->uses_fua ? PLX_IO_FUA : 0;
	request->flags[PLX_LOAD_ZERO] = request->flags[PLX_LOAD_WRITE];
	request->bdev = (struct plx_bdev_io){ .iov = io->iov,
					      .iov_count = io->iov_count,
					      .num_blocks = blocks,
					      .done = request_done };
}

static uint32_t submit(struct plx_load_io *io)
{
	struct request *request = plx_container_of(io, struct request, io);

	request->bdev.type = io->op;
	request->bdev.flags = request->flags[io->op];
	request->bdev.offset_blocks = io->offset_blocks;
	enum plx_io_status status = plx_bdev_submit(request->channel, &request->bdev);
	return status == PLX_IO_PENDING ? PLX_LOAD_PENDING : status;
}

static const char *status_text(uint32_t status)
{
	return plx_io_status_name(status);
}

static int reset(void *context, struct plx_error *error)
{
	return plx_bdev_reset(((struct lane *)context)->handle, error);
}

static const struct plx_load_ops ops = { sizeof(struct request), prepare, submit, status_text,
					 reset };

/* ---- Jobs ---- */

static void handle_event(void *arg, enum plx_bdev_event event)
{
	if (event == PLX_BDEV_REMOVED)
		plx_load_abandon(&jobs, plx_bdev_info(((struct lane *)arg)->handle));
}

static int add_job(const struct perf_plan *plan, struct plx_load_target *target,
		   struct plx_error *error)
{
	struct lane *lane = calloc(1, sizeof(*lane));

	if (!lane)
		return plx_fail_no_memory(error);
	struct plx_bdev_user user = { "bdevperf",
				      plx_load_spec_writes(&plan->spec) ? PLX_BDEV_WRITE
									: PLX_BDEV_READ,
				      handle_event, lane };
	lane->uses_fua = plan->spec.uses_fua;
	plx_list_append(&lanes, &lane->link);
	int result = plx_bdev_open(plan->bdev_name, &user, &lane->handle, error)
			     ?: plx_bdev_channel_open(lane->handle, target->reactor, &lane->channel,
						      error);
	if (result)
		return result;
	const struct plx_bdev_info *info = plx_bdev_info(lane->handle);
	if (plan->offset_blocks >= info->num_blocks ||
	    plan->num_blocks > info->num_blocks - plan->offset_blocks)
		return plx_fail(error, -EINVAL, "out_of_range", "job-file",
				"The offset and length pass the end of %s, at block %" PRIu64 ".",
				info->name, info->num_blocks);
	target->name = info->name;
	target->device = info;
	target->block_size = info->block_size;
	target->first_block = plan->offset_blocks;
	target->num_blocks = plan->num_blocks ?: info->num_blocks - plan->offset_blocks;
	target->context = lane;
	return plx_load_add_job(&jobs, &plan->spec, target, error);
}

int perf_add_plan(const struct perf_plan *plan, struct plx_error *error)
{
	const struct plx_cpuset *cores =
		plx_cpuset_count(&plan->cores) ? &plan->cores : plx_reactor_cores();
	struct plx_load_target target = {
		.part_count = perf_settings.uses_every_core ? plx_cpuset_count(cores) : 1,
		.ops = &ops,
	};
	int result = plx_load_spec_check(&plan->spec, error);

	if (!result && !plx_cpuset_is_within(cores, plx_reactor_cores()))
		return plx_fail(error, -EINVAL, "bad_value", "job-file",
				"A job's cpumask has a core that -m lacks.");
	for (; !result && target.part < target.part_count; target.part++) {
		do
			target.reactor = plx_reactor_at(next_reactor++ % plx_reactor_count());
		while (!plx_cpuset_has(cores, plx_reactor_core(target.reactor)));
		result = add_job(plan, &target, error);
	}
	return result;
}

static int add_from_flags(const char *name, struct plx_error *error)
{
	return perf_add_plan(&(struct perf_plan){ name, plx_load_settings.spec }, error);
}

static void list_name(const struct plx_bdev_info *info, void *names)
{
	json_array_append_new(names, json_string_nocheck(info->name));
}

static bool is_claimed(const char *name)
{
	const struct plx_bdev_user user = { "bdevperf", PLX_BDEV_WRITE };
	struct plx_bdev_handle *handle;
	struct plx_error error;
	int result = plx_bdev_open(name, &user, &handle, &error);

	if (!result)
		plx_bdev_close(handle);
	return result == -EPERM;
}

static int add_every_bdev(struct plx_error *error)
{
	json_t *names = json_array();
	int result = 0;

	plx_bdev_for_each(list_name, names);
	for (size_t i = 0; i < json_array_size(names) && !result; i++) {
		const char *name = json_string_value(json_array_get(names, i));

		if (!is_claimed(name))
			result = add_from_flags(name, error);
	}
	json_decref(names);
	return result;
}

int perf_run(json_t **results, struct plx_error *error)
{
	next_reactor = 0;
	int result = perf_settings.job_file    ? perf_add_job_file(perf_settings.job_file, error)
		     : perf_settings.bdev_name ? add_from_flags(perf_settings.bdev_name, error)
					       : add_every_bdev(error);

	if (!result && plx_list_is_empty(&jobs))
		result = plx_fail(error, -ENODEV, "not_found", NULL,
				  "There is no bdev to test. Give a configuration with --json.");
	result = result ?: plx_load_run(&jobs, results, error);
	plx_load_free_jobs(&jobs);
	for (struct lane *lane; (lane = plx_list_pop(&lanes, struct lane, link)); free(lane)) {
		if (lane->channel)
			plx_bdev_channel_close(lane->channel);
		if (lane->handle)
			plx_bdev_close(lane->handle);
	}
	return result;
}
