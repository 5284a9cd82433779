/* What a controller tells its host of reservations that others changed. */
#include "sharing.h"

#define MASKABLE                                                                     \
	(1 << PLX_NVME_REGISTRATION_PREEMPTED | 1 << PLX_NVME_RESERVATION_RELEASED | \
	 1 << PLX_NVME_RESERVATION_PREEMPTED)

struct nvmf_notices *nvmf_notices_of(struct nvmf_controller *controller)
{
	if (!controller->notices)
		controller->notices =
			calloc(1, sizeof(*controller->notices) +
					  controller->subsystem->options.max_namespaces);
	return controller->notices;
}

void nvmf_notice_send(struct nvmf_controller *controller, uint32_t nsid,
		      enum plx_nvme_reservation_notice_type type)
{
	bool is_wanted = type && nvmf_controller_namespace(controller, nsid);
	struct nvmf_notices *notices = is_wanted ? nvmf_notices_of(controller) : NULL;

	if (!notices || notices->masks[nsid - 1] >> type & 1)
		return;
	/* With no room, the last one's number jumps, which shows the host that some were lost. */
	if (notices->count < NVMF_MAX_NOTICES)
		notices->unread[notices->count++] =
			(struct nvmf_notice){ .nsid = nsid, .type = type };
	notices->unread[notices->count - 1].number = ++notices->last_number;
	nvmf_event_raise(controller, NVMF_EVENT_RESERVATION);
}

void nvmf_notice_log(struct nvmf_controller *controller, struct nvmf_log_window *window)
{
	struct nvmf_notices *notices = controller->notices;
	struct plx_nvme_reservation_notice page = { 0 };

	if (notices && notices->count && nvmf_log_shows(window, 0, sizeof(page))) {
		page.number = notices->unread[0].number;
		page.type = notices->unread[0].type;
		page.nsid = notices->unread[0].nsid;
		page.more_count = --notices->count;
		memmove(notices->unread, notices->unread + 1,
			notices->count * sizeof(notices->unread[0]));
	}
	nvmf_log_write(window, 0, &page, sizeof(page));
}

uint16_t nvmf_notice_mask_get(struct nvmf_controller *controller, struct plx_nvmf_request *request)
{
	uint32_t nsid = request->sqe.nsid;

	if (!nvmf_controller_namespace(controller, nsid))
		return nsid == PLX_NVME_NSID_ALL ? NVMF_BAD_FIELD : NVMF_BAD_NAMESPACE;
	request->result = controller->notices ? controller->notices->masks[nsid - 1] : 0;
	return PLX_NVME_SUCCESS;
}

uint16_t nvmf_notice_mask_set(struct nvmf_controller *controller, struct plx_nvmf_request *request)
{
	uint32_t nsid = request->sqe.nsid;
	uint8_t mask = request->sqe.cdw11 & MASKABLE;

	if (nsid != PLX_NVME_NSID_ALL && !nvmf_controller_namespace(controller, nsid))
		return NVMF_BAD_NAMESPACE;
	struct nvmf_notices *notices = nvmf_notices_of(controller);
	if (!notices)
		return PLX_NVME_INTERNAL_ERROR;
	if (nsid == PLX_NVME_NSID_ALL)
		memset(notices->masks, mask, controller->subsystem->options.max_namespaces);
	else
		notices->masks[nsid - 1] = mask;
	return PLX_NVME_SUCCESS;
}
