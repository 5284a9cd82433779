/*
 * How an NVMe transport's ports and queues pause, and pass to another daemon (see handover.h).
 *
 * The core carries controllers and its own part of each queue, and calls these for the rest. A
 * controller goes whole or not at all: if one of its queues cannot, the host is named in the plan,
 * its queues pause with the others, and it reconnects once the old daemon has gone.
 */
#pragma once

#include <pollux/handover.h>
#include <pollux/nvmf_transport.h>

struct plx_nvmf_handover_ops {
	/* ---- In a control task. These must not yield. ---- */

	/*
	 * Optional; in the plan. `listen` finds the record by plx_nvmf_port_inherited(), and must
	 * accept nothing before the commit. Without it, the old daemon calls `unlisten` after the
	 * commit, and only then does the new one call `listen`; the old one should still add no
	 * queue meanwhile, or it will be closed.
	 */
	void (*export_port)(struct plx_nvmf_port *port, struct plx_record *record);
	/* Optional. A few words, such as "TLS", if this queue cannot be exported; otherwise NULL.
	 */
	const char *(*obstacle)(struct plx_nvmf_queue *queue);
	/* A zeroed queue, or the one that the transport's own part has built; NULL for no memory.
	 * It may choose the `reactor`. */
	struct plx_nvmf_queue *(*create_queue)(struct plx_nvmf_port *port,
					       struct plx_record *record);

	/* ---- On the queue's reactor, while a task waits with the lock ---- */

	/*
	 * Required. Takes and executes no more commands; those that are pending still `complete`,
	 * and `disconnect` may still be called. `resume` undoes it, or follows `import_queue`.
	 */
	void (*pause)(struct plx_nvmf_queue *queue);
	void (*resume)(struct plx_nvmf_queue *queue);
	/*
	 * Without these two and `create_queue`, every host reconnects. The queue is paused, and has
	 * no pending request but those of plx_nvmf_queue_visit_parked(). Exporting changes nothing.
	 * Importing takes the place of `start`, and leaves it paused, with the core's part
	 * restored.
	 */
	void (*export_queue)(struct plx_nvmf_queue *queue, struct plx_record *record);
	void (*import_queue)(struct plx_nvmf_queue *queue, struct plx_record *record);
};

/* In `listen`: what `export_port` wrote, or NULL unless this daemon is taking over. */
struct plx_record *plx_nvmf_port_inherited(const struct plx_nvmf_port *port);

/*
 * In `export_queue`: the requests that were executed and only wait, for an event or for the other
 * half of a fused pair. Export each, with any data from the host, to be executed again at `resume`.
 */
void plx_nvmf_queue_visit_parked(struct plx_nvmf_queue *queue,
				 void (*visit)(struct plx_nvmf_request *request, void *arg),
				 void *arg);

/* In `export_queue`, for a request that is prepared or parked. */
void plx_nvmf_request_export(const struct plx_nvmf_request *request, struct plx_record *record);
/*
 * In `import_queue`, in any order and in place of prepare: set `queue` first. Returns 0, or the
 * status to answer with once the host has sent its data. `length` and `direction` are set anyway.
 */
uint16_t plx_nvmf_request_import(struct plx_nvmf_request *request, struct plx_record *record);
/* Instead, for one that had failed and is only to be answered: set `queue` and `sqe` first. */
void plx_nvmf_request_import_failed(struct plx_nvmf_request *request);
