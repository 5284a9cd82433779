/* A filter that holds reads and writes back for a while before it passes them on. */
#include <pollux/bdev_stack.h>

#include "rpc_schema.h"

enum { SLOW_ONE_IN = 100 };

struct channel {
	struct plx_bdev_layer_channel layer;
	struct plx_list delayed;
	unsigned counts[2]; /* of reads and of writes */
};

/* In the I/O's scratch space. */
struct delayed {
	struct plx_timer timer;
	struct plx_list link;
	struct channel *channel;
};
_Static_assert(sizeof(struct delayed) <= PLX_IO_SCRATCH_BYTES, "it fits the scratch space");

/* Reactors read it while a task may change it, so both do so atomically. */
static uint64_t *latency_of(struct rpc_bdev_delay_create *params, bool is_write, bool is_slow)
{
	if (is_write)
		return is_slow ? &params->p99_write_latency : &params->avg_write_latency;
	return is_slow ? &params->p99_read_latency : &params->avg_read_latency;
}

static struct plx_bdev_io *io_of(struct delayed *delayed)
{
	return plx_container_of(delayed, struct plx_bdev_io, scratch);
}

static void pass_on(struct plx_timer *timer)
{
	struct delayed *delayed = plx_container_of(timer, struct delayed, timer);
	enum plx_io_status status = plx_bdev_layer_forward(delayed->channel, io_of(delayed));

	if (status == PLX_IO_FULL) {
		plx_timer_start(timer, 0);
		return;
	}
	plx_list_remove(&delayed->link);
	if (status != PLX_IO_PENDING)
		plx_bdev_complete(io_of(delayed), status);
}

static uint64_t choose_delay_us(struct channel *channel, const struct plx_bdev_io *io)
{
	bool is_write = io->type == PLX_IO_WRITE || io->type == PLX_IO_COMPARE_AND_WRITE;

	if (!is_write && io->type != PLX_IO_READ && io->type != PLX_IO_COMPARE)
		return 0;
	bool is_slow = ++channel->counts[is_write] % SLOW_ONE_IN == 0;
	return __atomic_load_n(
		latency_of(plx_bdev_stack_params(channel->layer.layer->stack), is_write, is_slow),
		__ATOMIC_RELAXED);
}

static enum plx_io_status submit(void *context, struct plx_bdev_io *io)
{
	struct channel *channel = context;
	struct delayed *delayed = (struct delayed *)io->scratch;
	uint64_t delay_us = choose_delay_us(channel, io);

	if (!delay_us)
		return plx_bdev_layer_forward(channel, io);
	*delayed = (struct delayed){ .timer.fire = pass_on, .channel = channel };
	plx_list_append(&channel->delayed, &delayed->link);
	plx_timer_start(&delayed->timer, delay_us);
	return PLX_IO_PENDING;
}

static void abort_delayed(void *context, enum plx_io_status status)
{
	struct channel *channel = context;

	for (struct delayed *delayed;
	     (delayed = plx_list_pop(&channel->delayed, struct delayed, link));) {
		plx_timer_stop(&delayed->timer);
		plx_bdev_complete(io_of(delayed), status);
	}
}

static void init_channel(void *context)
{
	plx_list_init(&((struct channel *)context)->delayed);
}

static int build(struct plx_bdev_stack *stack, const struct plx_bdev_info *base, void *arg,
		 struct plx_error *error)
{
	const struct rpc_bdev_delay_create *params = arg;
	struct plx_bdev_layer_options layer = { .name = params->name,
						.product_name = "delay",
						.uuid = params->uuid,
						.num_blocks = base->num_blocks };

	return plx_bdev_stack_add(stack, &layer, error);
}

static void save(json_t *config, const void *params)
{
	rpc_bdev_delay_create_save(config, params);
}

static void describe(const struct plx_bdev_layer *layer, json_t *driver_specific)
{
	json_object_set_new(driver_specific, "delay",
			    rpc_bdev_delay_create_encode(plx_bdev_stack_params(layer->stack)));
}

static const struct plx_bdev_stack_type delay_type = {
	.name = "delay bdev",
	.build = build,
	.save = save,
	.describe = describe,
	.channel_bytes = sizeof(struct channel),
	.init_channel = init_channel,
	.submit = submit,
	.abort = abort_delayed,
};

json_t *rpc_bdev_delay_create(const struct rpc_bdev_delay_create *params, struct plx_error *error)
{
	if (plx_bdev_stack_create(&delay_type, params->name, params->base_bdev_name,
				  rpc_bdev_delay_create_copy(params), error))
		return NULL;
	return json_string(params->name);
}

json_t *rpc_bdev_delay_update_latency(const struct rpc_bdev_delay_update_latency *params,
				      struct plx_error *error)
{
	struct plx_bdev_stack *stack =
		plx_bdev_stack_find(&delay_type, params->delay_bdev_name, error);
	/* The values of latency_type are two for reads, then two for writes, the average first. */
	bool is_write = params->latency_type / 2, is_slow = params->latency_type % 2;

	if (!stack)
		return NULL;
	__atomic_store_n(latency_of(plx_bdev_stack_params(stack), is_write, is_slow),
			 params->latency_us, __ATOMIC_RELAXED);
	return json_true();
}

json_t *rpc_bdev_delay_delete(const struct rpc_bdev_delay_delete *params, struct plx_error *error)
{
	return plx_rpc_status(plx_bdev_stack_delete(&delay_type, params->name, error));
}
