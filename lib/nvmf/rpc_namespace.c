/* The methods for namespaces. */
#include "sharing.h"

#include "rpc_schema.h"

#include <ctype.h>

/* Hyphens between bytes are allowed, so that an NGUID may be written like a UUID. */
static int parse_hex(uint8_t *id, size_t bytes, const char *text, const char *field,
		     struct plx_error *error)
{
	size_t count = 0;

	if (!text)
		return 0;
	while (count < bytes && isxdigit((unsigned char)text[0]) &&
	       isxdigit((unsigned char)text[1])) {
		id[count++] = strtoul((char[]){ text[0], text[1], '\0' }, NULL, 16);
		text += text[2] == '-' && count < bytes ? 3 : 2;
	}
	if (count == bytes && !*text)
		return 0;
	return nvmf_refuse(error, "invalid_value", field, "%s must be %zu hex digits.", field,
			   2 * bytes);
}

/* NULL for an identifier of zeroes. */
static json_t *hex_id(const uint8_t *id, size_t bytes)
{
	char text[33];

	if (nvmf_id_is_zero(id, bytes))
		return NULL;
	for (size_t i = 0; i < bytes; i++)
		snprintf(text + 2 * i, sizeof(text) - 2 * i, "%02X", id[i]);
	return json_string(text);
}

json_t *rpc_nvmf_subsystem_add_ns(const struct rpc_nvmf_subsystem_add_ns *params,
				  struct plx_error *error)
{
	struct nvmf_subsystem *subsystem = nvmf_subsystem_to_change(params->nqn, error);
	struct nvmf_namespace_ids ids = { params->namespace.nsid, params->namespace.uuid };
	struct nvmf_namespace_options options = { params->namespace.anagrpid,
						  params->namespace.no_auto_visible,
						  params->namespace.ptpl_file };

	if (subsystem &&
	    !parse_hex(ids.nguid, sizeof(ids.nguid), params->namespace.nguid, "nguid", error) &&
	    !parse_hex(ids.eui64, sizeof(ids.eui64), params->namespace.eui64, "eui64", error) &&
	    !nvmf_ana_check_group(subsystem, options.ana_group, error) &&
	    !nvmf_namespace_add(subsystem, params->namespace.bdev_name, &ids, &options, error))
		return json_integer(ids.nsid);
	plx_error_recode(error, PLX_RPC_INVALID_PARAMS, "Invalid parameters");
	return NULL;
}

struct removal {
	const struct nvmf_subsystem *subsystem;
	uint32_t nsid, serial;
};

static bool namespace_is_gone(void *arg)
{
	const struct removal *removal = arg;
	const struct nvmf_namespace *ns = removal->subsystem->namespaces[removal->nsid - 1];

	return !ns || ns->serial != removal->serial;
}

struct nvmf_namespace *nvmf_namespace_named(const char *nqn, uint32_t nsid, struct plx_error *error)
{
	struct nvmf_subsystem *subsystem = nvmf_subsystem_to_change(nqn, error);
	struct nvmf_namespace *ns = subsystem ? nvmf_namespace_find(subsystem, nsid) : NULL;

	if (subsystem && !ns)
		nvmf_refuse(error, "not_found", "nsid", "%s has no active namespace %u.", nqn,
			    nsid);
	return ns;
}

json_t *rpc_nvmf_subsystem_remove_ns(const struct rpc_nvmf_subsystem_remove_ns *params,
				     struct plx_error *error)
{
	struct nvmf_namespace *ns = nvmf_namespace_named(params->nqn, params->nsid, error);

	if (!ns)
		return NULL;
	struct nvmf_subsystem *subsystem = ns->subsystem;
	struct removal removal = { subsystem, params->nsid, ns->serial };
	subsystem->references++;
	nvmf_namespace_remove(ns);
	int result = nvmf_wait_for_drain(namespace_is_gone, &removal, PLX_DRAIN_TIMEOUT_MS,
					 "namespace", error);
	nvmf_subsystem_put(subsystem);
	return plx_rpc_status(result);
}

/* The keys that the getter and the saved call have in common. */
static json_t *describe(const struct nvmf_namespace *ns)
{
	const struct nvmf_namespace_ids *ids = &ns->ids;
	bool has_group = ns->subsystem->options.reports_ana || ns->ana_group != ids->nsid;

	return json_pack("{si ss so so* so so*}", "nsid", ids->nsid, "bdev_name",
			 plx_bdev_info(ns->bdev)->name, "nguid",
			 hex_id(ids->nguid, sizeof(ids->nguid)), "eui64",
			 hex_id(ids->eui64, sizeof(ids->eui64)), "uuid", plx_json_uuid(&ids->uuid),
			 "anagrpid", has_group ? json_integer(ns->ana_group) : NULL);
}

json_t *nvmf_namespaces_describe(const struct nvmf_subsystem *subsystem)
{
	json_t *list = json_array();

	for (uint32_t i = 0; i < subsystem->highest_nsid; i++) {
		const struct nvmf_namespace *ns = subsystem->namespaces[i];

		if (!ns || !ns->bdev)
			continue;
		json_t *entry = describe(ns);
		json_object_set(entry, "name", json_object_get(entry, "bdev_name"));
		if (ns->state == NVMF_NS_DRAINING)
			json_object_set_new(entry, "draining", json_true());
		json_array_append_new(list, entry);
	}
	return list;
}

void nvmf_namespaces_save(json_t *config, const struct nvmf_subsystem *subsystem)
{
	for (uint32_t nsid = 1; nsid <= subsystem->highest_nsid; nsid++) {
		const struct nvmf_namespace *ns = nvmf_namespace_find(subsystem, nsid);

		if (!ns)
			continue;
		json_t *entry = describe(ns);
		if (ns->reservations && ns->reservations->file)
			json_object_set_new(entry, "ptpl_file",
					    json_string(ns->reservations->file));
		json_object_set_new(entry, "no_auto_visible", json_boolean(ns->viewers));
		plx_rpc_save_call(config, "nvmf_subsystem_add_ns",
				  json_pack("{ss so}", "nqn", subsystem->nqn, "namespace", entry));
		nvmf_mask_save(config, ns);
	}
}
