/* What an INI configuration says about the process. The command line comes first. */
#include "internal.h"

#include <pollux/env_pci.h>
#include <pollux/rpc_ini.h>

static int apply_each(json_t *addresses, int (*apply)(const char *, struct plx_error *),
		      struct plx_error *error)
{
	int result = 0;

	for (size_t i = 0; i < json_array_size(addresses) && !result; i++)
		result = apply(json_string_value(json_array_get(addresses, i)), error);
	return result;
}

static int apply_flags(struct plx_app_options *options, json_t *flags, struct plx_error *error)
{
	if (!options->cpumask && !options->lcores)
		options->cpumask = json_string_value(json_object_get(flags, "cpumask"));
	if (!options->rpc_socket && !options->wait_for_rpc) {
		options->rpc_socket = json_string_value(json_object_get(flags, "rpc_socket"));
		options->no_rpc_server |= json_is_true(json_object_get(flags, "no_rpc_server"));
	}
	if (json_is_true(json_object_get(flags, "no_pci")))
		plx_pci_disable();
	return apply_each(json_object_get(flags, "pci_allowed"), plx_pci_allow, error)
		       ?: apply_each(json_object_get(flags, "pci_blocked"), plx_pci_block, error);
}

int app_read_config(struct plx_app_options *options, json_t **config, struct plx_error *error)
{
	static json_t *flags; /* kept, as the options point into it */

	if (!options->config_file)
		return 0;
	*config = plx_rpc_config_read_with_flags(options->config_file, &flags, error);
	/* The running configuration replaces the file's, which need not even be there any more. */
	if (options->takes_over) {
		json_decref(*config);
		*config = NULL;
		return apply_flags(options, flags, error);
	}
	return *config ? apply_flags(options, flags, error) : error->code;
}
