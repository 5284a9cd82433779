/* Opening a device: claims, and the events that its users hear. */
#include "internal.h"

#include <errno.h>
#include <pollux/rpc_state.h>
#include <stdlib.h>
#include <string.h>

static const struct plx_bdev_handle *user_with(const struct bdev_core *core,
					       enum plx_bdev_access least)
{
	plx_list_for_each(struct plx_bdev_handle, handle, &core->handles, link) {
		if (handle->access >= least)
			return handle;
	}
	return NULL;
}

const struct plx_bdev_handle *bdev_claimant(const struct bdev_core *core)
{
	return user_with(core, PLX_BDEV_EXCLUSIVE);
}

static const struct plx_bdev_handle *rival(const struct bdev_core *core,
					   enum plx_bdev_access access)
{
	if (access == PLX_BDEV_READ)
		return NULL;
	return access == PLX_BDEV_WRITE ? bdev_claimant(core) : user_with(core, PLX_BDEV_WRITE);
}

/* One task for each user, so that a slow one delays no other. */
static void deliver_events(struct plx_task *task)
{
	struct plx_bdev_handle *handle = plx_container_of(task, struct plx_bdev_handle, notify);

	while (handle->core && handle->pending_events) {
		enum plx_bdev_event event = __builtin_ctz(handle->pending_events);

		handle->pending_events &= ~(1U << event);
		handle->event(handle->arg, event);
	}
	handle->is_notifying = false;
	if (!handle->core)
		free(handle);
}

void bdev_notify(struct bdev_core *core, enum plx_bdev_event event)
{
	plx_list_for_each(struct plx_bdev_handle, handle, &core->handles, link) {
		if (!handle->event)
			continue;
		handle->pending_events |= 1U << event;
		if (!handle->is_notifying)
			plx_task_start(&handle->notify);
		handle->is_notifying = true;
	}
}

int plx_bdev_open(const char *name, const struct plx_bdev_user *user,
		  struct plx_bdev_handle **handle, struct plx_error *error)
{
	struct bdev_core *core = bdev_lookup_live(name, error);

	if (!core)
		return -ENODEV;
	/* A guest can write a partition table, and that must not stop the next start. */
	if (plx_rpc_config_is_loading() && rival(core, user->access))
		bdev_stacks_give_up(core);
	const struct plx_bdev_handle *other = rival(core, user->access);
	if (other)
		return plx_fail(error, -EPERM, "bdev_in_use", "name",
				"The bdev '%s' is in use by %s. Remove it from there first.", name,
				other->user_name);

	size_t name_bytes = strlen(user->name) + 1;
	struct plx_bdev_handle *opened = malloc(sizeof(*opened) + name_bytes);
	if (!opened)
		return plx_fail_no_memory(error);
	*opened = (struct plx_bdev_handle){ .core = core,
					    .access = user->access,
					    .event = user->event,
					    .arg = user->arg,
					    .notify.run = deliver_events };
	memcpy(opened->user_name, user->name, name_bytes);
	plx_list_append(&core->handles, &opened->link);
	*handle = opened;
	return 0;
}

void plx_bdev_close(struct plx_bdev_handle *handle)
{
	struct bdev_core *core = handle->core;

	plx_list_remove(&handle->link);
	handle->core = NULL;
	if (!handle->is_notifying)
		free(handle);
	bdev_destroy_if_unused(core);
}

const struct plx_bdev_info *plx_bdev_info(const struct plx_bdev_handle *handle)
{
	return &handle->core->bdev->info;
}
