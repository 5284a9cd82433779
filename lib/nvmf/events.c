/* Asynchronous events, and Abort, which can end the requests that wait for them. */
#include "controller.h"

static const struct event {
	uint32_t enable_bit; /* only a notice has one; any other event is always reported */
	uint8_t notice, log;
	enum nvmf_audience audience;
	enum plx_nvme_event_type type; /* unless it is a notice */
} events[NVMF_EVENT_COUNT] = {
	[NVMF_EVENT_NO_SUCH_DOORBELL] = { 0, PLX_NVME_ERROR_NO_SUCH_DOORBELL, PLX_NVME_LOG_ERROR,
					  NVMF_FOR_PCI },
	[NVMF_EVENT_BAD_DOORBELL_VALUE] = { 0, PLX_NVME_ERROR_BAD_DOORBELL_VALUE,
					    PLX_NVME_LOG_ERROR, NVMF_FOR_PCI },
	[NVMF_EVENT_NS_CHANGED] = { PLX_NVME_EVENTS_NS_CHANGED, PLX_NVME_NOTICE_NS_CHANGED,
				    PLX_NVME_LOG_CHANGED_NS, NVMF_FOR_IO },
	[NVMF_EVENT_ANA_CHANGED] = { PLX_NVME_EVENTS_ANA_CHANGED, PLX_NVME_NOTICE_ANA_CHANGED,
				     PLX_NVME_LOG_ANA, NVMF_FOR_ANA },
	[NVMF_EVENT_RESERVATION] = { 0, 0, PLX_NVME_LOG_RESERVATION, NVMF_FOR_IO,
				     PLX_NVME_EVENT_IO_SPECIFIC },
	[NVMF_EVENT_DISCOVERY_CHANGED] = { PLX_NVME_EVENTS_DISCOVERY_CHANGED,
					   PLX_NVME_NOTICE_DISCOVERY_CHANGED,
					   PLX_NVME_LOG_DISCOVERY, NVMF_FOR_DISCOVERY },
};

uint32_t nvmf_events_supported(const struct nvmf_controller *controller)
{
	uint32_t supported = 0;

	for (size_t i = 0; i < NVMF_EVENT_COUNT; i++) {
		if (nvmf_controller_is_in(controller, events[i].audience))
			supported |= events[i].enable_bit;
	}
	return supported;
}

static void end_request(struct plx_nvmf_request **slot, uint16_t status, uint32_t result)
{
	(*slot)->result = result;
	nvmf_request_answer(*slot, status);
	*slot = NULL;
}

/* The first slot that holds a request, or the first that does not; NULL if there is none. */
static struct plx_nvmf_request **find_slot(struct nvmf_controller *controller, bool is_taken)
{
	for (size_t i = 0; i < NVMF_MAX_ASYNC_REQUESTS; i++) {
		if ((controller->async_requests[i] != NULL) == is_taken)
			return &controller->async_requests[i];
	}
	return NULL;
}

static void report_pending_events(struct nvmf_controller *controller)
{
	for (size_t i = 0; i < NVMF_EVENT_COUNT; i++) {
		struct plx_nvmf_request **slot = find_slot(controller, true);

		if (!slot || !controller->event_is_pending[i] || controller->event_is_masked[i])
			continue;
		controller->event_is_pending[i] = false;
		controller->event_is_masked[i] = true;
		end_request(slot, PLX_NVME_SUCCESS,
			    PLX_NVME_EVENT(events[i].enable_bit ? PLX_NVME_EVENT_NOTICE
								: events[i].type,
					   events[i].notice, events[i].log));
	}
}

void nvmf_event_raise(struct nvmf_controller *controller, enum nvmf_event event)
{
	if (events[event].enable_bit & ~controller->features.async_events)
		return;
	controller->event_is_pending[event] = true;
	report_pending_events(controller);
}

void nvmf_event_clear(struct nvmf_controller *controller, uint8_t log)
{
	for (size_t i = 0; i < NVMF_EVENT_COUNT; i++) {
		if (events[i].log == log)
			controller->event_is_pending[i] = controller->event_is_masked[i] = false;
	}
	if (log == PLX_NVME_LOG_CHANGED_NS)
		memset(controller->namespace_has_changed, 0,
		       controller->subsystem->highest_nsid * sizeof(bool));
}

void nvmf_events_reset(struct nvmf_controller *controller)
{
	struct plx_nvmf_request **slot;

	while ((slot = find_slot(controller, true)))
		end_request(slot, PLX_NVME_ABORTED_SQ_DELETION, 0);
	for (size_t i = 0; i < NVMF_EVENT_COUNT; i++)
		nvmf_event_clear(controller, events[i].log);
	free(controller->notices);
	controller->notices = NULL;
}

uint16_t nvmf_async_event(struct nvmf_controller *controller, struct plx_nvmf_request *request)
{
	struct plx_nvmf_request **slot = find_slot(controller, false);

	if (!slot)
		return PLX_NVME_ASYNC_EVENT_LIMIT_EXCEEDED | PLX_NVME_DNR;
	*slot = request;
	report_pending_events(controller);
	return PLX_NVMF_PENDING;
}

static bool abort_async_request(struct nvmf_controller *controller, uint16_t cid)
{
	for (size_t i = 0; i < NVMF_MAX_ASYNC_REQUESTS; i++) {
		struct plx_nvmf_request **slot = &controller->async_requests[i];

		if (*slot && (*slot)->sqe.cid == cid) {
			end_request(slot, PLX_NVME_ABORTED_BY_REQUEST, 0);
			return true;
		}
	}
	return false;
}

/* A command that a disk already has is left to finish, and the result says "not aborted". */
uint16_t nvmf_abort(struct nvmf_controller *controller, struct plx_nvmf_request *request)
{
	uint16_t qid = request->sqe.abort.sqid, cid = request->sqe.abort.cid;
	struct plx_nvmf_queue *queue = nvmf_controller_find_queue(controller, qid);
	bool is_aborted = (qid == 0 && abort_async_request(controller, cid)) ||
			  (queue && nvmf_queue_abort(queue, cid));

	request->result = !is_aborted;
	return PLX_NVME_SUCCESS;
}
