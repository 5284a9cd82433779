/* Finds I/O commands that have taken too long. The timer runs only while some are in flight. */
#include "core.h"

enum { CHECKS_PER_TIMEOUT = 4, MIN_CHECK_US = 1000 };

static void act_on_timeout(struct plx_nvme_qpair *qpair, struct nvme_slot *slot)
{
	const struct plx_nvme_info *info = &qpair->ctrlr->info;
	enum plx_nvme_timeout_action action = info->options.timeout_action;
	double seconds = (double)info->options.io_timeout_us / 1e6;

	if (action == PLX_NVME_TIMEOUT_RESET ||
	    (action == PLX_NVME_TIMEOUT_ABORT && slot->timeouts)) {
		nvme_qpair_fail(qpair, "command 0x%02x on queue %u had no answer in %g s",
				slot->opcode, qpair->id, seconds);
		return;
	}
	if (slot->timeouts)
		return;
	slot->timeouts = 1;
	slot->submitted_ticks = plx_now();
	plx_log_limited(PLX_LOG_WARNING,
			"NVMe controller %s: command 0x%02x on queue %u had no answer in %g s",
			info->trid.traddr, slot->opcode, qpair->id, seconds);
	if (action == PLX_NVME_TIMEOUT_ABORT)
		nvme_abort_later(qpair, slot->cid);
}

static void check_timeouts(struct plx_timer *timer)
{
	struct plx_nvme_qpair *qpair =
		plx_container_of(timer, struct plx_nvme_qpair, timeout_timer);
	uint64_t limit_ticks = plx_ticks_from_us(qpair->ctrlr->info.options.io_timeout_us);

	if (!qpair->outstanding) {
		qpair->needs_timer = true;
		return;
	}
	for (unsigned i = 0; i + 1 < qpair->entries; i++) {
		struct nvme_slot *slot = &qpair->slots[i];

		if (qpair->gate == NVME_GATE_CLOSED)
			return;
		if (slot->request && plx_now() - slot->submitted_ticks > limit_ticks)
			act_on_timeout(qpair, slot);
	}
	nvme_timeouts_start(qpair);
}

void nvme_timeouts_start(struct plx_nvme_qpair *qpair)
{
	uint64_t timeout_us = qpair->ctrlr->info.options.io_timeout_us;

	qpair->needs_timer = false;
	qpair->timeout_timer.fire = check_timeouts;
	plx_timer_start(&qpair->timeout_timer,
			plx_max(timeout_us / CHECKS_PER_TIMEOUT, MIN_CHECK_US));
}
