/* The model's devices, and the verbs that make and free things on them. */
#include "rdma_model_parts.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { MAX_REGIONS = 4096 };

const struct rdma_model_limits rdma_model_ample = { .max_qp_wr = 32768,
						    .max_sge = RDMA_MODEL_MAX_SGES,
						    .max_cqe = 1 << 22,
						    .max_srq_wr = 32767,
						    .read_depth = 16,
						    .inline_bytes = RDMA_MODEL_MAX_INLINE,
						    .can_invalidate = true,
						    .can_resize = true };
struct rdma_model_switches rdma_model;
struct plx_list model_pairs = PLX_LIST_INIT(model_pairs);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct device *devices[RDMA_MODEL_DEVICES];
static struct region *regions[MAX_REGIONS];
static struct plx_list srqs = PLX_LIST_INIT(srqs);

void model_complain(const char *text)
{
	fprintf(stderr, "The RDMA model objects: %s\n", text);
	abort();
}

int model_lock(void)
{
	return pthread_mutex_lock(&lock);
}

void model_unlock(int *unused)
{
	pthread_mutex_unlock(&lock);
}

void *model_allocate(size_t bytes)
{
	bytes = plx_round_up(bytes, PLX_CACHE_LINE);
	void *memory = aligned_alloc(PLX_CACHE_LINE, bytes);

	RULE(memory, "it has run out of memory");
	return memset(memory, 0, bytes);
}

static void *refuse(int cause)
{
	errno = cause;
	return NULL;
}

static uint32_t mask_for(uint32_t entries)
{
	return entries < 2 ? 0 : UINT32_MAX >> __builtin_clz(entries - 1);
}

/* ---- Mailboxes ---- */

void mailbox_open(struct mailbox *mailbox)
{
	mailbox->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC | EFD_NONBLOCK);
	plx_list_init(&mailbox->letters);
}

struct letter *mailbox_post(struct mailbox *mailbox, const void *subject)
{
	struct letter *letter = model_allocate(sizeof(*letter));

	letter->subject = subject;
	plx_list_append(&mailbox->letters, &letter->link);
	eventfd_write(mailbox->fd, 1);
	return letter;
}

struct letter *mailbox_take(struct mailbox *mailbox)
{
	eventfd_t one;

	eventfd_read(mailbox->fd, &one);
	return plx_list_pop(&mailbox->letters, struct letter, link) ?: refuse(EAGAIN);
}

void mailbox_forget(struct mailbox *mailbox, const void *subject)
{
	plx_list_for_each_safe(struct letter, letter, &mailbox->letters, link) {
		if (letter->subject == subject) {
			plx_list_remove(&letter->link);
			free(letter);
		}
	}
}

/* ---- Devices ---- */

struct device *model_device(unsigned number)
{
	struct device *device = number < RDMA_MODEL_DEVICES ? devices[number] : NULL;

	return device && !device->is_unplugged ? device : NULL;
}

void rdma_model_plug(unsigned number, const struct rdma_model_limits *limits)
{
	struct device *device = model_allocate(sizeof(*device));
	LOCKED;

	mailbox_open(&device->events);
	device->context = (struct ibv_context){ .device = &device->identity,
						.ops = model_data_path,
						.cmd_fd = eventfd(0, EFD_CLOEXEC),
						.async_fd = device->events.fd,
						.num_comp_vectors = 1 };
	device->identity.transport_type = limits->is_iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
	snprintf(device->identity.name, sizeof(device->identity.name), "model%u", number);
	device->limits = *limits;
	device->older = devices[number];
	devices[number] = device;
}

void rdma_model_unplug(unsigned number)
{
	LOCKED;

	devices[number]->is_unplugged = true;
	model_report_removal(devices[number]);
}

bool rdma_model_is_open(unsigned number)
{
	return (fcntl(devices[number]->context.cmd_fd, F_GETFL) & O_ACCMODE) == O_RDWR;
}

void rdma_model_break(unsigned number)
{
	LOCKED;

	mailbox_post(&devices[number]->events, NULL)->async.event_type = IBV_EVENT_DEVICE_FATAL;
}

struct rdma_model_census rdma_model_census(unsigned number)
{
	LOCKED;
	struct rdma_model_census census = devices[number]->census;

	plx_list_for_each(struct shared_receives, shared, &srqs, link) {
		if (shared->verbs.context == &devices[number]->context)
			census.shared_buffers += (int)(shared->queue.head - shared->queue.tail);
	}
	return census;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
	struct ibv_device **list = model_allocate((RDMA_MODEL_DEVICES + 1) * sizeof(void *));
	LOCKED;

	*num_devices = 0;
	for (unsigned i = 0; i < RDMA_MODEL_DEVICES; i++) {
		if (model_device(i))
			list[(*num_devices)++] = &devices[i]->identity;
	}
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	const struct rdma_model_limits *limits = &device_of(context)->limits;

	*device_attr = (struct ibv_device_attr){
		.device_cap_flags = limits->can_invalidate ? IBV_DEVICE_MEM_MGT_EXTENSIONS : 0,
		.max_qp_wr = limits->max_qp_wr,
		.max_sge = limits->max_sge,
		.max_sge_rd = 1,
		.max_cqe = limits->max_cqe,
		.max_qp_rd_atom = limits->read_depth,
		.max_qp_init_rd_atom = limits->read_depth,
		.max_srq = limits->max_srq_wr ? 64 : 0,
		.max_srq_wr = limits->max_srq_wr,
		.max_srq_sge = limits->max_srq_wr ? limits->max_sge : 0,
	};
	return device_of(context)->is_unplugged ? EIO : 0;
}

void model_raise(struct pair *pair, enum ibv_event_type type)
{
	mailbox_post(&device_of(pair->verbs.context)->events, pair)->async =
		(struct ibv_async_event){ .element.qp = &pair->verbs, .event_type = type };
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	LOCKED;
	struct letter *letter = mailbox_take(&device_of(context)->events);

	if (!letter)
		return -1;
	*event = letter->async;
	free(letter);
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
}

/* ---- Domains and memory. A domain's handle counts what has been made in it. ---- */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = model_allocate(sizeof(*pd));
	LOCKED;

	pd->context = context;
	device_of(context)->census.domains++;
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	LOCKED;

	RULE(!pd->handle, "a domain was freed while it was in use");
	device_of(pd->context)->census.domains--;
	free(pd);
	return 0;
}

struct region *model_region(uint32_t key)
{
	return regions[key % MAX_REGIONS];
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned access)
{
	static uint32_t serial;
	LOCKED;

	RULE(!(access & IBV_ACCESS_REMOTE_WRITE) || access & IBV_ACCESS_LOCAL_WRITE,
	     "remote writes need local ones");
	if (rdma_model.refuses_memory)
		return refuse(ENOMEM);
	while (model_region(++serial))
		;
	struct region *region = model_allocate(sizeof(*region));
	region->verbs = (struct ibv_mr){ pd->context,	 pd,
					 addr,		 length,
					 .lkey = serial, .rkey = serial | 1U << 31 };
	region->access = access;
	regions[serial % MAX_REGIONS] = region;
	pd->handle++;
	device_of(pd->context)->census.registrations++;
	return &region->verbs;
}

/* In brackets, since the name is a macro too. */
struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	LOCKED;

	regions[mr->lkey % MAX_REGIONS] = NULL;
	mr->pd->handle--;
	device_of(mr->context)->census.registrations--;
	free(mr);
	return 0;
}

/* ---- Completion queues. A channel serves one. ---- */

struct channel {
	struct ibv_comp_channel verbs;
	struct ibv_cq *cq;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct channel *channel = model_allocate(sizeof(*channel));

	channel->verbs = (struct ibv_comp_channel){ context, eventfd(0, EFD_SEMAPHORE) };
	return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	RULE(!((struct channel *)channel)->cq, "a channel was freed before its completion queue");
	close(channel->fd);
	free(channel);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	eventfd_t one;

	if (eventfd_read(channel->fd, &one))
		return -1;
	*cq = ((struct channel *)channel)->cq;
	*cq_context = (*cq)->cq_context;
	completions_of(*cq)->unacknowledged++;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned nevents)
{
	completions_of(cq)->unacknowledged -= (int)nevents;
}

/* Moves what it holds to a ring for `entries`, less the completions of `dropped`. */
static void rebuild(struct completions *cq, int entries, const struct pair *dropped)
{
	uint32_t mask = mask_for((uint32_t)entries), kept = 0;
	struct completion *ring = model_allocate((mask + 1UL) * sizeof(*ring));

	pthread_mutex_lock(&cq->polling);
	for (uint32_t at = cq->tail; at != cq->head; at++) {
		if (cq->ring[at & cq->mask].pair != dropped)
			ring[kept++] = cq->ring[at & cq->mask];
	}
	free(cq->ring);
	cq->ring = ring;
	cq->mask = mask;
	cq->tail = 0;
	cq->head = kept;
	cq->verbs.cqe = entries;
	pthread_mutex_unlock(&cq->polling);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
			     struct ibv_comp_channel *channel, int comp_vector)
{
	LOCKED;

	RULE(cqe > 0 && cqe <= device_of(context)->limits.max_cqe, "a completion queue's size");
	RULE(comp_vector < context->num_comp_vectors, "there is no such completion vector");
	struct completions *cq = model_allocate(sizeof(*cq));
	cq->verbs = (struct ibv_cq){ context, channel, cq_context };
	pthread_mutex_init(&cq->polling, NULL);
	rebuild(cq, cqe, NULL);
	if (channel)
		((struct channel *)channel)->cq = &cq->verbs;
	device_of(context)->census.cqs++;
	return &cq->verbs;
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
	const struct rdma_model_limits *limits = &device_of(cq->context)->limits;
	LOCKED;

	RULE(cqe >= cq->cqe && cqe <= limits->max_cqe, "a completion queue's new size");
	if (!limits->can_resize)
		return EOPNOTSUPP;
	rebuild(completions_of(cq), cqe, NULL);
	return 0;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	LOCKED;

	RULE(!completions_of(cq)->users, "a completion queue was freed before its queue pairs");
	RULE(!completions_of(cq)->unacknowledged, "a completion event was never acknowledged");
	if (cq->channel)
		((struct channel *)cq->channel)->cq = NULL;
	device_of(cq->context)->census.cqs--;
	free(completions_of(cq)->ring);
	free(cq);
	return 0;
}

/* ---- Receive queues and queue pairs ---- */

static void make_receives(struct receives *queue, uint32_t depth, uint32_t max_sges)
{
	RULE(max_sges <= PLX_COUNT_OF(queue->ring->sges), "a receive has at most two SGEs here");
	queue->mask = mask_for(depth);
	queue->depth = depth;
	queue->max_sges = max_sges;
	queue->ring = model_allocate((queue->mask + 1UL) * sizeof(*queue->ring));
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
	struct device *device = device_of(pd->context);
	const struct ibv_srq_attr *wanted = &srq_init_attr->attr;
	LOCKED;

	RULE((int)wanted->max_wr <= device->limits.max_srq_wr &&
		     (int)wanted->max_sge <= device->limits.max_sge,
	     "a shared receive queue is past the device's limits");
	struct shared_receives *shared = model_allocate(sizeof(*shared));
	shared->verbs = (struct ibv_srq){ pd->context, srq_init_attr->srq_context, pd };
	make_receives(&shared->queue, wanted->max_wr, wanted->max_sge);
	plx_list_append(&srqs, &shared->link);
	pd->handle++;
	device->census.srqs++;
	return &shared->verbs;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	struct shared_receives *shared = shared_of(srq);
	LOCKED;

	RULE(!shared->users, "a shared receive queue was freed before its queue pairs");
	plx_list_remove(&shared->link);
	srq->pd->handle--;
	device_of(srq->context)->census.srqs--;
	free(shared->queue.ring);
	free(shared);
	return 0;
}

/* Numbers are used again at once, as on an adapter. */
static uint32_t free_pair_number(void)
{
	for (uint32_t number = 2;; number++) {
		bool is_taken = false;

		plx_list_for_each(struct pair, pair, &model_pairs, link)
			is_taken |= pair->verbs.qp_num == number;
		if (!is_taken)
			return number;
	}
}

static void count_pair(struct pair *pair, int change)
{
	completions_of(pair->verbs.send_cq)->users += change;
	if (pair->verbs.srq)
		shared_of(pair->verbs.srq)->users += change;
	pair->verbs.pd->handle += change;
	device_of(pair->verbs.context)->census.qps += change;
}

/* Every request completes after an error, so all of them must fit. */
static void check_completion_room(const struct ibv_cq *cq)
{
	uint32_t own = 0, shared = 0;

	plx_list_for_each(struct pair, pair, &model_pairs, link) {
		if (pair->verbs.send_cq != cq)
			continue;
		own += pair->limits.max_send_wr + pair->own.depth;
		shared = pair->verbs.srq ? shared_of(pair->verbs.srq)->queue.depth : 0;
	}
	RULE(own + shared <= (uint32_t)cq->cqe, "a completion queue could overflow");
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	const struct rdma_model_limits *limits = &device_of(id->verbs)->limits;
	const struct ibv_qp_cap *wanted = &qp_init_attr->cap;
	struct ibv_cq *cq = qp_init_attr->send_cq;
	LOCKED;

	RULE(pd->context == id->verbs && cq->context == id->verbs, "a queue pair mixes devices");
	RULE(cq == qp_init_attr->recv_cq, "a queue pair has one completion queue here");
	RULE((int)plx_max(wanted->max_send_wr, wanted->max_recv_wr) <= limits->max_qp_wr &&
		     (int)plx_max(wanted->max_send_sge, wanted->max_recv_sge) <= limits->max_sge,
	     "a queue pair is past the device's limits");
	if (wanted->max_inline_data > limits->inline_bytes) {
		errno = EINVAL;
		return -1;
	}
	struct pair *pair = model_allocate(sizeof(*pair));
	pair->verbs = (struct ibv_qp){ id->verbs,	  qp_init_attr->qp_context,    pd, cq, cq,
				       qp_init_attr->srq, .qp_num = free_pair_number() };
	pair->limits = *wanted;
	pair->mask = mask_for(wanted->max_send_wr);
	pair->ring = model_allocate((pair->mask + 1UL) * sizeof(*pair->ring));
	if (!pair->verbs.srq)
		make_receives(&pair->own, wanted->max_recv_wr, wanted->max_recv_sge);
	plx_list_append(&model_pairs, &pair->link);
	count_pair(pair, 1);
	check_completion_room(cq);
	id->qp = &pair->verbs;
	return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	LOCKED;

	if (device_of(qp->context)->is_unplugged)
		return EIO;
	if (attr_mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_ERR)
		pair_of(qp)->has_failed = true;
	model_ring_doorbell();
	return 0;
}

static bool has_completions(const struct pair *pair)
{
	struct completions *cq = completions_of(pair->verbs.send_cq);
	bool is_found = false;

	pthread_mutex_lock(&cq->polling);
	for (uint32_t at = cq->tail; at != cq->head; at++)
		is_found |= cq->ring[at & cq->mask].pair == pair;
	pthread_mutex_unlock(&cq->polling);
	return is_found;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
	struct pair *pair = pair_of(id->qp);
	struct device *device = device_of(id->verbs);
	LOCKED;
	bool is_unpolled = has_completions(pair);

	if (is_unpolled)
		rebuild(completions_of(pair->verbs.send_cq), pair->verbs.send_cq->cqe, pair);
	device->census.undrained += is_unpolled || pair->posted != pair->freed ||
				    pair->own.head != pair->own.tail ||
				    (pair->verbs.srq && !pair->has_left_srq);
	if (pair->peer)
		pair->peer->peer = NULL;
	mailbox_forget(&device->events, pair);
	plx_list_remove(&pair->link);
	count_pair(pair, -1);
	free(pair->own.ring);
	free(pair->ring);
	free(pair);
	id->qp = NULL;
}
