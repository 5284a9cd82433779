/*
 * RDMA devices modelled in memory. A program that links this gets it in place of libibverbs and
 * librdmacm; it opens no socket. Device N has the addresses 127.70.N.*.
 *
 * It is strict where adapters are and Soft-RoCE is not, and aborts with a message when its user
 * breaks a rule: each limit is exact, an entry of a send queue comes free only when a later
 * completion has been polled, a key is checked for its domain, range and rights, work is done later
 * and on another thread, and nothing may be freed while something else still uses it.
 */
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>

enum { RDMA_MODEL_DEVICES = 8, RDMA_MODEL_MAX_SGES = 4, RDMA_MODEL_MAX_INLINE = 64 };

struct rdma_model_limits {
	int max_qp_wr, max_sge, max_cqe, max_srq_wr; /* no shared receive queues if that is 0 */
	int read_depth;
	unsigned inline_bytes;
	bool can_invalidate, can_resize, is_iwarp;
};

/* Those of a current adapter. */
extern const struct rdma_model_limits rdma_model_ample;

void rdma_model_plug(unsigned number, const struct rdma_model_limits *limits);
/* As when an adapter is pulled out: work in progress never completes. */
void rdma_model_unplug(unsigned number);
/* Whether the process still holds the descriptor of the device that was last there. */
bool rdma_model_is_open(unsigned number);
/* Reports that the device has failed, though it stays. */
void rdma_model_break(unsigned number);

struct rdma_model_switches {
	_Atomic bool is_held;	     /* no work is done, but by rdma_model_turn() */
	_Atomic bool withholds_acks; /* sends arrive, and do not complete */
	_Atomic bool skips_data;     /* only the first 64 bytes of anything are moved */
	_Atomic bool refuses_memory; /* as at the limit on locked memory */
};
extern struct rdma_model_switches rdma_model;

/* Does the work that has been posted; true if there was any. */
bool rdma_model_turn(void);

struct rdma_model_census {
	int ids, domains, registrations, cqs, srqs, qps;
	int shared_buffers; /* posted to shared receive queues */
	int undrained;	    /* queue pairs that were ever destroyed with work not yet polled */
};

struct rdma_model_census rdma_model_census(unsigned number);

/* What the calling thread has asked of the data path. Polls count only if they returned work. */
struct rdma_model_calls {
	uint64_t sends, receives, polls, signalled, ticks;
};
extern __thread struct rdma_model_calls rdma_model_calls;
