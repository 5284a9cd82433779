/* What a listener must have in common with the port that a host asks, to be in that host's log. */
#include "sharing.h"

#include "rpc_schema.h"

#include <strings.h>

enum { SAME_TRANSPORT = 1 << 0, SAME_ADDRESS = 1 << 1, SAME_PORT = 1 << 2, ANY = 1 << 3 };

static int parse_list(unsigned *filter, const char *list, const char *field,
		      struct plx_error *error)
{
	static const char *const words[] = { "transport", "address", "svcid", "match_any" };

	do {
		size_t length = strcspn(list, ","), i = 0;

		while (i < PLX_COUNT_OF(words) &&
		       (strlen(words[i]) != length || strncasecmp(words[i], list, length) != 0))
			i++;
		if (i < PLX_COUNT_OF(words))
			*filter |= 1U << i;
		if (i == PLX_COUNT_OF(words) || *filter > ANY)
			return nvmf_refuse(error, "invalid_value", field,
					   "%s is either match_any, or some of transport, address "
					   "and svcid.",
					   field);
		list += length;
	} while (*list++);
	return 0;
}

int nvmf_discovery_filter_parse(unsigned *filter, const struct rpc_nvmf_set_config *params,
				struct plx_error *error)
{
	const struct plx_rpc_strings *list = &params->discovery_filters;

	*filter = 0;
	if (parse_list(filter, params->discovery_filter, "discovery_filter", error))
		return -EINVAL;
	if (list->count)
		*filter = 0;
	for (size_t i = 0; i < list->count; i++) {
		if (parse_list(filter, list->items[i], "discovery_filters", error))
			return -EINVAL;
	}
	return 0;
}

bool nvmf_discovery_filter_passes(const struct nvmf_port *listed, const struct nvmf_port *asked,
				  const struct plx_nvmf_address *reached)
{
	const struct plx_nvmf_address *address = &listed->base.address;
	unsigned filter = nvmf_target.discovery_filter;
	bool has_address = nvmf_address_is_wildcard(address)
				   ? address->adrfam == reached->adrfam
				   : !strcmp(address->traddr, reached->traddr);

	return (!(filter & SAME_TRANSPORT) || listed->base.transport == asked->base.transport) &&
	       (!(filter & SAME_ADDRESS) || has_address || listed == asked) &&
	       (!(filter & SAME_PORT) || !strcmp(address->trsvcid, asked->base.address.trsvcid));
}
