/* PCI addresses, and which of them the user lets this process take. */
#include "pci.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static enum { TAKE_ANY, TAKE_LISTED, TAKE_UNLISTED } policy;
static struct plx_names listed;
static bool is_disabled;
static char vf_token[PLX_UUID_TEXT_BYTES];

bool plx_pci_parse_address(char address[PLX_PCI_ADDRESS_BYTES], const char *text)
{
	unsigned long parts[5] = { 0 };
	size_t count = 0;

	for (;; text++) {
		size_t digits = strspn(text, "0123456789abcdefABCDEF");

		if (!digits || digits > 8 || count == 4)
			return false;
		parts[++count] = strtoul(text, NULL, 16);
		text += digits;
		if (*text != ':' && *text != '.')
			break;
	}
	if (*text || count < 3)
		return false;
	/* With three parts, the zero before them is the domain. */
	const unsigned long *part = &parts[count - 3];
	if (part[1] > 0xff || part[2] > 0x1f || part[3] > 7)
		return false;
	snprintf(address, PLX_PCI_ADDRESS_BYTES, "%04x:%02x:%02x.%x", (uint32_t)part[0],
		 (uint8_t)part[1], (uint8_t)part[2], (uint8_t)part[3]);
	return true;
}

static int add_to_list(unsigned kind, const char *flag, const char *text, struct plx_error *error)
{
	char address[PLX_PCI_ADDRESS_BYTES];

	if (!plx_pci_parse_address(address, text))
		return plx_fail(error, -EINVAL, "invalid_value", flag,
				"'%.64s' is not a PCI address, such as 0000:60:00.0.", text);
	if (policy != TAKE_ANY && policy != kind)
		return plx_fail(error, -EINVAL, "conflicting_flags", flag,
				"Give either --pci-allowed or --pci-blocked, not both.");
	policy = kind;
	if (plx_names_add(&listed, address, &listed) == -ENOMEM)
		return plx_fail_no_memory(error);
	return 0;
}

int plx_pci_allow(const char *address, struct plx_error *error)
{
	return add_to_list(TAKE_LISTED, "pci-allowed", address, error);
}

int plx_pci_block(const char *address, struct plx_error *error)
{
	return add_to_list(TAKE_UNLISTED, "pci-blocked", address, error);
}

void plx_pci_disable(void)
{
	is_disabled = true;
}

int plx_pci_set_vf_token(const char *uuid, struct plx_error *error)
{
	struct plx_uuid parsed;

	if (!plx_uuid_parse(&parsed, uuid))
		return plx_fail(error, -EINVAL, "invalid_value", "vfio-vf-token",
				"'%.64s' is not a UUID.", uuid);
	plx_uuid_format(&parsed, vf_token);
	return 0;
}

const char *pci_vf_token(void)
{
	return vf_token;
}

int pci_check_policy(const char *address, struct plx_error *error)
{
	bool is_listed = plx_names_find(&listed, address);
	const char *obstacle = NULL;

	if (is_disabled)
		obstacle = "--no-pci (-u) forbids all PCI access";
	else if (policy == TAKE_LISTED && !is_listed)
		obstacle = "no --pci-allowed (-A) names it";
	else if (policy == TAKE_UNLISTED && is_listed)
		obstacle = "--pci-blocked (-B) names it";
	if (!obstacle)
		return 0;
	return plx_fail(error, -EPERM, "pci_not_allowed", "traddr",
			"PCI device %s may not be used: %s.", address, obstacle);
}
