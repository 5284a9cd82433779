/* What the PCI files of this library share. */
#pragma once

#include <pollux/env_pci.h>

/* pci_policy.c */
int pci_check_policy(const char *address, struct plx_error *error);
const char *pci_vf_token(void); /* "" for none */
