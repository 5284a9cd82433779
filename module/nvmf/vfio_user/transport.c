/* The VFIOUSER transport, as the NVMe controller sees it. */
#include "session.h"

/* For Identify: SGLs with no alignment rule, which may describe more than the command moves. */
enum { SGLS = PLX_NVME_SGLS_SUPPORTED | 1 << 18 };

PLX_LOG_FLAG(vfio_user);

static int check_options(struct plx_nvmf_transport *transport, struct plx_error *error)
{
	if (transport->options.max_io_queues <= VFIO_MAX_IO_QUEUES)
		return 0;
	return plx_fail(error, -EINVAL, "out_of_range", "max_io_qpairs_per_ctrlr",
			"A vfio-user controller has at most %d I/O queues.", VFIO_MAX_IO_QUEUES);
}

/* A queue is polled once it has joined its completion queue. */
static void start(struct plx_nvmf_queue *queue)
{
}

static void disconnect(struct plx_nvmf_queue *queue)
{
	struct vfio_sq *sq = vfio_sq_of(queue);
	struct vfio_session *session = sq->cq->session;

	sq->is_closed = true;
	sq->ring = NULL;
	if (sq != &session->admin_sq)
		return;
	session->is_ending = true;
	plx_poller_stop(&session->poller);
	plx_log_info("vfio-user %s: its client has gone", session->name);
}

/* A UNIX socket's client has no address. */
static void describe_queue(struct plx_nvmf_queue *queue, struct plx_nvmf_address *local,
			   struct plx_nvmf_address *peer)
{
	*local = queue->port->address;
}

struct count {
	const uint64_t *counter;
	uint64_t sum;
};

static void add_here(void *arg)
{
	struct count *count = arg;

	count->sum += *count->counter;
}

static void describe(struct plx_nvmf_queue *admin, json_t *description)
{
	struct vfio_session *session = vfio_session_of(admin);
	struct count doorbells = { &session->doorbell_count };
	struct count interrupts = { .sum = session->past_interrupt_count };

	plx_reactor_call(vfio_home(session), add_here, &doorbells);
	plx_list_for_each(struct vfio_cq, cq, &session->cqs, link) {
		interrupts.counter = &cq->interrupt_count;
		plx_reactor_call(cq->reactor, add_here, &interrupts);
	}
	json_object_update_new(description,
			       json_pack("{sb sI sI}", "shadow_doorbells", session->has_shadow,
					 "doorbell_writes", (json_int_t)doorbells.sum, "interrupts",
					 (json_int_t)interrupts.sum));
}

static bool has_left(struct plx_nvmf_queue *admin)
{
	return vfio_session_has_left(vfio_session_of(admin));
}

static const struct plx_nvmf_pci_ops pci_ops = { .vendor_id = VFIO_VENDOR_ID,
						 .command = vfio_admin_command,
						 .feature = vfio_interrupts_feature,
						 .describe = describe,
						 .has_left = has_left };

PLX_NVMF_TRANSPORT(vfio_user, .name = "VFIOUSER", .trtype = PLX_NVMF_TRTYPE_INTRA_HOST,
		   .sgls = SGLS, .pci = &pci_ops, .handover = &vfio_handover_ops,
		   .init = check_options, .listen = vfio_listen, .unlisten = vfio_unlisten,
		   .destroy = vfio_queue_destroy, .start = start, .complete = vfio_request_complete,
		   .disconnect = disconnect, .describe_queue = describe_queue);
