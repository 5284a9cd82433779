/* The methods by which a user steers controllers and paths. */
#include "internal.h"

#include <errno.h>

static bool has_cntlid(const struct controller *controller, uint16_t cntlid)
{
	return controller->nvme && plx_nvme_info(controller->nvme)->cntlid == cntlid;
}

/* `ask` returns false for a controller whose state does not allow it. A `cntlid` of 0 is all. */
static json_t *ask_each(const char *name, uint16_t cntlid, bool (*ask)(struct controller *),
			const char *otherwise, struct plx_error *error)
{
	struct group *group = group_find(name, error);
	struct selection selection = { 0 };
	bool found = false;

	if (!group)
		return NULL;
	plx_list_for_each(struct controller, controller, &group->controllers, link) {
		if (controller->wants_delete || (cntlid && !has_cntlid(controller, cntlid)))
			continue;
		found = true;
		if (ask(controller))
			selection_add(&selection, controller);
	}
	if (!found)
		return plx_rpc_fail(error, -ENODEV, "no_such_path", "cntlid",
				    "Controller '%s' has no such path.", name);
	if (!selection.count)
		return plx_rpc_fail(error, -EALREADY, "wrong_state", "name",
				    "Controller '%s' is %s.", name, otherwise);
	return plx_rpc_status(selection_finish(&selection, error));
}

static bool ask_reset(struct controller *controller)
{
	if (controller->wants_disable)
		return false;
	controller_ask_reset(controller);
	return true;
}

static bool ask_disable(struct controller *controller)
{
	if (controller->wants_disable)
		return false;
	controller_ask_disable(controller);
	return true;
}

static bool ask_enable(struct controller *controller)
{
	if (!controller->wants_disable)
		return false;
	controller->wants_disable = false;
	return ask_reset(controller);
}

json_t *rpc_bdev_nvme_reset_controller(const struct rpc_bdev_nvme_reset_controller *params,
				       struct plx_error *error)
{
	return ask_each(params->name, params->cntlid, ask_reset, "disabled; enable it", error);
}

json_t *rpc_bdev_nvme_disable_controller(const struct rpc_bdev_nvme_disable_controller *params,
					 struct plx_error *error)
{
	return ask_each(params->name, params->cntlid, ask_disable, "disabled already", error);
}

json_t *rpc_bdev_nvme_enable_controller(const struct rpc_bdev_nvme_enable_controller *params,
					struct plx_error *error)
{
	return ask_each(params->name, params->cntlid, ask_enable, "not disabled", error);
}

json_t *rpc_bdev_nvme_set_multipath_policy(const struct rpc_bdev_nvme_set_multipath_policy *params,
					   struct plx_error *error)
{
	/* The two methods list the same values in the same order. */
	const struct rpc_bdev_nvme_multipath wanted = {
		.policy = (enum rpc_bdev_nvme_multipath_policy)params->policy,
		.selector = (enum rpc_bdev_nvme_multipath_selector)params->selector,
		.min_io = params->rr_min_io,
	};
	struct plx_bdev *bdev = plx_bdev_find(params->name, &disk_ops, error);

	if (!bdev || policy_from_params(&disk_of(bdev)->policy, &wanted, error))
		return NULL;
	group_publish(disk_of(bdev)->group);
	return json_true();
}

static int prefer(const struct rpc_bdev_nvme_set_preferred_path *params, struct group *group,
		  struct plx_error *error)
{
	struct plx_bdev *bdev = plx_bdev_find(params->name, &disk_ops, error);

	if (!bdev)
		return -ENODEV;
	struct disk *disk = disk_of(bdev);
	plx_list_for_each(struct path, path, &disk->paths, disk_link) {
		if (disk->group != group || !has_cntlid(path->controller, params->cntlid))
			continue;
		plx_list_remove(&path->disk_link);
		plx_list_prepend(&disk->paths, &path->disk_link);
		disk->has_new_preference = true;
		group_publish(group);
		disk->has_new_preference = false;
		return 0;
	}
	return plx_fail(error, -ENODEV, "no_such_path", "cntlid",
			"Disk '%s' has no path with controller ID %u.", params->name,
			params->cntlid);
}

json_t *rpc_bdev_nvme_set_preferred_path(const struct rpc_bdev_nvme_set_preferred_path *params,
					 struct plx_error *error)
{
	struct plx_bdev *bdev = plx_bdev_find(params->name, &disk_ops, error);

	if (!bdev)
		return NULL;
	struct group *group = disk_of(bdev)->group;
	group->references++;
	group_lock(group);
	int result = prefer(params, group, error);
	group_unlock(group);
	group_put(group);
	return plx_rpc_status(result);
}
