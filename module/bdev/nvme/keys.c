/* The keys of controllers. */
#include "internal.h"

#include <errno.h>
#include <string.h>

int attach_with_keys(const struct rpc_bdev_nvme_attach_controller *params,
		     const struct address *address, struct plx_nvme_options *options,
		     struct plx_nvme_ctrlr **nvme, struct plx_error *error)
{
	/* The address may be removed while the keys are read. */
	struct plx_nvme_trid trid = address->trid;
	int result = plx_auth_keys_get(&options->keys, params->psk, params->dhchap_key,
				       params->dhchap_ctrlr_key, error);

	result = result ?: plx_nvme_attach(&trid, options, nvme, error);
	plx_auth_keys_put(&options->keys);
	return result;
}

static bool names_differ(const char *a, const char *b)
{
	return a && b ? strcmp(a, b) != 0 : a != b;
}

int check_same_keys(const struct controller *controller,
		    const struct rpc_bdev_nvme_attach_controller *params, struct plx_error *error)
{
	const struct rpc_bdev_nvme_attach_controller *own = controller->params;
	bool gives_any = params->psk || params->dhchap_key || params->dhchap_ctrlr_key;

	if (gives_any && (names_differ(own->psk, params->psk) ||
			  names_differ(own->dhchap_key, params->dhchap_key) ||
			  names_differ(own->dhchap_ctrlr_key, params->dhchap_ctrlr_key)))
		return plx_fail(
			error, -EINVAL, "not_a_path", "multipath",
			"An address for failover has the keys of the first; for others, use "
			"'multipath'.");
	return 0;
}

static int set_keys(struct controller *controller, const struct plx_auth_keys *keys,
		    struct plx_error *error)
{
	if (controller->wants_delete)
		return 0;
	if (controller->state == CONTROLLER_ATTACHING)
		return plx_fail(error, -EBUSY, "wrong_state", "name",
				"A path of '%s' is being attached.", controller->group->name);
	int result = plx_nvme_set_keys(controller->nvme, keys->host, keys->controller, error);
	if (result)
		return result;

	/* The worker may point into the parameters across a yield, so they stay where they are. */
	plx_auth_keys_put(&controller->new_keys);
	controller->new_keys = plx_auth_keys_hold(keys);
	controller->params->dhchap_key = plx_key_name(keys->host);
	controller->params->dhchap_ctrlr_key = plx_key_name(keys->controller);
	controller->params->has.dhchap_key = controller->params->has.dhchap_ctrlr_key = false;
	return 0;
}

json_t *rpc_bdev_nvme_set_keys(const struct rpc_bdev_nvme_set_keys *params, struct plx_error *error)
{
	struct selection selection = { 0 };
	struct plx_auth_keys keys;

	if (plx_auth_keys_get(&keys, NULL, params->dhchap_key, params->dhchap_ctrlr_key, error))
		return NULL;
	struct group *group = group_find(params->name, error);
	int result = group ? 0 : -ENODEV;

	if (group) {
		plx_list_for_each(struct controller, controller, &group->controllers, link)
			selection_add(&selection, controller);
	}
	for (unsigned i = 0; i < selection.count; i++) {
		result = result ?: set_keys(selection.controllers[i], &keys, error);
		controller_put(selection.controllers[i]);
	}
	plx_auth_keys_put(&keys);
	return plx_rpc_status(result);
}
