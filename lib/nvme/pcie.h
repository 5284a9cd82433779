/*
 * The transport for controllers whose queues are rings in our memory. Only pcie_device.c knows of
 * PCI itself: any other way to reach the registers can put its own `open` and `close` on the rest.
 */
#pragma once

#include "transport.h"

#include <pollux/env_pci.h>
#include <pollux/iobuf.h>

#define PCIE_GONE UINT32_MAX /* what a register reads as once the controller has gone */

struct pcie_ctrlr;

/* Registers that are reached by messages. */
struct pcie_remote {
	/* In a control task; they yield. */
	uint32_t (*read)(struct pcie_ctrlr *pcie, uint32_t offset);
	void (*write)(struct pcie_ctrlr *pcie, uint32_t offset, uint32_t value);
	/* On a reactor. Posting returns false if it must be tried again later. */
	bool (*post)(struct pcie_ctrlr *pcie, uint32_t offset, uint32_t value);
	bool (*is_lost)(struct pcie_ctrlr *pcie);
};

struct pcie_ctrlr {
	struct plx_nvme_ctrlr ctrlr;

	/* Set by `open`, which then calls pcie_ctrlr_prepare(). */
	volatile void *registers; /* with the doorbells */
	/* If not NULL, `registers` serves only for the doorbells, and may be NULL. */
	const struct pcie_remote *remote;
	size_t register_bytes;
	const struct plx_iova_map *iova_map;
	/* Lets the controller reach memory, or makes sure that it cannot. Returns 0 on success. */
	int (*allow_dma)(struct pcie_ctrlr *pcie, bool is_allowed);

	uint32_t doorbell_stride; /* in dwords */
	/* A page of shadow doorbells, then one of the values at which the controller wants a ring.
	 */
	volatile uint32_t *shadow;
	bool uses_shadow, is_stopped;
};

struct pcie_doorbell {
	volatile uint32_t *real, *shadow, *event; /* each may be NULL */
	uint16_t value;
	bool is_unsent; /* its message found no room */
	uint32_t offset;
};

/* What a command needs when the controller cannot reach its data where it is. */
struct pcie_bounce {
	enum { PCIE_DIRECT, PCIE_AWAITING_BUFFER, PCIE_BOUNCED } state;
	void *buffer;
	struct pcie_qpair *qpair;
	struct plx_nvme_call call;
	struct plx_iobuf_wait wait;
};

struct pcie_qpair {
	struct plx_nvme_qpair qpair;

	struct plx_nvme_sqe *sq;
	struct plx_nvme_cqe *cq;
	const struct plx_iova_map *iova_map;
	uint16_t sq_tail, cq_head, cq_entries, phase;
	uint32_t bounce_count;
	struct plx_flush flush;
	struct pcie_doorbell sq_doorbell, cq_doorbell;
	struct plx_poller poller;

	char *pages; /* one for each slot: its PRP list, its SGL, or a small bounced transfer */
	bool has_sgl;
	uint8_t sgl_alignment_mask;
	struct pcie_bounce *bounces; /* one for each slot */
	struct plx_iobuf_user iobuf;

	/* The admin queue is polled by this alone. */
	struct plx_timer timer;
	uint32_t pause_us;

	bool sq_exists, cq_exists;
};

union pcie_data_pointer {
	struct {
		uint64_t prp1, prp2;
	};
	struct plx_nvme_sgl sgl;
};

static inline struct pcie_ctrlr *pcie_ctrlr_of(struct plx_nvme_ctrlr *ctrlr)
{
	return plx_container_of(ctrlr, struct pcie_ctrlr, ctrlr);
}

static inline struct pcie_qpair *pcie_qpair_of(struct plx_nvme_qpair *qpair)
{
	return plx_container_of(qpair, struct pcie_qpair, qpair);
}

static inline volatile uint32_t *pcie_register(const struct pcie_ctrlr *pcie, uint32_t offset)
{
	return (volatile uint32_t *)pcie->registers + offset / 4;
}

static inline uint64_t pcie_address(const struct plx_iova_map *map, const volatile void *memory)
{
	size_t run;

	return plx_iova_of(map, (const void *)memory, &run);
}

/* ---- pcie_ctrlr.c ---- */

/* Fills in all but `trtype`, `ctrlr_bytes`, `probe`, `open` and `close`, and registers it. */
void pcie_transport_register(struct nvme_transport *transport);
/* pcie_ctrlr_finish() follows it, even if it failed. */
int pcie_ctrlr_prepare(struct pcie_ctrlr *pcie, struct plx_error *error);
void pcie_ctrlr_finish(struct pcie_ctrlr *pcie);

/* ---- pcie_queue.c, on the reactor ---- */

void pcie_queue_start(void *arg);
void pcie_queue_stop(void *arg);
void pcie_submit(struct plx_nvme_qpair *qpair, struct nvme_slot *slot,
		 const struct plx_nvme_call *call);
void pcie_post(struct pcie_qpair *queue, const struct nvme_slot *slot,
	       const struct plx_nvme_call *call, uint8_t flags, union pcie_data_pointer data);

/* ---- pcie_data.c, on the reactor ---- */

/* Posts a command whose data needs a list or a copy: now, or once there is a buffer. */
void pcie_submit_scattered(struct pcie_qpair *queue, struct nvme_slot *slot,
			   const struct plx_nvme_call *call);
/* Ends any bouncing. Returns false if the command had not yet been posted. */
bool pcie_unbounce(struct pcie_qpair *queue, struct nvme_slot *slot, bool has_succeeded);
