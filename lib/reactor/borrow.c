/* Hands a reactor back and forth between its own thread and a borrower's. */
#include "internal.h"

#include <pollux/reactor_borrow.h>

#include <stdatomic.h>
#include <unistd.h>

enum { ABSENCE_US = 4000 };

struct request {
	struct plx_message message;
	struct plx_event was_heard;
};

static void become(struct plx_reactor *reactor)
{
	plx_reactor_local =
		(struct plx_reactor_local){ reactor, plx_max(plx_ticks(), reactor->left_ticks),
					    reactor->index };
}

static bool take(struct plx_reactor *reactor, enum reactor_holder holder)
{
	enum reactor_holder nobody = REACTOR_NOBODY;

	if (!atomic_compare_exchange_strong(&reactor->holder, &nobody, holder))
		return false;
	become(reactor);
	return true;
}

void plx_reactor_leave(void)
{
	struct plx_reactor *reactor = plx_reactor_current();

	atomic_store_explicit(&reactor->left_ticks, plx_now(), memory_order_relaxed);
	plx_reactor_local.reactor = NULL;
	/* Pairs with take(). */
	atomic_store_explicit(&reactor->holder, REACTOR_NOBODY, memory_order_release);
}

void reactor_lend(struct plx_reactor *reactor)
{
	struct plx_event *was_heard = reactor->borrower;
	uint64_t left_ticks;

	reactor->borrower = NULL;
	plx_reactor_leave();
	plx_event_set(was_heard);
	do {
		left_ticks = reactor->left_ticks;
		usleep(ABSENCE_US);
	} while (left_ticks != reactor->left_ticks || !take(reactor, REACTOR_OWN_THREAD));
}

/* It may meanwhile have gone to another borrower, which then runs this. */
static void hear_request(struct plx_message *message)
{
	struct request *request = plx_container_of(message, struct request, message);
	struct plx_reactor *reactor = plx_reactor_current();

	if (reactor->holder == REACTOR_OWN_THREAD && !reactor->borrower)
		reactor->borrower = &request->was_heard;
	else
		plx_event_set(&request->was_heard);
}

void plx_reactor_enter(struct plx_reactor *reactor)
{
	while (plx_unlikely(!take(reactor, REACTOR_BORROWER))) {
		struct request request = { .message.run = hear_request };

		if (reactor->holder == REACTOR_OWN_THREAD) {
			plx_reactor_send(reactor, &request.message);
			reactor_event_block(&request.was_heard, PLX_WAIT_FOREVER);
		} else {
			sched_yield();
		}
	}
}

void plx_reactor_turn(bool may_sleep)
{
	reactor_turn(plx_reactor_current(), may_sleep);
}
