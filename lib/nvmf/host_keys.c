/* The methods that put a host on an allow list with its keys, and that change those. */
#include "security.h"

#include "rpc_schema.h"

/* Yields, so it comes before anything is looked up. */
static int get_keys(struct plx_auth_keys *keys, const char *psk, const char *host,
		    const char *controller, struct plx_error *error)
{
	int result = plx_auth_keys_get(keys, psk, host, controller, error);

	if (result)
		plx_error_recode(error, PLX_RPC_INVALID_PARAMS, "Invalid parameters");
	return result;
}

static int add_host(const struct rpc_nvmf_subsystem_add_host *params,
		    const struct plx_auth_keys *keys, struct plx_error *error)
{
	static uint64_t last_serial;
	struct nvmf_subsystem *subsystem = nvmf_subsystem_to_change(params->nqn, error);

	if (!subsystem)
		return -EINVAL;
	struct nvmf_host *host = nvmf_host_find(subsystem, params->host);
	if (host && memcmp(&host->keys, keys, sizeof(*keys)) != 0)
		return nvmf_refuse(error, "already_exists", "host",
				   "%s is on the allow list with other keys. Call "
				   "nvmf_subsystem_set_keys, or remove it first.",
				   params->host);
	if (host)
		return 0;
	int result = nvmf_subsystem_add_host(subsystem, params->host, error);
	if (result)
		return result;
	host = nvmf_host_find(subsystem, params->host);
	host->keys = plx_auth_keys_hold(keys);
	host->serial = ++last_serial;
	return 0;
}

json_t *rpc_nvmf_subsystem_add_host(const struct rpc_nvmf_subsystem_add_host *params,
				    struct plx_error *error)
{
	struct plx_auth_keys keys;

	if (get_keys(&keys, params->psk, params->dhchap_key, params->dhchap_ctrlr_key, error))
		return NULL;
	int result = add_host(params, &keys, error);
	plx_auth_keys_put(&keys);
	return plx_rpc_status(result);
}

json_t *rpc_nvmf_subsystem_set_keys(const struct rpc_nvmf_subsystem_set_keys *params,
				    struct plx_error *error)
{
	struct plx_auth_keys keys;

	if (get_keys(&keys, NULL, params->dhchap_key, params->dhchap_ctrlr_key, error))
		return NULL;
	struct nvmf_subsystem *subsystem = nvmf_subsystem_to_change(params->nqn, error);
	struct nvmf_host *host = subsystem ? nvmf_host_find(subsystem, params->host) : NULL;

	if (host) {
		struct plx_auth_keys old = host->keys;

		keys.psk = plx_key_hold(old.psk);
		host->keys = keys;
		keys = old;
	} else if (subsystem) {
		nvmf_refuse(error, "not_found", "host", "%s is not on the allow list of %s.",
			    params->host, subsystem->nqn);
	}
	plx_auth_keys_put(&keys);
	return plx_rpc_status(!host);
}

static json_t *with_key_names(json_t *object, const struct plx_auth_keys *keys)
{
	json_object_update_new(object,
			       json_pack("{ss* ss* ss*}", "psk", plx_key_name(keys->psk),
					 "dhchap_key", plx_key_name(keys->host), "dhchap_ctrlr_key",
					 plx_key_name(keys->controller)));
	return object;
}

json_t *nvmf_host_describe(const struct nvmf_host *host)
{
	return with_key_names(json_pack("{ss}", "nqn", host->nqn), &host->keys);
}

void nvmf_host_save(json_t *config, const struct nvmf_subsystem *subsystem,
		    const struct nvmf_host *host)
{
	const struct plx_auth_keys *keys = &host->keys;

	/* With the key's name the call would fail, and without it the host would need no key. */
	if (plx_key_is_removed(keys->psk) || plx_key_is_removed(keys->host) ||
	    plx_key_is_removed(keys->controller)) {
		plx_log_limited(PLX_LOG_WARNING,
				"Not saving the host %s of %s: one of its keys has been removed",
				host->nqn, subsystem->nqn);
		return;
	}
	plx_rpc_save_call(
		config, "nvmf_subsystem_add_host",
		with_key_names(json_pack("{ss ss}", "nqn", subsystem->nqn, "host", host->nqn),
			       keys));
}
