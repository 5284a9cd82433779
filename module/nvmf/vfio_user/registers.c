/* BAR 0: the controller's registers and its doorbells. */
#include "session.h"

enum { AQA_MASK = 0x0fff0fff };

static uint32_t read_shared(const struct vfio_session *session, uint32_t offset)
{
	return plx_nvmf_pci_read(&session->admin_sq.nvmf, offset);
}

/* ---- Enabling and reset ---- */

static bool admin_is_idle(void *arg)
{
	struct vfio_session *session = arg;

	return !vfio_cq_has_pending(&session->admin_cq, NULL);
}

/* The core keeps "ready" set until the disks have ended their I/O; admin commands are brief. */
static void disable(struct vfio_session *session, uint32_t cc)
{
	session->interrupts.pin_mask = session->interrupts.coalescing = 0;
	for (uint32_t i = 0; i < vfio_slot_count(session); i++)
		session->interrupts.vectors[i].skips_coalescing = false;
	vfio_queues_disable(session);
	plx_nvmf_pci_configure(&session->admin_sq.nvmf, cc, true);
	vfio_session_wait(session, admin_is_idle);
}

static void write_configuration(struct vfio_session *session, uint32_t cc)
{
	bool was_enabled = read_shared(session, PLX_NVME_REG_CC) & PLX_NVME_CC_ENABLE;
	bool is_enabled = cc & PLX_NVME_CC_ENABLE;

	if (was_enabled && !is_enabled)
		disable(session, cc);
	else
		plx_nvmf_pci_configure(&session->admin_sq.nvmf, cc,
				       was_enabled || !is_enabled || vfio_queues_enable(session));
}

static bool has_stopped(void *session)
{
	return !(read_shared(session, PLX_NVME_REG_CSTS) & PLX_NVME_CSTS_READY);
}

/* The client's memory and eventfds stay. */
void vfio_function_reset(struct vfio_session *session)
{
	write_configuration(session, 0);
	if (!vfio_session_wait(session, has_stopped))
		return;
	session->aqa = session->asq = session->acq = 0;
	session->interrupts.pin_mask = 0;
	session->interrupts.pin_is_masked = false;
	for (uint32_t i = 0; i < vfio_slot_count(session); i++)
		session->interrupts.vectors[i] =
			(struct vfio_vector){ .fd = session->interrupts.vectors[i].fd };
	vfio_config_reset(session);
}

/* ---- Registers ---- */

uint32_t vfio_register_read(struct vfio_session *session, uint32_t offset)
{
	switch (offset) {
	case PLX_NVME_REG_INTMS:
	case PLX_NVME_REG_INTMC:
		return session->interrupts.pin_mask;
	case PLX_NVME_REG_AQA:
		return session->aqa;
	case PLX_NVME_REG_ASQ:
	case PLX_NVME_REG_ASQ + 4:
		return session->asq >> 8 * (offset - PLX_NVME_REG_ASQ);
	case PLX_NVME_REG_ACQ:
	case PLX_NVME_REG_ACQ + 4:
		return session->acq >> 8 * (offset - PLX_NVME_REG_ACQ);
	default:
		return read_shared(session, offset);
	}
}

static void write_address(uint64_t *address, uint32_t at, uint32_t value)
{
	memcpy((char *)address + at, &value, sizeof(value));
	*address &= ~(PLX_PAGE_BYTES - 1);
}

static void set_pin_mask(struct vfio_session *session, uint32_t mask)
{
	session->interrupts.pin_mask = mask;
	vfio_queues_refresh(session);
}

void vfio_register_write(struct vfio_session *session, uint32_t offset, uint32_t value)
{
	switch (offset) {
	case PLX_NVME_REG_INTMS:
		set_pin_mask(session, session->interrupts.pin_mask | value);
		break;
	case PLX_NVME_REG_INTMC:
		set_pin_mask(session, session->interrupts.pin_mask & ~value);
		break;
	case PLX_NVME_REG_CC:
		write_configuration(session, value);
		break;
	case PLX_NVME_REG_AQA:
		session->aqa = value & AQA_MASK;
		break;
	case PLX_NVME_REG_ASQ:
	case PLX_NVME_REG_ASQ + 4:
		write_address(&session->asq, offset - PLX_NVME_REG_ASQ, value);
		break;
	case PLX_NVME_REG_ACQ:
	case PLX_NVME_REG_ACQ + 4:
		write_address(&session->acq, offset - PLX_NVME_REG_ACQ, value);
		break;
	default:
		break;
	}
}

/* ---- Doorbells ---- */

void vfio_doorbell_write(struct vfio_session *session, uint32_t index, uint32_t value)
{
	struct vfio_slot slot = { 0 };
	bool is_head = index % 2;

	session->doorbell_count++;
	if (index / 2 < vfio_slot_count(session))
		slot = session->slots[index / 2];
	if (is_head ? !slot.cq : !slot.sq) {
		vfio_session_complain(session, PLX_NVME_ERROR_NO_SUCH_DOORBELL);
	} else if (value >= (is_head ? slot.cq->entries : slot.sq->entries)) {
		vfio_session_complain(session, PLX_NVME_ERROR_BAD_DOORBELL_VALUE);
	} else {
		/* Pairs with vfio_doorbell_read(). A queue that has a shadow reads only that. */
		__atomic_store_n(&session->doorbells[index], value, __ATOMIC_RELEASE);
		vfio_cq_wake(is_head ? slot.cq : slot.sq->cq);
	}
}
