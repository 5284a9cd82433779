/* The names under which controllers are attached. */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct plx_list nvme_groups = PLX_LIST_INIT(nvme_groups);

static struct group *lookup(const char *name)
{
	plx_list_for_each(struct group, group, &nvme_groups, link) {
		if (!strcmp(group->name, name))
			return group;
	}
	return NULL;
}

struct group *group_find(const char *name, struct plx_error *error)
{
	struct group *group = lookup(name);

	if (group && !plx_list_is_empty(&group->controllers))
		return group;
	plx_error_set(error, -ENODEV, "no_such_controller", "name",
		      "No NVMe controller is named '%s'; bdev_nvme_get_controllers lists them.",
		      name);
	return NULL;
}

struct group *group_get(const char *name)
{
	struct group *group = lookup(name);

	if (!group) {
		group = calloc(1, sizeof(*group));
		if (group)
			group->name = strdup(name);
		if (!group || !group->name) {
			free(group);
			return NULL;
		}
		plx_list_init(&group->controllers);
		plx_list_init(&group->disks);
		plx_list_append(&nvme_groups, &group->link);
	}
	group->references++;
	return group;
}

void group_put(struct group *group)
{
	if (--group->references)
		return;
	plx_list_remove(&group->link);
	free(group->name);
	free(group);
}

static bool is_unlocked(void *group)
{
	return !((struct group *)group)->is_locked;
}

void group_lock(struct group *group)
{
	plx_task_wait_until(is_unlocked, group, PLX_WAIT_FOREVER);
	group->is_locked = true;
}

void group_unlock(struct group *group)
{
	group->is_locked = false;
}
