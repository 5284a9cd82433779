/* The model's data path: rings that a user fills and empties without a lock, and the device. */
#include "rdma_model_parts.h"

#include <semaphore.h>
#include <sys/eventfd.h>
#include <time.h>

enum { SKIPPED_AFTER_BYTES = 64, NAP_NS = 2000000, MUST_WAIT = -1 };

__thread struct rdma_model_calls rdma_model_calls;
static sem_t doorbell;

void model_ring_doorbell(void)
{
	if (!atomic_load_explicit(&rdma_model.is_held, memory_order_relaxed))
		sem_post(&doorbell);
}

static uint32_t peek(const _Atomic uint32_t *index)
{
	return atomic_load_explicit(index, memory_order_acquire);
}

static void publish(_Atomic uint32_t *index, uint32_t value)
{
	atomic_store_explicit(index, value, memory_order_release);
}

/* ---- The user's side ---- */

static void copy_inline(const struct pair *pair, struct work *work, const struct ibv_send_wr *wr)
{
	RULE(wr->opcode != IBV_WR_RDMA_READ, "a read cannot be inline");
	for (const struct ibv_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++) {
		RULE(work->inline_bytes + sge->length <= pair->limits.max_inline_data,
		     "there is too much inline data");
		memcpy(work->data + work->inline_bytes, (void *)sge->addr, sge->length);
		work->inline_bytes += sge->length;
	}
}

static void copy_work(struct pair *pair, struct work *work, const struct ibv_send_wr *wr)
{
	bool is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_INV;

	RULE((uint32_t)wr->num_sge <= pair->limits.max_send_sge, "a send has too many SGEs");
	if (wr->opcode == IBV_WR_RDMA_READ) {
		RULE(wr->num_sge == 1, "a read has more SGEs than max_sge_rd");
		RULE(++pair->reads_posted - pair->reads_freed <= pair->read_depth,
		     "more reads are outstanding than was agreed");
	}
	work->id = wr->wr_id;
	work->opcode = wr->opcode;
	work->flags = wr->send_flags;
	work->remote_address = is_send ? 0 : wr->wr.rdma.remote_addr;
	work->key = is_send ? wr->invalidate_rkey : wr->wr.rdma.rkey;
	work->inline_bytes = 0;
	work->sge_count = wr->send_flags & IBV_SEND_INLINE ? 0 : wr->num_sge;
	for (unsigned i = 0; i < work->sge_count; i++)
		work->sges[i] = wr->sg_list[i];
	if (wr->send_flags & IBV_SEND_INLINE)
		copy_inline(pair, work, wr);
	rdma_model_calls.signalled += !!(wr->send_flags & IBV_SEND_SIGNALED);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
	uint64_t began = plx_ticks();
	struct pair *pair = pair_of(qp);
	uint32_t posted = peek(&pair->posted);

	RULE(pair->has_connected, "a send was posted before its connection was made");
	for (; wr; wr = wr->next) {
		RULE(posted - pair->freed < pair->limits.max_send_wr, "a send queue overflowed");
		copy_work(pair, &pair->ring[posted++ & pair->mask], wr);
	}
	publish(&pair->posted, posted);
	model_ring_doorbell();
	rdma_model_calls.sends++;
	rdma_model_calls.ticks += plx_ticks() - began;
	return 0;
}

static int post_receives(struct receives *queue, const struct ibv_recv_wr *wr)
{
	uint64_t began = plx_ticks();
	uint32_t head = peek(&queue->head), tail = peek(&queue->tail);

	for (; wr; wr = wr->next) {
		RULE(head - tail < queue->depth, "a receive queue overflowed");
		RULE((uint32_t)wr->num_sge <= queue->max_sges, "a receive has too many SGEs");
		struct receive *receive = &queue->ring[head++ & queue->mask];

		receive->id = wr->wr_id;
		receive->sge_count = wr->num_sge;
		for (int i = 0; i < wr->num_sge; i++)
			receive->sges[i] = wr->sg_list[i];
	}
	publish(&queue->head, head);
	model_ring_doorbell();
	rdma_model_calls.receives++;
	rdma_model_calls.ticks += plx_ticks() - began;
	return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	RULE(!qp->srq, "a queue pair with a shared receive queue has none of its own");
	return post_receives(&pair_of(qp)->own, wr);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	return post_receives(&shared_of(srq)->queue, wr);
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *wc)
{
	uint64_t began = plx_ticks();
	struct completions *cq = completions_of(verbs);

	pthread_mutex_lock(&cq->polling);
	uint32_t tail = peek(&cq->tail), count = plx_min(peek(&cq->head) - tail, most);
	for (uint32_t i = 0; i < count; i++) {
		const struct completion *completion = &cq->ring[(tail + i) & cq->mask];

		wc[i] = completion->wc;
		if (completion->sends_done) {
			completion->pair->freed = completion->sends_done;
			completion->pair->reads_freed = completion->reads_done;
		}
	}
	if (count) {
		publish(&cq->tail, tail + count);
		rdma_model_calls.polls++;
	}
	pthread_mutex_unlock(&cq->polling);
	rdma_model_calls.ticks += count ? plx_ticks() - began : 0;
	return (int)count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	completions_of(cq)->is_armed = true;
	return 0;
}

const struct ibv_context_ops model_data_path = { .poll_cq = poll_cq,
						 .req_notify_cq = req_notify_cq,
						 .post_srq_recv = post_srq_recv,
						 .post_send = post_send,
						 .post_recv = post_recv };

/* ---- The device's side ---- */

static void complete(struct pair *pair, struct completion completion)
{
	struct completions *cq = completions_of(pair->verbs.send_cq);
	uint32_t head = peek(&cq->head);

	RULE(head - peek(&cq->tail) < (uint32_t)cq->verbs.cqe, "a completion queue overflowed");
	completion.pair = pair;
	completion.wc.qp_num = pair->verbs.qp_num;
	/* These mean nothing after an error. */
	if (completion.wc.status) {
		completion.wc.opcode = completion.sends_done ? IBV_WC_RECV : IBV_WC_SEND;
		completion.wc.byte_len = UINT32_MAX;
	}
	cq->ring[head & cq->mask] = completion;
	cq->head = head + 1;
	if (cq->is_armed && atomic_exchange(&cq->is_armed, false))
		eventfd_write(cq->verbs.channel->fd, 1);
}

static void *reach(const struct pair *pair, const struct ibv_sge *sge, unsigned access)
{
	bool is_remote = access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
	const struct region *region = model_region(sge->lkey);

	if (!region || region->is_invalidated || region->verbs.pd != pair->verbs.pd ||
	    sge->lkey != (is_remote ? region->verbs.rkey : region->verbs.lkey) ||
	    (region->access & access) != access)
		return NULL;
	uint64_t offset = sge->addr - (uintptr_t)region->verbs.addr;
	bool is_inside =
		offset <= region->verbs.length && sge->length <= region->verbs.length - offset;
	return is_inside ? (void *)sge->addr : NULL;
}

/* Memory in up to RDMA_MODEL_MAX_SGES pieces. */
struct span {
	struct iovec iov[RDMA_MODEL_MAX_SGES];
	size_t count, bytes;
};

static void find_local(struct span *span, const struct pair *pair, const struct ibv_sge *sges,
		       size_t count, unsigned access)
{
	span->count = count;
	span->bytes = 0;
	for (size_t i = 0; i < count; i++) {
		span->iov[i] = (struct iovec){ reach(pair, &sges[i], access), sges[i].length };
		RULE(span->iov[i].iov_base, "a local key does not allow its SGE");
		RULE(sges[i].length, "an empty SGE, which some adapters take for 2 GiB");
		span->bytes += sges[i].length;
	}
}

static void move(const struct span *to, const struct span *from)
{
	size_t left = rdma_model.skips_data ? SKIPPED_AFTER_BYTES : from->bytes, at = 0;

	for (size_t i = 0; i < from->count && left; i++) {
		size_t bytes = plx_min(from->iov[i].iov_len, left);

		at += plx_iov_scatter(to->iov, to->count, at, from->iov[i].iov_base, bytes);
		left -= bytes;
	}
}

static int transfer(struct pair *pair, const struct work *work, const struct span *local)
{
	bool is_read = work->opcode == IBV_WR_RDMA_READ;
	struct ibv_sge sge = { work->remote_address, local->bytes, work->key };
	void *memory =
		reach(pair->peer, &sge, is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
	struct span remote = { { { memory, local->bytes } }, 1, local->bytes };

	if (!memory && local->bytes) {
		pair->peer->has_failed = true;
		model_raise(pair->peer, IBV_EVENT_QP_ACCESS_ERR);
		return IBV_WC_REM_ACCESS_ERR;
	}
	if (is_read && device_of(pair->verbs.context)->limits.is_iwarp)
		RULE(model_region(work->sges[0].lkey)->access & IBV_ACCESS_REMOTE_WRITE,
		     "over iWARP, the data of a read arrives as a remote write");
	move(is_read ? local : &remote, is_read ? &remote : local);
	return IBV_WC_SUCCESS;
}

static bool invalidate(const struct pair *pair, uint32_t key, struct ibv_wc *arrival)
{
	struct region *region = model_region(key);

	RULE(device_of(pair->verbs.context)->limits.can_invalidate, "it cannot invalidate keys");
	if (!region || region->verbs.rkey != key || region->verbs.pd != pair->peer->verbs.pd)
		return false;
	region->is_invalidated = true;
	arrival->wc_flags = IBV_WC_WITH_INV;
	arrival->invalidated_rkey = key;
	return true;
}

static int deliver(struct pair *pair, const struct work *work, const struct span *message)
{
	struct pair *peer = pair->peer;
	struct receives *queue = peer->verbs.srq ? &shared_of(peer->verbs.srq)->queue : &peer->own;
	uint32_t tail = peek(&queue->tail);
	struct span buffer;

	if (tail == peek(&queue->head)) {
		RULE(!device_of(peer->verbs.context)->limits.is_iwarp,
		     "a message found no receive buffer, which ends an iWARP connection");
		return MUST_WAIT;
	}
	const struct receive *receive = &queue->ring[tail & queue->mask];
	struct ibv_wc arrival = { receive->id, .opcode = IBV_WC_RECV, .byte_len = message->bytes };

	find_local(&buffer, peer, receive->sges, receive->sge_count, IBV_ACCESS_LOCAL_WRITE);
	if (message->bytes > buffer.bytes)
		arrival.status = IBV_WC_LOC_LEN_ERR;
	else if (work->opcode == IBV_WR_SEND_WITH_INV && !invalidate(pair, work->key, &arrival))
		arrival.status = IBV_WC_LOC_ACCESS_ERR;
	else
		move(&buffer, message);
	publish(&queue->tail, tail + 1);
	complete(peer, (struct completion){ arrival });
	if (!arrival.status)
		return IBV_WC_SUCCESS;
	peer->has_failed = true;
	return IBV_WC_REM_INV_REQ_ERR;
}

static bool is_alive(const struct pair *pair)
{
	return pair && !pair->has_failed && !device_of(pair->verbs.context)->is_unplugged;
}

static int execute(struct pair *pair, struct work *work)
{
	bool is_read = work->opcode == IBV_WR_RDMA_READ;
	struct span local = { { { work->data, work->inline_bytes } }, 1, work->inline_bytes };

	if (!(work->flags & IBV_SEND_INLINE))
		find_local(&local, pair, work->sges, work->sge_count,
			   is_read ? IBV_ACCESS_LOCAL_WRITE : 0);
	if (!is_alive(pair->peer))
		return IBV_WC_RETRY_EXC_ERR;
	if (is_read || work->opcode == IBV_WR_RDMA_WRITE)
		return transfer(pair, work, &local);
	RULE(work->opcode == IBV_WR_SEND || work->opcode == IBV_WR_SEND_WITH_INV, "an odd opcode");
	return deliver(pair, work, &local);
}

static void complete_send(struct pair *pair, enum ibv_wc_status status)
{
	const struct work *work = &pair->ring[pair->completed++ & pair->mask];

	pair->reads_completed += work->opcode == IBV_WR_RDMA_READ;
	if (status || work->flags & IBV_SEND_SIGNALED)
		complete(pair, (struct completion){ { work->id, status },
						    .sends_done = pair->completed,
						    .reads_done = pair->reads_completed });
}

static void run(struct pair *pair)
{
	int status = IBV_WC_SUCCESS;

	while (pair->executed != peek(&pair->posted) &&
	       !(status = execute(pair, &pair->ring[pair->executed & pair->mask])))
		pair->executed++;
	while (pair->completed != pair->executed && (status > 0 || !rdma_model.withholds_acks))
		complete_send(pair, IBV_WC_SUCCESS);
	if (status > 0) {
		complete_send(pair, status);
		pair->has_failed = true;
	}
}

static void flush(struct pair *pair)
{
	struct receives *own = &pair->own;

	while (pair->completed != peek(&pair->posted))
		complete_send(pair, IBV_WC_WR_FLUSH_ERR);
	pair->executed = pair->completed;
	while (own->tail != own->head) {
		uint64_t id = own->ring[own->tail & own->mask].id;

		own->tail++;
		complete(pair, (struct completion){ { id, IBV_WC_WR_FLUSH_ERR } });
	}
	if (pair->verbs.srq && !pair->has_left_srq)
		model_raise(pair, IBV_EVENT_QP_LAST_WQE_REACHED);
	pair->has_left_srq = true;
}

static bool turn(void)
{
	bool has_worked = false;

	plx_list_for_each(struct pair, pair, &model_pairs, link) {
		uint32_t before = pair->executed + pair->completed;

		if (is_alive(pair))
			run(pair);
		if (pair->has_failed && !device_of(pair->verbs.context)->is_unplugged)
			flush(pair);
		has_worked |= pair->executed + pair->completed != before;
	}
	return has_worked;
}

bool rdma_model_turn(void)
{
	LOCKED;

	return turn();
}

static bool turn_unless_held(void)
{
	LOCKED;

	return !rdma_model.is_held && turn();
}

/* It also looks now and then, since a switch rings no doorbell. */
static void *work_for_ever(void *arg)
{
	for (struct timespec until;;) {
		while (!rdma_model.is_held && turn_unless_held())
			;
		clock_gettime(CLOCK_MONOTONIC, &until);
		until.tv_sec += (until.tv_nsec + NAP_NS) / 1000000000;
		until.tv_nsec = (until.tv_nsec + NAP_NS) % 1000000000;
		sem_clockwait(&doorbell, CLOCK_MONOTONIC, &until);
	}
	return NULL;
}

__attribute__((constructor)) static void start_working(void)
{
	pthread_t thread;

	sem_init(&doorbell, 0, 0);
	RULE(!pthread_create(&thread, NULL, work_for_ever, NULL), "it cannot start its thread");
	pthread_detach(thread);
}
