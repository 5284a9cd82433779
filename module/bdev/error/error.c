/* A filter that fails, holds or corrupts I/O on request. */
#include <pollux/bdev_stack.h>

#include "rpc_schema.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define IO_TYPE(name) RPC_BDEV_ERROR_INJECT_ERROR_IO_TYPE_##name
#define ERROR_TYPE(name) RPC_BDEV_ERROR_INJECT_ERROR_ERROR_TYPE_##name
#define NAME_PREFIX "EE_"

struct rule {
	_Atomic uint32_t remaining; /* the rest changes only while this is 0 on every reactor */
	struct rpc_bdev_error_inject_error asked;
};

struct disk {
	char name[PLX_BDEV_MAX_NAME_BYTES + 1];
	struct plx_uuid uuid;
	struct rule rules[IO_TYPE(ALL)];
};

struct channel {
	struct plx_bdev_layer_channel layer;
	struct plx_list held;
	struct plx_timer retry;
	uint64_t forwarded_count;
};

/* In the I/O's scratch space. */
struct state {
	struct plx_list link;
	uint64_t corrupt_offset;
	uint8_t corrupt_bits;
	struct forgery *forgery;
};

/* A write with one byte replaced, since the writer's own memory is not ours to change. */
struct forgery {
	struct plx_bdev_io io;
	struct plx_bdev_io *original;
	uint8_t byte;
	struct iovec iov[];
};

static struct state *state_of(struct plx_bdev_io *io)
{
	return (struct state *)io->scratch;
}

static struct rule *rule_for(struct channel *channel, const struct plx_bdev_io *io)
{
	static const uint8_t kinds[PLX_IO_TYPE_COUNT] = {
		[PLX_IO_READ] = IO_TYPE(READ),
		[PLX_IO_COMPARE] = IO_TYPE(READ),
		[PLX_IO_WRITE] = IO_TYPE(WRITE),
		[PLX_IO_WRITE_ZEROES] = IO_TYPE(WRITE),
		[PLX_IO_FLUSH] = IO_TYPE(FLUSH),
		[PLX_IO_UNMAP] = IO_TYPE(UNMAP),
		[PLX_IO_COMPARE_AND_WRITE] = IO_TYPE(WRITE),
	};
	struct disk *disk = plx_bdev_stack_params(channel->layer.layer->stack);

	return &disk->rules[kinds[io->type]];
}

static bool has_byte(const struct plx_bdev_io *io, uint64_t offset)
{
	return PLX_IO_READ_WRITE & PLX_IO_BIT(io->type) &&
	       offset < plx_iov_bytes(io->iov, io->iov_count);
}

static bool strikes(struct rule *rule, const struct channel *channel, const struct plx_bdev_io *io)
{
	/* Pairs with the store in rpc_bdev_error_inject_error(). */
	uint32_t remaining = atomic_load_explicit(&rule->remaining, memory_order_acquire);

	if (!remaining || channel->forwarded_count < rule->asked.queue_depth)
		return false;
	if (rule->asked.error_type == ERROR_TYPE(CORRUPT_DATA) &&
	    !has_byte(io, rule->asked.corrupt_offset))
		return false;
	while (remaining &&
	       !atomic_compare_exchange_weak(&rule->remaining, &remaining, remaining - 1))
		;
	return remaining;
}

static uint8_t corrupted_byte(struct plx_bdev_io *io)
{
	uint8_t byte = 0;

	plx_iov_gather(&byte, io->iov, io->iov_count, state_of(io)->corrupt_offset, 1);
	return byte ^ state_of(io)->corrupt_bits;
}

/* Returns what to send to the base in its place, or NULL for want of memory. */
static struct plx_bdev_io *forge(struct plx_bdev_io *io)
{
	size_t offset = state_of(io)->corrupt_offset, room = io->iov_count + 2;
	struct forgery *forgery = malloc(sizeof(*forgery) + room * sizeof(struct iovec));

	if (!forgery)
		return NULL;
	size_t count = plx_iov_slice(forgery->iov, room, io->iov, io->iov_count, 0, offset);
	forgery->iov[count++] = (struct iovec){ &forgery->byte, 1 };
	count += plx_iov_slice(&forgery->iov[count], room - count, io->iov, io->iov_count,
			       offset + 1, SIZE_MAX);
	forgery->byte = corrupted_byte(io);
	forgery->original = io;
	forgery->io = *io;
	forgery->io.iov = forgery->iov;
	forgery->io.iov_count = count;
	state_of(&forgery->io)->forgery = forgery;
	return &forgery->io;
}

/* Tidies up after what was sent to the base, and returns the caller's own I/O. */
static struct plx_bdev_io *conclude(struct plx_bdev_io *sent, enum plx_io_status status)
{
	struct state *state = state_of(sent);

	if (state->forgery) {
		struct plx_bdev_io *original = state->forgery->original;

		original->nvme_status = sent->nvme_status;
		free(state->forgery);
		return original;
	}
	if (state->corrupt_bits && status == PLX_IO_OK)
		plx_iov_scatter(sent->iov, sent->iov_count, state->corrupt_offset,
				&(uint8_t){ corrupted_byte(sent) }, 1);
	return sent;
}

static void forwarded(void *context, struct plx_bdev_io *sent, enum plx_io_status status)
{
	((struct channel *)context)->forwarded_count--;
	plx_bdev_complete(conclude(sent, status), status);
}

static enum plx_io_status forward(struct channel *channel, struct plx_bdev_io *io)
{
	struct plx_bdev_io *sent =
		io->type == PLX_IO_WRITE && state_of(io)->corrupt_bits ? forge(io) : io;

	if (!sent)
		return PLX_IO_FAILED;
	enum plx_io_status status = plx_bdev_layer_forward(channel, sent);
	if (status == PLX_IO_PENDING)
		channel->forwarded_count++;
	else
		conclude(sent, status);
	return status;
}

static enum plx_io_status submit(void *context, struct plx_bdev_io *io)
{
	struct channel *channel = context;
	struct rule *rule = rule_for(channel, io);
	struct state *state = state_of(io);

	*state = (struct state){ 0 };
	if (!strikes(rule, channel, io))
		return forward(channel, io);
	switch (rule->asked.error_type) {
	case ERROR_TYPE(PENDING):
		plx_list_append(&channel->held, &state->link);
		return PLX_IO_PENDING;
	case ERROR_TYPE(CORRUPT_DATA):
		state->corrupt_offset = rule->asked.corrupt_offset;
		state->corrupt_bits = rule->asked.corrupt_value;
		return forward(channel, io);
	case ERROR_TYPE(NOMEM):
		plx_timer_start(&channel->retry, 0);
		return PLX_IO_FULL;
	case ERROR_TYPE(NVME_FAILURE):
		io->nvme_status = rule->asked.nvme_sct << 8 | rule->asked.nvme_sc;
		return PLX_IO_NVME_ERROR;
	default:
		return PLX_IO_FAILED;
	}
}

static void abort_held(void *context, enum plx_io_status status)
{
	struct channel *channel = context;

	plx_timer_stop(&channel->retry);
	for (struct state *state; (state = plx_list_pop(&channel->held, struct state, link));)
		plx_bdev_complete(plx_container_of(state, struct plx_bdev_io, scratch), status);
}

static void retry(struct plx_timer *timer)
{
	plx_bdev_channel_wake(plx_container_of(timer, struct channel, retry)->layer.own);
}

static void init_channel(void *context)
{
	struct channel *channel = context;

	plx_list_init(&channel->held);
	channel->retry.fire = retry;
}

static int build(struct plx_bdev_stack *stack, const struct plx_bdev_info *base, void *params,
		 struct plx_error *error)
{
	const struct disk *disk = params;
	struct plx_bdev_layer_options layer = { .name = disk->name,
						.product_name = "Error Injection Disk",
						.uuid = disk->uuid,
						.num_blocks = base->num_blocks };

	return plx_bdev_stack_add(stack, &layer, error);
}

static void save(json_t *config, const void *params)
{
	const struct disk *disk = params;

	rpc_bdev_error_create_save(
		config,
		&(struct rpc_bdev_error_create){ .base_name = disk->name + sizeof(NAME_PREFIX) - 1,
						 .uuid = disk->uuid });
}

static void describe(const struct plx_bdev_layer *layer, json_t *driver_specific)
{
	json_object_set_new(driver_specific, "error_disk",
			    json_pack("{ss}", "base_bdev", plx_bdev_stack_base_name(layer->stack)));
}

static void carry(void *params, struct plx_record *all)
{
	static const char *const keys[IO_TYPE(ALL)] = {
		[IO_TYPE(READ)] = "read",
		[IO_TYPE(WRITE)] = "write",
		[IO_TYPE(FLUSH)] = "flush",
		[IO_TYPE(UNMAP)] = "unmap",
	};

	for (unsigned kind = 0; kind < IO_TYPE(ALL); kind++) {
		struct plx_record *record = plx_record_nest(all, keys[kind]);
		struct rule *rule = &((struct disk *)params)->rules[kind];

		plx_record_carry(record, "error_type", rule->asked.error_type);
		plx_record_carry(record, "queue_depth", rule->asked.queue_depth);
		plx_record_carry(record, "corrupt_offset", rule->asked.corrupt_offset);
		plx_record_carry(record, "corrupt_value", rule->asked.corrupt_value);
		plx_record_carry(record, "nvme_sct", rule->asked.nvme_sct);
		plx_record_carry(record, "nvme_sc", rule->asked.nvme_sc);
		plx_record_carry(record, "remaining", rule->remaining);
	}
}

static const struct plx_bdev_stack_type error_type = {
	.name = "error bdev",
	.build = build,
	.save = save,
	.describe = describe,
	.carry = carry,
	.channel_bytes = sizeof(struct channel),
	.init_channel = init_channel,
	.submit = submit,
	.abort = abort_held,
	.forwarded = forwarded,
};

json_t *rpc_bdev_error_create(const struct rpc_bdev_error_create *params, struct plx_error *error)
{
	struct disk *disk = calloc(1, sizeof(*disk));

	if (!disk)
		return plx_rpc_status(plx_fail_no_memory(error));
	snprintf(disk->name, sizeof(disk->name), NAME_PREFIX "%s", params->base_name);
	disk->uuid = params->uuid;
	return plx_rpc_status(
		plx_bdev_stack_create(&error_type, disk->name, params->base_name, disk, error));
}

static int check_injection(const struct rpc_bdev_error_inject_error *params,
			   struct plx_error *error)
{
	if (params->io_type == IO_TYPE(CLEAR))
		return 0;
	if (params->error_type == ERROR_TYPE(CORRUPT_DATA) && !params->corrupt_value)
		return plx_fail(error, -EINVAL, "missing_parameter", "corrupt_value",
				"corrupt_data needs a corrupt_value other than 0.");
	if (params->error_type == ERROR_TYPE(NVME_FAILURE) && !params->nvme_sct && !params->nvme_sc)
		return plx_fail(error, -EINVAL, "missing_parameter", "nvme_sc",
				"nvme_failure needs a status other than success.");
	return 0;
}

static void end_pass(void *arg)
{
}

json_t *rpc_bdev_error_inject_error(const struct rpc_bdev_error_inject_error *params,
				    struct plx_error *error)
{
	struct plx_bdev_stack *stack = plx_bdev_stack_find(&error_type, params->name, error);

	if (!stack || check_injection(params, error))
		return NULL;
	struct disk *disk = plx_bdev_stack_params(stack);

	for (unsigned kind = 0; kind < IO_TYPE(ALL); kind++) {
		struct rule *rule = &disk->rules[kind];

		if (params->io_type < IO_TYPE(ALL) && params->io_type != kind)
			continue;
		rule->remaining = 0;
		plx_reactor_call_all(end_pass, NULL);
		rule->asked = *params;
		/* Pairs with the load in strikes(). */
		if (params->io_type != IO_TYPE(CLEAR))
			atomic_store_explicit(&rule->remaining, params->num, memory_order_release);
	}
	return json_true();
}

json_t *rpc_bdev_error_delete(const struct rpc_bdev_error_delete *params, struct plx_error *error)
{
	return plx_rpc_status(plx_bdev_stack_delete(&error_type, params->name, error));
}
