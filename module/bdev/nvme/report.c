/* What the getters say of controllers, disks and paths. */
#include "internal.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { ZERO_CELSIUS_KELVIN = 273 };

static void set_text(json_t *object, const char *key, const char *text)
{
	if (text && text[0])
		json_object_set_new(object, key, plx_json_text(text));
}

static json_t *trid_json(const struct plx_nvme_trid *trid)
{
	json_t *object = json_object();

	set_text(object, "trtype", plx_nvme_trtype_name(trid->trtype));
	set_text(object, "adrfam", plx_nvme_adrfam_name(trid->adrfam));
	set_text(object, "traddr", trid->traddr);
	set_text(object, "trsvcid", trid->trsvcid);
	set_text(object, "subnqn", trid->subnqn);
	return object;
}

/* ---- Controllers ---- */

const char *controller_state_name(const struct controller *controller)
{
	static const char *const names[] = {
		[CONTROLLER_ATTACHING] = "resetting", [CONTROLLER_ENABLED] = "enabled",
		[CONTROLLER_RESETTING] = "resetting", [CONTROLLER_DELAYED] = "reconnect_is_delayed",
		[CONTROLLER_FAILED] = "failed",	      [CONTROLLER_DISABLED] = "disabled",
		[CONTROLLER_DELETING] = "deleting",
	};

	return names[controller->wants_delete ? CONTROLLER_DELETING : controller->state];
}

static json_t *controller_json(struct controller *controller)
{
	const struct plx_nvme_info *info =
		controller->nvme ? plx_nvme_info(controller->nvme) : NULL;
	const struct address *current = controller_address(controller);
	json_t *spares = json_array();
	json_t *object =
		json_pack("{ss so si s{ss ss ss}}", "state", controller_state_name(controller),
			  "trid", trid_json(&current->trid), "cntlid", info ? info->cntlid : 0,
			  "host", "nqn", controller->params->hostnqn, "addr", current->hostaddr,
			  "svcid", current->hostsvcid);

	plx_list_for_each(struct address, address, &controller->addresses, link) {
		if (address != current)
			json_array_append_new(spares, trid_json(&address->trid));
	}
	if (json_array_size(spares))
		json_object_set(object, "alternate_trids", spares);
	json_decref(spares);
	if (info && info->numa_node != PLX_NUMA_ANY)
		json_object_set_new(object, "numa_id", json_integer(info->numa_node));
	return object;
}

json_t *rpc_bdev_nvme_get_controllers(const struct rpc_bdev_nvme_get_controllers *params,
				      struct plx_error *error)
{
	struct group *only = params->name ? group_find(params->name, error) : NULL;

	if (params->name && !only) {
		plx_error_recode(error, -EINVAL, "Controller %s does not exist", params->name);
		return NULL;
	}
	json_t *groups = json_array();
	plx_list_for_each(struct group, group, &nvme_groups, link) {
		if ((only && group != only) || plx_list_is_empty(&group->controllers))
			continue;
		json_t *controllers = json_array();
		plx_list_for_each(struct controller, controller, &group->controllers, link)
			json_array_append_new(controllers, controller_json(controller));
		json_array_append_new(
			groups, json_pack("{ss so}", "name", group->name, "ctrlrs", controllers));
	}
	return groups;
}

static json_t *identity_json(const struct plx_nvme_info *info)
{
	return json_pack("{ss ss ss}", "model_number", info->model, "serial_number", info->serial,
			 "firmware_revision", info->firmware);
}

static void add_health(json_t *object, const struct plx_nvme_health_log *log)
{
	const struct {
		const char *key;
		uint64_t low, high;
	} figures[] = {
		{ "critical_warning", log->critical_warning },
		{ "available_spare_percentage", log->available_spare },
		{ "available_spare_threshold_percentage", log->available_spare_threshold },
		{ "percentage_used", log->percentage_used },
		{ "data_units_read", log->data_units_read[0], log->data_units_read[1] },
		{ "data_units_written", log->data_units_written[0], log->data_units_written[1] },
		{ "host_read_commands", log->host_read_commands[0], log->host_read_commands[1] },
		{ "host_write_commands", log->host_write_commands[0], log->host_write_commands[1] },
		{ "controller_busy_time", log->controller_busy_minutes[0],
		  log->controller_busy_minutes[1] },
		{ "power_cycles", log->power_cycles[0], log->power_cycles[1] },
		{ "power_on_hours", log->power_on_hours[0], log->power_on_hours[1] },
		{ "unsafe_shutdowns", log->unsafe_shutdowns[0], log->unsafe_shutdowns[1] },
		{ "media_errors", log->media_errors[0], log->media_errors[1] },
		{ "num_err_log_entries", log->error_log_entries[0], log->error_log_entries[1] },
		{ "warning_temperature_time_minutes", log->warning_temperature_minutes },
		{ "critical_composite_temperature_time_minutes",
		  log->critical_temperature_minutes },
	};
	int kelvin = log->temperature_kelvin; /* 0 where there is no sensor */

	json_object_set_new(object, "temperature_celsius",
			    json_integer(kelvin ? kelvin - ZERO_CELSIUS_KELVIN : 0));
	for (size_t i = 0; i < PLX_COUNT_OF(figures); i++)
		json_object_set_new(object, figures[i].key,
				    plx_json_u64(figures[i].high ? UINT64_MAX : figures[i].low));
}

static json_t *health_json(struct plx_nvme_ctrlr *nvme, struct plx_error *error)
{
	json_t *object = identity_json(plx_nvme_info(nvme));
	struct plx_nvme_health_log log;

	set_text(object, "traddr", plx_nvme_info(nvme)->trid.traddr);
	if (plx_nvme_get_health(nvme, &log, error)) {
		json_decref(object);
		return NULL;
	}
	add_health(object, &log);
	return object;
}

json_t *rpc_bdev_nvme_get_controller_health_info(
	const struct rpc_bdev_nvme_get_controller_health_info *params, struct plx_error *error)
{
	struct group *group = group_find(params->name, error);

	if (!group)
		return NULL;
	plx_list_for_each(struct controller, controller, &group->controllers, link) {
		if (controller->state == CONTROLLER_ENABLED)
			return health_json(controller->nvme, error);
	}
	return plx_rpc_fail(error, -ENXIO, "not_connected", "name",
			    "Controller '%s' has no path that is connected.", params->name);
}

/* ---- Disks ---- */

const char *path_ana_state_name(const struct path *path)
{
	switch (path->ana_state) {
	case PLX_NVME_ANA_STATE_OPTIMIZED:
		return "optimized";
	case PLX_NVME_ANA_STATE_NON_OPTIMIZED:
		return "non_optimized";
	case PLX_NVME_ANA_STATE_PERSISTENT_LOSS:
		return "persistent_loss";
	case PLX_NVME_ANA_STATE_CHANGE:
		return "change";
	default:
		return "inaccessible";
	}
}

static json_t *controller_data_json(const struct plx_nvme_info *info)
{
	const struct plx_nvme_id_ctrl *id = &info->identify;
	char subnqn[sizeof(id->subnqn) + 1] = "";
	json_t *object = identity_json(info);

	json_object_update_new(
		object, json_pack("{si so s{si si si si} sb sb}", "cntlid", info->cntlid,
				  "vendor_id", json_sprintf("0x%04x", id->vid), "oacs", "security",
				  id->oacs & 1, "format", id->oacs >> 1 & 1, "firmware",
				  id->oacs >> 2 & 1, "ns_manage", id->oacs >> 3 & 1, "multi_ctrlr",
				  id->cmic & PLX_NVME_CMIC_MULTI_CONTROLLER, "ana_reporting",
				  id->cmic & PLX_NVME_CMIC_ANA));
	memcpy(subnqn, id->subnqn, sizeof(id->subnqn));
	set_text(object, "subnqn", subnqn);
	return object;
}

static json_t *version_json(uint32_t version)
{
	unsigned major = version >> 16, minor = version >> 8 & 0xff, tertiary = version & 0xff;

	return tertiary ? json_sprintf("%u.%u.%u", major, minor, tertiary)
			: json_sprintf("%u.%u", major, minor);
}

static json_t *path_json(const struct path *path)
{
	const struct plx_nvme_info *info = plx_nvme_info(path->controller->nvme);
	json_t *ns = json_pack("{sI sb}", "id", (json_int_t)path->ns.id, "can_share",
			       path->ns.is_shared);

	if (controller_has_ana(path->controller))
		set_text(ns, "ana_state", path_ana_state_name(path));
	json_t *object = json_pack("{so so s{so} so}", "trid", trid_json(&info->trid), "ctrlr_data",
				   controller_data_json(info), "vs", "nvme_version",
				   version_json(info->version), "ns_data", ns);
	if (info->trid.trtype == PLX_NVME_PCIE)
		set_text(object, "pci_address", info->trid.traddr);
	return object;
}

void disk_describe(struct plx_bdev *bdev, json_t *driver_specific)
{
	struct disk *disk = disk_of(bdev);
	struct rpc_bdev_nvme_multipath policy = policy_to_params(&disk->policy);
	json_t *paths = json_array();

	plx_list_for_each(struct path, path, &disk->paths, disk_link)
		json_array_append_new(paths, path_json(path));
	json_object_set_new(driver_specific, "nvme", paths);
	set_text(driver_specific, "mp_policy", rpc_bdev_nvme_multipath_policy_names[policy.policy]);
	if (policy.has.selector)
		set_text(driver_specific, "selector",
			 rpc_bdev_nvme_multipath_selector_names[policy.selector]);
	if (policy.min_io)
		json_object_set_new(driver_specific, "rr_min_io", json_integer(policy.min_io));
}

/* ---- Routes ---- */

struct route_listing {
	const struct plx_bdev *only;
	json_t *cores;
};

static json_t *route_json(const struct route *route)
{
	const struct channel *channel = route->channel;
	const struct path *path = route->path;
	const struct plx_nvme_info *info = plx_nvme_info(path->controller->nvme);
	json_t *transport = trid_json(&info->trid);
	bool is_current = route == channel->current;

	if (channel->current && channel->policy.balance != BALANCE_NONE)
		is_current = route->rank == channel->current->rank;
	json_object_del(transport, "subnqn");
	return json_pack("{ss si sb sb sb so}", "bdev_name", path->disk->bdev.info.name, "cntlid",
			 info->cntlid, "current", is_current, "connected",
			 path->controller->state == CONTROLLER_ENABLED, "accessible",
			 path->ana_state == PLX_NVME_ANA_STATE_OPTIMIZED ||
				 path->ana_state == PLX_NVME_ANA_STATE_NON_OPTIMIZED,
			 "transport", transport);
}

static void list_disk_routes(struct disk *disk, json_t *routes)
{
	plx_list_for_each(struct channel, channel, &disk->channels, link) {
		if (channel->reactor != plx_reactor_current())
			continue;
		plx_list_for_each(struct route, route, &channel->routes, link)
			json_array_append_new(routes, route_json(route));
	}
}

static void list_routes(void *arg)
{
	struct route_listing *listing = arg;
	json_t *routes = json_array();

	plx_list_for_each(struct group, group, &nvme_groups, link) {
		plx_list_for_each(struct disk, disk, &group->disks, link) {
			if (!listing->only || listing->only == &disk->bdev)
				list_disk_routes(disk, routes);
		}
	}
	json_t *thread = json_sprintf("reactor_%u", plx_reactor_core(plx_reactor_current()));
	json_array_append_new(listing->cores,
			      json_pack("{so so}", "thread", thread, "io_paths", routes));
}

json_t *rpc_bdev_nvme_get_io_paths(const struct rpc_bdev_nvme_get_io_paths *params,
				   struct plx_error *error)
{
	struct route_listing listing = { 0 };

	if (params->name) {
		listing.only = plx_bdev_find(params->name, &disk_ops, error);
		if (!listing.only)
			return NULL;
	}
	listing.cores = json_array();
	plx_reactor_call_all(list_routes, &listing);
	return json_pack("{so}", "poll_groups", listing.cores);
}
