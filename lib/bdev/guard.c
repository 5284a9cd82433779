/*
 * Compare-and-write, for a driver that has none: a compare and then a write, while no other write
 * to those blocks is in flight on any channel.
 *
 * A device's first compare-and-write gives it a guard, a set of locks over which its blocks are
 * striped. From then on each write shares the locks of its blocks, and a compare-and-write holds
 * them alone. Until then writes pay nothing. No reactor spins: what cannot have its locks waits on
 * its own channel, and tries again.
 */
#include "internal.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { STRIPES = 64, STRIPE_SHIFT = 7, MIN_RETRY_US = 5, MAX_RETRY_US = 1000 };

/* A lock is one word: two counts and a bit. Waiting writes keep the bit from being set again. */
#define WRITING UINT64_C(1)
#define WAITING (UINT64_C(1) << 32)
#define LOCKED (UINT64_C(1) << 63)

struct bdev_guard {
	struct {
		_Alignas(PLX_CACHE_LINE) _Atomic uint64_t word;
	} stripes[STRIPES];
	_Atomic unsigned unsettled_channels; /* those that may have writes from before the guard */
};

/* An I/O's `guard_state`. The first two are "had its channel a guard when it was submitted?" */
enum state {
	EARLIER = false,
	FREE = true,
	WRITE_WAITING,
	WRITE_RUNNING,
	PAIR_DRAINING,
	PAIR_COMPARING,
	PAIR_WRITING,
};

/* ---- The locks ---- */

static uint64_t stripes_of(const struct plx_bdev_io *io)
{
	uint64_t first = io->offset_blocks >> STRIPE_SHIFT;
	uint64_t count = ((io->offset_blocks + io->num_blocks - 1) >> STRIPE_SHIFT) - first + 1;

	if (count >= STRIPES)
		return UINT64_MAX;
	uint64_t run = (UINT64_C(1) << count) - 1;
	return run << first % STRIPES | run >> -first % STRIPES;
}

static _Atomic uint64_t *lowest_lock(struct bdev_guard *guard, uint64_t stripes)
{
	return &guard->stripes[__builtin_ctzll(stripes)].word;
}

/* Returns the bits that any of the locks had before. */
static uint64_t add(struct bdev_guard *guard, uint64_t stripes, uint64_t amount)
{
	uint64_t seen = 0;

	for (; stripes; stripes &= stripes - 1)
		seen |= atomic_fetch_add(lowest_lock(guard, stripes), amount);
	return seen;
}

static bool try_share(struct bdev_guard *guard, uint64_t stripes)
{
	if (!(add(guard, stripes, WRITING) & LOCKED))
		return true;
	add(guard, stripes, -WRITING);
	return false;
}

/* All or none, so that no two can wait for each other. */
static bool try_lock(struct bdev_guard *guard, uint64_t stripes)
{
	for (uint64_t left = stripes; left; left &= left - 1) {
		_Atomic uint64_t *lock = lowest_lock(guard, left);
		uint64_t word = *lock;

		while (word < WAITING && !atomic_compare_exchange_weak(lock, &word, word | LOCKED))
			;
		if (word >= WAITING) {
			add(guard, stripes & ~left, -LOCKED);
			return false;
		}
	}
	return true;
}

static bool has_drained(struct bdev_guard *guard, uint64_t stripes)
{
	for (; stripes; stripes &= stripes - 1) {
		if (*lowest_lock(guard, stripes) % WAITING)
			return false;
	}
	return !guard->unsettled_channels;
}

/* ---- Giving a device its guard ---- */

static void install_here(void *arg)
{
	struct plx_bdev_channel *channel = arg;

	bdev_guard_refresh(channel);
	bdev_choose_path(channel);
}

static void install(struct bdev_core *core)
{
	core->guard = aligned_alloc(_Alignof(struct bdev_guard), sizeof(*core->guard));
	if (!core->guard)
		return;
	memset(core->guard, 0, sizeof(*core->guard));
	/* One more, until every channel has had its say. */
	core->guard->unsettled_channels = 1;
	plx_list_for_each(struct plx_bdev_channel, channel, &core->channels, link)
		plx_reactor_call(channel->reactor, install_here, channel);
	core->guard->unsettled_channels--;
}

static atomic_bool is_installer_due;

/* One task for all devices, since the device that asked may be gone by the time that it runs. */
static void install_where_wanted(struct plx_task *task)
{
	is_installer_due = false;
	plx_list_for_each(struct bdev_core, core, &bdev_devices, link) {
		if (core->wants_guard && !core->guard)
			install(core);
	}
}

static void ask_for_guard(struct bdev_core *core)
{
	static struct plx_task installer = { install_where_wanted };

	core->wants_guard = true;
	if (!atomic_exchange(&is_installer_due, true))
		plx_task_start(&installer);
}

void bdev_guard_refresh(struct plx_bdev_channel *channel)
{
	struct bdev_guard *guard = channel->bdev->core->guard;

	if (!guard || channel->guard)
		return;
	channel->guard = guard;
	channel->guarded_types = BDEV_CHANGING_TYPES;
	channel->earlier_ios = channel->in_flight;
	if (channel->earlier_ios)
		guard->unsettled_channels++;
}

/* It has ended or is about to take its locks, so nothing need wait for it blindly any more. */
static void account_for(struct plx_bdev_channel *channel, struct plx_bdev_io *io)
{
	if (io->guard_state != EARLIER)
		return;
	io->guard_state = FREE;
	if (!--channel->earlier_ios)
		channel->guard->unsettled_channels--;
}

/* ---- An I/O's way through ---- */

static bool may_start_write(struct bdev_guard *guard, struct plx_bdev_io *io)
{
	uint64_t stripes = stripes_of(io);
	bool is_allowed = try_share(guard, stripes);

	if (is_allowed == (io->guard_state == WRITE_WAITING))
		add(guard, stripes, is_allowed ? -WAITING : WAITING);
	io->guard_state = is_allowed ? WRITE_RUNNING : WRITE_WAITING;
	return is_allowed;
}

/* The I/O itself serves as the compare and as the write, and is restored before it ends. */
static bool may_start_pair(struct bdev_guard *guard, struct plx_bdev_io *io)
{
	if (io->guard_state == FREE && try_lock(guard, stripes_of(io)))
		io->guard_state = PAIR_DRAINING;
	if (io->guard_state == FREE || !has_drained(guard, stripes_of(io)))
		return false;
	io->guard_state = PAIR_COMPARING;
	io->type = PLX_IO_COMPARE;
	io->iov_count = 1;
	return true;
}

static bool may_start(struct plx_bdev_channel *channel, struct plx_bdev_io *io)
{
	if (!channel->guard) {
		ask_for_guard(channel->bdev->core);
		return false;
	}
	account_for(channel, io);
	return io->type == PLX_IO_COMPARE_AND_WRITE ? may_start_pair(channel->guard, io)
						    : may_start_write(channel->guard, io);
}

static void let_go(struct plx_bdev_channel *channel, struct plx_bdev_io *io)
{
	enum state state = io->guard_state;

	add(channel->guard, stripes_of(io),
	    -(state == WRITE_WAITING   ? WAITING
	      : state == WRITE_RUNNING ? WRITING
				       : LOCKED));
	if (state >= PAIR_COMPARING) {
		io->type = PLX_IO_COMPARE_AND_WRITE;
		io->iov -= state == PAIR_WRITING;
		io->iov_count = 2;
	}
	io->guard_state = FREE;
	if (!plx_list_is_empty(&channel->excluded))
		plx_timer_start(&channel->guard_retry, 0);
}

enum plx_io_status bdev_guard_advance(struct plx_bdev_channel *channel, struct plx_bdev_io *io,
				      enum plx_io_status status)
{
	if (io->guard_state == PAIR_COMPARING && status == PLX_IO_OK) {
		io->guard_state = PAIR_WRITING;
		io->type = PLX_IO_WRITE;
		io->iov++;
		status = channel->is_resetting ? PLX_IO_ABORTED : bdev_start(channel, io);
	}
	if (status == PLX_IO_PENDING)
		return status;
	account_for(channel, io);
	if (io->guard_state != FREE)
		let_go(channel, io);
	return status;
}

enum plx_io_status bdev_guard_enter(struct plx_bdev_channel *channel, struct plx_bdev_io *io)
{
	if (may_start(channel, io))
		return bdev_guard_advance(channel, io, bdev_start(channel, io));
	plx_list_append(&channel->excluded, &io->link);
	channel->guard_retry_us = MIN_RETRY_US;
	if (!channel->guard_retry.is_pending)
		plx_timer_start(&channel->guard_retry, MIN_RETRY_US);
	return PLX_IO_PENDING;
}

static void retry(struct plx_timer *timer)
{
	struct plx_bdev_channel *channel =
		plx_container_of(timer, struct plx_bdev_channel, guard_retry);
	struct plx_list due = PLX_LIST_INIT(due);

	/* Behind a slow disk it looks less and less often, so that the reactor can sleep. */
	channel->guard_retry_us = plx_min(channel->guard_retry_us * UINT64_C(2), MAX_RETRY_US);
	plx_list_splice(&due, &channel->excluded);
	for (struct plx_bdev_io *io; (io = plx_list_pop(&due, struct plx_bdev_io, link));) {
		if (may_start(channel, io)) {
			channel->guard_retry_us = MIN_RETRY_US;
			bdev_settle(io, bdev_start(channel, io));
		} else {
			plx_list_append(&channel->excluded, &io->link);
		}
	}
	if (!plx_list_is_empty(&channel->excluded) && !timer->is_pending)
		plx_timer_start(timer, channel->guard_retry_us);
}

void bdev_guard_init(struct plx_bdev_channel *channel)
{
	plx_list_init(&channel->excluded);
	channel->guard_retry.fire = retry;
	channel->guarded_types =
		PLX_IO_BIT(PLX_IO_COMPARE_AND_WRITE) & ~channel->bdev->limits.types;
}
