/* What the rest of the core asks about controllers behind a PCI function. */
#pragma once

#include "controller.h"

#include <pollux/nvmf_pci.h>

static inline const struct plx_nvmf_pci_ops *nvmf_pci_ops(const struct nvmf_controller *controller)
{
	return controller->port->base.transport->ops->pci;
}

/* `traddr` is a path; `trsvcid`, which may be NULL, means nothing and is kept as given. */
int nvmf_pci_address_parse(struct plx_nvmf_address *address, const char *traddr,
			   const char *trsvcid, struct plx_error *error);
/* Fails unless the subsystem may listen on the port, which it has counted itself on. */
int nvmf_pci_check_listener(const struct nvmf_subsystem *subsystem, const struct nvmf_port *port,
			    struct plx_error *error);
/* The NQN that stands for whatever is at this path. */
void nvmf_pci_name(const char *path, const char *role, struct plx_uuid *uuid,
		   char nqn[NVMF_NQN_BYTES]);

uint16_t nvmf_pci_command(struct nvmf_controller *controller, struct plx_nvmf_request *request);
/* Turns a fabric's Identify Controller data into a PCI function's. */
void nvmf_pci_identify(const struct nvmf_controller *controller, struct plx_nvme_id_ctrl *id);
/* Adds the transport's keys, if there are any, and returns `description`. */
json_t *nvmf_pci_describe(const struct nvmf_controller *controller, json_t *description);
