/* The methods that add and remove controllers and their addresses. */
#include "internal.h"

#include <pollux/spec/nvmf.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Fills in what was given, over what `address` holds. */
static int address_amend(struct address *address, const struct rpc_bdev_nvme_address *params,
			 const char *priority, struct plx_error *error)
{
	const char *const pairs[][2] = {
		{ "trtype", params->trtype }, { "traddr", params->traddr },
		{ "adrfam", params->adrfam }, { "trsvcid", params->trsvcid },
		{ "subnqn", params->subnqn }, { "priority", priority },
	};

	for (size_t i = 0; i < PLX_COUNT_OF(pairs); i++) {
		if (pairs[i][1] &&
		    plx_nvme_trid_set(&address->trid, pairs[i][0], pairs[i][1], error))
			return error->code;
	}
	if (params->hostaddr)
		snprintf(address->hostaddr, sizeof(address->hostaddr), "%s", params->hostaddr);
	if (params->hostsvcid)
		snprintf(address->hostsvcid, sizeof(address->hostsvcid), "%s", params->hostsvcid);
	return plx_nvme_trid_normalise(&address->trid, error);
}

static bool address_equals(const struct address *a, const struct address *b)
{
	return plx_nvme_trid_equals(&a->trid, &b->trid) && !strcmp(a->hostaddr, b->hostaddr) &&
	       !strcmp(a->hostsvcid, b->hostsvcid);
}

/* ---- Attaching ---- */

/* Whether `address` may join the group, which may have no controller yet. */
static int check_path(struct group *group, const struct address *address,
		      const struct rpc_bdev_nvme_attach_controller *params, struct plx_error *error)
{
	unsigned count = 0;

	plx_list_for_each(struct controller, controller, &group->controllers, link) {
		if (params->multipath == RPC_BDEV_NVME_ATTACH_CONTROLLER_MULTIPATH_DISABLE)
			return plx_fail(error, -EALREADY, "name_in_use", "name",
					"Controller '%s' exists, and multipath is 'disable'.",
					group->name);
		plx_list_for_each(struct address, known, &controller->addresses, link) {
			if (address_equals(known, address))
				return plx_fail(error, -EALREADY, "path_exists", "traddr",
						"Controller '%s' has this path already.",
						group->name);
			count++;
		}
		if (strcmp(controller_address(controller)->trid.subnqn, address->trid.subnqn) != 0)
			return plx_fail(error, -EINVAL, "not_a_path", "subnqn",
					"Controller '%s' belongs to another subsystem.",
					group->name);
		if (strcmp(controller->params->hostnqn, params->hostnqn) != 0)
			return plx_fail(error, -EINVAL, "not_a_path", "hostnqn",
					"Every path of '%s' must have the host NQN %s.",
					group->name, controller->params->hostnqn);
	}
	if (count >= GROUP_MAX_ADDRESSES)
		return plx_fail(error, -ENOSPC, "too_many_paths", "name",
				"A controller may have %d paths at most.", GROUP_MAX_ADDRESSES);
	return 0;
}

static json_t *disk_names(struct controller *controller)
{
	json_t *names = json_array();

	plx_list_for_each(struct path, path, &controller->paths, controller_link)
		json_array_append_new(names, json_string(path->disk->bdev.info.name));
	return names;
}

static bool are_paths_usable(struct controller *controller)
{
	plx_list_for_each(struct path, path, &controller->paths, controller_link) {
		if (path_rank(path) == RANK_UNUSABLE)
			return false;
	}
	return true;
}

static int compare_namespaces(struct controller *controller, struct plx_nvme_ctrlr *spare,
			      struct plx_error *error)
{
	plx_list_for_each(struct path, path, &controller->paths, controller_link) {
		const struct plx_nvme_ns *ns = plx_nvme_ns_find(spare, path->ns.id);

		if (!ns || !namespaces_are_same(ns, &path->ns))
			return plx_fail(error, -EINVAL, "different_namespace", "traddr",
					"The namespace behind %s is not at this address.",
					path->disk->bdev.info.name);
	}
	return 0;
}

/* Connects once, to see that the address leads to the same disks. */
static int check_spare(struct controller *controller, const struct address *address,
		       struct plx_error *error)
{
	struct plx_nvme_options options;
	struct plx_nvme_ctrlr *spare;

	if (!plx_nvme_trtype_is_fabrics(address->trid.trtype) ||
	    address->trid.trtype != controller_address(controller)->trid.trtype)
		return plx_fail(error, -EINVAL, "not_a_path", "multipath",
				"Failover needs two addresses on one fabric; use 'multipath'.");
	if (plx_handover_is_incoming())
		return 0;
	options_for_driver(&options, controller->params, address);
	int result = attach_with_keys(controller->params, address, &options, &spare, error);
	if (result)
		return result;
	result = compare_namespaces(controller, spare, error);
	plx_nvme_detach(spare);
	if (!result && controller->wants_delete)
		return plx_fail(error, -ECANCELED, "cancelled", NULL,
				"The controller was detached meanwhile.");
	return result;
}

/* Both of these take `address`. */
static json_t *add_spare(struct controller *controller, struct address *address,
			 const struct rpc_bdev_nvme_attach_controller *params,
			 struct plx_error *error)
{
	json_t *names = NULL;

	controller->references++;
	if (check_same_keys(controller, params, error) || check_spare(controller, address, error) ||
	    check_path(controller->group, address, params, error)) {
		free(address);
	} else {
		plx_list_append(&controller->addresses, &address->link);
		names = disk_names(controller);
	}
	controller_put(controller);
	return names;
}

static json_t *add_controller(struct group *group, struct address *address,
			      const struct rpc_bdev_nvme_attach_controller *params,
			      struct plx_error *error)
{
	struct controller *controller = controller_create(group, address, params);

	if (!controller) {
		free(address);
		plx_fail_no_memory(error);
		return NULL;
	}
	json_t *names = controller_start(controller, error) ? NULL : disk_names(controller);
	/* Looking for partitions on a disk that is inaccessible has to wait for another path. */
	if (names && are_paths_usable(controller))
		plx_bdev_wait_for_examine(NULL);
	controller_put(controller);
	return names;
}

static void set_policy(struct group *group, const struct policy *policy)
{
	group->policy = *policy;
	plx_list_for_each(struct disk, disk, &group->disks, link)
		disk->policy = *policy;
	group_publish(group);
}

static json_t *attach(struct group *group, const struct address *wanted,
		      const struct rpc_bdev_nvme_attach_controller *params, struct plx_error *error)
{
	struct controller *first = plx_list_first(&group->controllers, struct controller, link);
	struct policy policy;

	if (policy_from_params(&policy, &params->multipath_opts, error) ||
	    check_path(group, wanted, params, error))
		return NULL;
	struct address *address = malloc(sizeof(*address));
	if (!address) {
		plx_fail_no_memory(error);
		return NULL;
	}
	*address = *wanted;
	bool is_spare =
		first && params->multipath == RPC_BDEV_NVME_ATTACH_CONTROLLER_MULTIPATH_FAILOVER;
	json_t *names = is_spare ? add_spare(first, address, params, error)
				 : add_controller(group, address, params, error);
	if (names && (!first || params->has.multipath_opts))
		set_policy(group, &policy);
	return names;
}

static void apply_defaults(struct rpc_bdev_nvme_attach_controller *params, const char *hostnqn)
{
	const struct rpc_bdev_nvme_set_options *all = rpc_bdev_nvme_set_options_current();
	struct rpc_bdev_nvme_reconnect *own = &params->reconnect;

	if (!own->has.ctrlr_loss_timeout_sec)
		own->ctrlr_loss_timeout_sec = all->reconnect.ctrlr_loss_timeout_sec;
	if (!own->has.reconnect_delay_sec)
		own->reconnect_delay_sec = all->reconnect.reconnect_delay_sec;
	if (!own->has.fast_io_fail_timeout_sec)
		own->fast_io_fail_timeout_sec = all->reconnect.fast_io_fail_timeout_sec;
	if (!params->has.multipath_opts)
		params->multipath_opts = all->multipath_opts;
	params->hostnqn = params->hostnqn ?: hostnqn;
}

json_t *rpc_bdev_nvme_attach_controller(const struct rpc_bdev_nvme_attach_controller *params,
					struct plx_error *error)
{
	struct rpc_bdev_nvme_attach_controller full = *params;
	struct plx_nvme_options defaults;
	struct address address = { 0 };

	plx_nvme_options_init(&defaults);
	apply_defaults(&full, defaults.hostnqn);
	if (address_amend(&address, &full.address, full.priority, error) ||
	    reconnect_check(&full.reconnect, error))
		return NULL;
	if (plx_nvme_trtype_is_fabrics(address.trid.trtype) &&
	    (!address.trid.subnqn[0] || !strcmp(address.trid.subnqn, PLX_NVMF_DISCOVERY_NQN)))
		return plx_rpc_fail(error, -EINVAL, "missing_subnqn", "subnqn",
				    "Give the NQN of the subsystem that holds the disks.");
	struct group *group = group_get(full.name);
	if (!group) {
		plx_fail_no_memory(error);
		return NULL;
	}
	json_t *names = attach(group, &address, &full, error);
	group_put(group);
	return names;
}

/* ---- Detaching ---- */

/* It matches if what was given changes nothing. */
static bool address_matches(const struct address *address,
			    const struct rpc_bdev_nvme_address *params)
{
	struct address amended = *address;
	struct plx_error error;

	return !address_amend(&amended, params, NULL, &error) && address_equals(&amended, address);
}

/* Returns whether any matched. */
static bool remove_addresses(struct controller *controller,
			     const struct rpc_bdev_nvme_address *params,
			     struct selection *selection)
{
	bool loses_current = address_matches(controller_address(controller), params);
	bool loses_any = false, keeps_any = false;

	plx_list_for_each(struct address, address, &controller->addresses, link)
		*(address_matches(address, params) ? &loses_any : &keeps_any) = true;
	if (!keeps_any) {
		controller_ask_delete(controller);
		selection_add(selection, controller);
		return true;
	}
	plx_list_for_each_safe(struct address, address, &controller->addresses, link) {
		if (address_matches(address, params)) {
			plx_list_remove(&address->link);
			free(address);
		}
	}
	if (loses_current)
		controller_ask_reset(controller);
	return loses_any;
}

static bool has_no_orphans(void *arg)
{
	struct group *group = arg;

	plx_list_for_each(struct disk, disk, &group->disks, link) {
		if (plx_list_is_empty(&disk->paths))
			return false;
	}
	return true;
}

json_t *rpc_bdev_nvme_detach_controller(const struct rpc_bdev_nvme_detach_controller *params,
					struct plx_error *error)
{
	struct group *group = group_find(params->name, error);
	struct selection selection = { 0 };
	bool found = false;

	if (!group)
		return NULL;
	plx_list_for_each(struct controller, controller, &group->controllers, link)
		found |= remove_addresses(controller, &params->address, &selection);
	if (!found)
		return plx_rpc_fail(
			error, -ENXIO, "no_such_path", "traddr",
			"Controller '%s' has no such path; bdev_nvme_get_controllers lists them.",
			params->name);
	group->references++;
	int result = selection_finish(&selection, error);
	if (!result && plx_task_wait_until(has_no_orphans, group, PLX_DRAIN_TIMEOUT_MS))
		result = plx_fail(
			error, -EBUSY, "draining", "name",
			"The disks of '%s' are still in use, and will go when they are closed.",
			params->name);
	group_put(group);
	return plx_rpc_status(result);
}
