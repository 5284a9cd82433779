/* What the model's files share. One lock covers everything but posting and polling. */
#pragma once

#include "rdma_model.h"

#include <pollux/env.h>

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RULE(condition, text) ((condition) ? (void)0 : model_complain(text))
#define APART __attribute__((aligned(PLX_CACHE_LINE)))
/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(model_unlock), unused)) int locked = model_lock()

/* Events behind a descriptor. */
struct mailbox {
	int fd;
	struct plx_list letters;
};

struct letter {
	struct plx_list link;
	const void *subject;
	union {
		struct ibv_async_event async;
		struct rdma_cm_event cm;
	};
	uint8_t data[UINT8_MAX];
};

struct device {
	struct ibv_context context;
	struct ibv_device identity;
	struct rdma_model_limits limits;
	struct rdma_model_census census;
	struct mailbox events;
	struct device *older;
	bool is_unplugged;
};

struct region {
	struct ibv_mr verbs;
	unsigned access;
	bool is_invalidated;
};

struct completion {
	struct ibv_wc wc;
	struct pair *pair;
	uint32_t sends_done; /* 0 for a receive */
	uint32_t reads_done;
};

struct completions {
	struct ibv_cq verbs;
	struct completion *ring;
	uint32_t mask;
	int users;
	APART _Atomic uint32_t head;
	_Atomic bool is_armed;
	APART _Atomic uint32_t tail;
	pthread_mutex_t polling;
	int unacknowledged;
};

struct receive {
	uint64_t id;
	int sge_count;
	struct ibv_sge sges[2];
};

struct receives {
	struct receive *ring;
	uint32_t mask, depth, max_sges;
	APART _Atomic uint32_t head;
	APART _Atomic uint32_t tail;
};

struct shared_receives {
	struct ibv_srq verbs;
	struct receives queue;
	int users;
	struct plx_list link;
};

struct work {
	uint64_t id, remote_address;
	uint32_t key; /* the remote one, or the one to invalidate */
	uint8_t opcode, flags, sge_count, inline_bytes;
	union {
		struct ibv_sge sges[RDMA_MODEL_MAX_SGES];
		char data[RDMA_MODEL_MAX_INLINE];
	};
};

struct pair {
	struct ibv_qp verbs;
	struct ibv_qp_cap limits;
	struct work *ring;
	uint32_t mask, read_depth;
	_Atomic bool has_connected;
	struct receives own;
	/* The poster's. */
	APART _Atomic uint32_t posted;
	uint32_t freed, reads_posted, reads_freed;
	/* The device's. */
	APART uint32_t executed, completed, reads_completed;
	struct pair *peer;
	bool has_failed, has_left_srq;
	struct plx_list link;
};

static inline struct device *device_of(struct ibv_context *context)
{
	return plx_container_of(context, struct device, context);
}

static inline struct pair *pair_of(struct ibv_qp *qp)
{
	return plx_container_of(qp, struct pair, verbs);
}

static inline struct completions *completions_of(struct ibv_cq *cq)
{
	return plx_container_of(cq, struct completions, verbs);
}

static inline struct shared_receives *shared_of(struct ibv_srq *srq)
{
	return plx_container_of(srq, struct shared_receives, verbs);
}

/* rdma_model_objects.c */
extern struct plx_list model_pairs;
void model_complain(const char *text) __attribute__((noreturn));
int model_lock(void);
void model_unlock(int *unused);
void *model_allocate(size_t bytes);
struct device *model_device(unsigned number);
struct region *model_region(uint32_t key);
void mailbox_open(struct mailbox *mailbox);
struct letter *mailbox_post(struct mailbox *mailbox, const void *subject);
struct letter *mailbox_take(struct mailbox *mailbox);
void mailbox_forget(struct mailbox *mailbox, const void *subject);
void model_raise(struct pair *pair, enum ibv_event_type type);

/* rdma_model_cm.c */
void model_report_removal(const struct device *device);

/* rdma_model_work.c */
extern const struct ibv_context_ops model_data_path;
void model_ring_doorbell(void);
