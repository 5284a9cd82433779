/* Ports in a takeover. */
#include "target.h"

#include <pollux/nvmf_handover.h>

struct plx_record *plx_nvmf_port_inherited(const struct plx_nvmf_port *port)
{
	return NULL;
}
