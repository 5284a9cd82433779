/* What each host has done: the hooks that count it, and those that keep it when queues go. */
#pragma once

#include "controller.h"

/* On the reactor, when the core has the status of a command. */
static inline void nvmf_account_answer(const struct plx_nvmf_request *request, uint16_t status)
{
	if (!request->queue->reports_sent)
		plx_nvmf_request_sent(request, status);
}

/* In a control task, before the object is freed. */
void nvmf_account_retire_queue(const struct plx_nvmf_queue *queue);
void nvmf_account_forget_subsystem(const struct nvmf_subsystem *subsystem);

/* In a control task. Adds all that its hosts have done to `sum`, and returns their I/O queues. */
unsigned nvmf_account_add_subsystem(const struct nvmf_subsystem *subsystem, struct plx_meter *sum);
