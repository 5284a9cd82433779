/* PCI functions driven from user space, through vfio-pci or uio_pci_generic. */
#pragma once

#include <pollux/env.h>

#define PLX_PCI_ADDRESS_BYTES 20

/*
 * Takes "0000:60:00.0", "60:00.0" or "0000.60.00.0" and writes the first of these spellings.
 * `address` may be `text`.
 */
bool plx_pci_parse_address(char address[PLX_PCI_ADDRESS_BYTES], const char *text);

/* ---- Which devices may be taken. Set these before anything else here is used. ---- */

/* Each may be repeated; they exclude each other. */
int plx_pci_allow(const char *address, struct plx_error *error);
int plx_pci_block(const char *address, struct plx_error *error);
void plx_pci_disable(void);
/* The UUID that VFIO demands for an SR-IOV function. */
int plx_pci_set_vf_token(const char *uuid, struct plx_error *error);
