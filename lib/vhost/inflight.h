/*
 * The record of requests in flight, which lets a new process finish what a killed one began.
 *
 * The front end only keeps this memory, but may write to it: check whatever is read back. A process
 * can die between any two stores, so their order matters, though only against the compiler.
 */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* Other back ends have version 1, the layout that the protocol suggests, in the same place. */
enum { VHOST_INFLIGHT_VERSION = 0x5001, VHOST_NO_RECORD = 0xffff };

/* A descriptor of either layout, as it lies in memory. */
struct vhost_descriptor {
	uint64_t address;
	uint64_t rest; /* the length, then two 16-bit fields */
};

/* A split ring's are indexed by head. A packed ring's also hold the descriptors, in chains. */
struct vhost_inflight_record {
	uint64_t sequence; /* not 0: a request in flight begins here */
	uint16_t next, count;
	uint32_t reserved;
	struct vhost_descriptor descriptor;
};

struct vhost_inflight_ring {
	uint64_t reserved;
	uint16_t version; /* 0 until it is in use */
	uint16_t size;
	/* The used position; above it, the packed ring's record that is being put there. */
	uint32_t progress;
	uint8_t is_packed;
	uint8_t padding[47];
	struct vhost_inflight_record records[];
};

_Static_assert(sizeof(struct vhost_inflight_ring) == 64, "a stored format");
_Static_assert(sizeof(struct vhost_inflight_record) == 32, "a stored format");

static inline size_t vhost_inflight_ring_bytes(unsigned size)
{
	/* An even number of records keeps each ring on cache lines of its own. */
	return sizeof(struct vhost_inflight_ring) +
	       (size + size % 2) * sizeof(struct vhost_inflight_record);
}

/* Stores after everything before it, and before everything after it. */
#define vhost_inflight_store(field, value)                           \
	do {                                                         \
		atomic_signal_fence(memory_order_seq_cst);           \
		__atomic_store_n(&(field), value, __ATOMIC_RELAXED); \
		atomic_signal_fence(memory_order_seq_cst);           \
	} while (0)

/* Reads, once, memory that the guest or the front end may be changing. */
#define vhost_load(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)

static inline void vhost_inflight_progress(struct vhost_inflight_ring *ring, uint16_t used,
					   uint16_t record)
{
	vhost_inflight_store(ring->progress, (uint32_t)record << 16 | used);
}
