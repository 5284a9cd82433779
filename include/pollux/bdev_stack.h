/*
 * Devices built on another: partitions and filters.
 *
 * A stack claims one base device and holds the layers on it, each a bdev that is a range of the
 * base. A stack that is saved outlives its base: it may be created first, and is built whenever a
 * device of that name appears. Any other stack ends with its base.
 */
#pragma once

#include <pollux/bdev_module.h>

struct plx_bdev_stack;

/* All else about a layer comes from the base. */
struct plx_bdev_layer_options {
	const char *name, *product_name;
	struct plx_uuid uuid; /* zero: one that follows from the name and the base's */
	uint64_t offset_blocks, num_blocks;
	const void *tag; /* for the type's own use */
};

struct plx_bdev_layer {
	struct plx_bdev bdev;
	struct plx_bdev_stack *stack;
	uint64_t offset_blocks;
	const void *tag;

	struct plx_list link; /* the stack's own */
};

/* Nested first in a layer's context on one reactor, which begins zeroed. */
struct plx_bdev_layer_channel {
	struct plx_bdev_layer *layer;
	struct plx_bdev_channel *own, *base;

	/* The stack's own. */
	struct plx_list spares;
	unsigned forward_count;
};

struct plx_bdev_stack_type {
	const char *name; /* for messages: "split" */
	/* Adds the layers, without yielding. If it fails, those that it added are removed. */
	int (*build)(struct plx_bdev_stack *stack, const struct plx_bdev_info *base, void *params,
		     struct plx_error *error);
	/* Optional. Appends the call that creates the stack. */
	void (*save)(json_t *config, const void *params);
	/* Optional. As in struct plx_bdev_ops. */
	void (*describe)(const struct plx_bdev_layer *layer, json_t *driver_specific);
	/* Likewise, for a filter. A stack with no `save` has to be built again by its own part. */
	void (*carry)(void *params, struct plx_record *record);

	/* The rest is for a filter: one layer that covers its base, grows with it and resets it. */
	size_t channel_bytes;
	void (*init_channel)(void *channel); /* in a control task */
	enum plx_io_status (*submit)(void *channel, struct plx_bdev_io *io);
	/* Optional. Also called before the channel closes, to stop its timers. */
	void (*abort)(void *channel, enum plx_io_status status);
	/* Optional. Takes the place of plx_bdev_complete() for I/O that was forwarded. */
	void (*forwarded)(void *channel, struct plx_bdev_io *io, enum plx_io_status status);
};

/* ---- In a control task. `name` tells a stack from the others of its type. ---- */

/* Takes `params`, a block to free(), even if it fails; NULL means no memory. It does not yield. */
int plx_bdev_stack_create(const struct plx_bdev_stack_type *type, const char *name,
			  const char *base_name, void *params, struct plx_error *error);
/* Yields, and fails, as plx_bdev_delete() does. */
int plx_bdev_stack_delete(const struct plx_bdev_stack_type *type, const char *name,
			  struct plx_error *error);
/* By its name or, for a filter, its UUID; NULL and -ENODEV if there is none. */
struct plx_bdev_stack *plx_bdev_stack_find(const struct plx_bdev_stack_type *type, const char *name,
					   struct plx_error *error);
void *plx_bdev_stack_params(const struct plx_bdev_stack *stack);
const char *plx_bdev_stack_base_name(const struct plx_bdev_stack *stack);

/* As a JSON array. */
json_t *plx_bdev_stack_layer_names(const struct plx_bdev_stack *stack);

/* For `build`. */
int plx_bdev_stack_add(struct plx_bdev_stack *stack, const struct plx_bdev_layer_options *options,
		       struct plx_error *error);

/* ---- On the channel's reactor ---- */

/* Passes an I/O to the base, and answers as `submit` does. It leaves `io->scratch` alone. */
enum plx_io_status plx_bdev_layer_forward(void *context, struct plx_bdev_io *io);
