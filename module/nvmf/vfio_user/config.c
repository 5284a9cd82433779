/* The PCI configuration space: an Express endpoint with power management, MSI-X and a pin. */
#include "session.h"

enum {
	POWER = 0x40,
	MSIX = 0x50,
	EXPRESS = 0x60,
	CLASS_NVME = 0x010802,
	POWER_VERSION = 3,
	EXPRESS_VERSION = 2,
	ONE_SLOW_LANE = 0x11,
	PIN_A = 1,
};

/* A register: its value after a reset, and the bits that may be written. The rest read as zero. */
static const struct field {
	uint8_t offset, bytes;
	uint32_t initial, writable;
} fields[] = {
	{ PCI_VENDOR_ID, 2, VFIO_VENDOR_ID },
	{ PCI_DEVICE_ID, 2, VFIO_DEVICE_ID },
	{ PCI_COMMAND, 2, 0,
	  PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER | PCI_COMMAND_PARITY | PCI_COMMAND_SERR |
		  PCI_COMMAND_INTX_DISABLE },
	{ PCI_STATUS, 2, PCI_STATUS_CAP_LIST },
	{ PCI_CLASS_PROG, 3, CLASS_NVME },
	{ PCI_CACHE_LINE_SIZE, 1, 0, UINT8_MAX },
	{ PCI_BASE_ADDRESS_0, 4, PCI_BASE_ADDRESS_MEM_TYPE_64, ~(VFIO_BAR_BYTES - 1U) },
	{ PCI_BASE_ADDRESS_1, 4, 0, UINT32_MAX },
	{ PCI_BASE_ADDRESS_4, 4, 0, ~(VFIO_BAR_BYTES - 1U) },
	{ PCI_SUBSYSTEM_VENDOR_ID, 2, VFIO_VENDOR_ID },
	{ PCI_CAPABILITY_LIST, 1, POWER },
	{ PCI_INTERRUPT_LINE, 1, 0, UINT8_MAX },
	{ PCI_INTERRUPT_PIN, 1, PIN_A },

	{ POWER, 2, PCI_CAP_ID_PM | MSIX << 8 },
	{ POWER + PCI_PM_PMC, 2, POWER_VERSION },
	{ POWER + PCI_PM_CTRL, 2, PCI_PM_CTRL_NO_SOFT_RESET, PCI_PM_CTRL_STATE_MASK },

	{ MSIX, 2, PCI_CAP_ID_MSIX | EXPRESS << 8 },
	{ MSIX + PCI_MSIX_FLAGS, 2, 0, PCI_MSIX_FLAGS_ENABLE | PCI_MSIX_FLAGS_MASKALL },
	{ MSIX + PCI_MSIX_TABLE, 4, VFIO_MSIX_REGION },
	{ MSIX + PCI_MSIX_PBA, 4, VFIO_MSIX_PENDING_OFFSET | VFIO_MSIX_REGION },

	{ EXPRESS, 2, PCI_CAP_ID_EXP },
	{ EXPRESS + PCI_EXP_FLAGS, 2, EXPRESS_VERSION | PCI_EXP_TYPE_ENDPOINT << 4 },
	{ EXPRESS + PCI_EXP_DEVCAP, 4, PCI_EXP_DEVCAP_RBER | PCI_EXP_DEVCAP_FLR },
	{ EXPRESS + PCI_EXP_DEVCTL, 2, PCI_EXP_DEVCTL_READRQ_512B, PCI_EXP_DEVCTL_BCR_FLR - 1 },
	{ EXPRESS + PCI_EXP_LNKCAP, 4, ONE_SLOW_LANE },
	{ EXPRESS + PCI_EXP_LNKSTA, 2, ONE_SLOW_LANE },
};

static uint16_t word_at(const struct vfio_session *session, uint32_t offset)
{
	return session->config[offset] | session->config[offset + 1] << 8;
}

void vfio_config_reset(struct vfio_session *session)
{
	uint16_t last_vector = vfio_slot_count(session) - 1;

	for (size_t i = 0; i < PLX_COUNT_OF(fields); i++)
		memcpy(session->config + fields[i].offset, &fields[i].initial, fields[i].bytes);
	memcpy(session->config + MSIX + PCI_MSIX_FLAGS, &last_vector, sizeof(last_vector));
}

bool vfio_config_allows_dma(const struct vfio_session *session)
{
	return word_at(session, PCI_COMMAND) & PCI_COMMAND_MASTER;
}

bool vfio_config_masks_interrupts(const struct vfio_session *session)
{
	if (session->interrupts.uses_msix)
		return word_at(session, MSIX + PCI_MSIX_FLAGS) & PCI_MSIX_FLAGS_MASKALL;
	return word_at(session, PCI_COMMAND) & PCI_COMMAND_INTX_DISABLE;
}

void vfio_config_read(struct vfio_session *session, uint32_t offset, uint8_t *data, uint32_t bytes)
{
	for (uint32_t i = 0; i < bytes; i++) {
		data[i] = offset + i < sizeof(session->config) ? session->config[offset + i] : 0;
		if (offset + i == PCI_STATUS && vfio_pin_is_asserted(session))
			data[i] |= PCI_STATUS_INTERRUPT;
	}
}

static uint8_t writable_bits(uint32_t offset)
{
	for (size_t i = 0; i < PLX_COUNT_OF(fields); i++) {
		if (offset - fields[i].offset < fields[i].bytes)
			return fields[i].writable >> 8 * (offset - fields[i].offset);
	}
	return 0;
}

void vfio_config_write(struct vfio_session *session, uint32_t offset, const uint8_t *data,
		       uint32_t bytes)
{
	bool asks_for_reset = false;

	for (uint32_t at = offset; at < offset + bytes && at < sizeof(session->config); at++) {
		uint8_t value = data[at - offset], writable = writable_bits(at);

		session->config[at] = (session->config[at] & ~writable) | (value & writable);
		if (at == EXPRESS + PCI_EXP_DEVCTL + 1)
			asks_for_reset = value & PCI_EXP_DEVCTL_BCR_FLR >> 8;
	}
	if (asks_for_reset)
		vfio_function_reset(session);
	else
		vfio_queues_refresh(session);
}
