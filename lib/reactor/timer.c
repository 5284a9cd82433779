/*
 * Timers, in a pairing heap: it needs no allocation, so starting one cannot fail. A timer's
 * `previous` is its elder sibling or, for a first child, its parent.
 */
#include "internal.h"

/* Joins two heaps. */
static struct plx_timer *meld(struct plx_timer *a, struct plx_timer *b)
{
	if (!a || !b)
		return a ? a : b;
	struct plx_timer *root = b->deadline < a->deadline ? b : a, *child = root == a ? b : a;

	child->previous = root;
	child->sibling = root->child;
	if (root->child)
		root->child->previous = child;
	root->child = child;
	return root;
}

/* Takes the first of a chain of siblings, as a heap of its own. */
static struct plx_timer *take_first(struct plx_timer **chain)
{
	struct plx_timer *first = *chain;

	if (first) {
		*chain = first->sibling;
		first->sibling = first->previous = NULL;
	}
	return first;
}

/* Joins siblings in pairs, then the pairs from the last to the first. */
static struct plx_timer *meld_siblings(struct plx_timer *chain)
{
	struct plx_timer *pairs = NULL, *root = NULL;

	while (chain) {
		struct plx_timer *first = take_first(&chain);
		struct plx_timer *pair = meld(first, take_first(&chain));

		pair->sibling = pairs;
		pairs = pair;
	}
	while (pairs)
		root = meld(root, take_first(&pairs));
	return root;
}

void plx_timer_stop(struct plx_timer *timer)
{
	struct plx_reactor *reactor = plx_reactor_current();

	if (!timer->is_pending)
		return;
	if (timer == reactor->timers)
		reactor->timers = NULL;
	else if (timer->previous->child == timer)
		timer->previous->child = timer->sibling;
	else
		timer->previous->sibling = timer->sibling;
	if (timer->sibling)
		timer->sibling->previous = timer->previous;
	reactor->timers = meld(reactor->timers, meld_siblings(timer->child));
	timer->is_pending = false;
	reactor->stats.timers--;
}

void plx_timer_start_at(struct plx_timer *timer, uint64_t deadline_ticks)
{
	struct plx_reactor *reactor = plx_reactor_current();

	plx_timer_stop(timer);
	/* Never in this pass, or a timer that restarts itself could hold the reactor. */
	timer->deadline = plx_max(deadline_ticks, plx_now() + 1);
	timer->child = timer->sibling = timer->previous = NULL;
	timer->is_pending = true;
	reactor->timers = meld(reactor->timers, timer);
	reactor->stats.timers++;
}

void plx_timer_start(struct plx_timer *timer, uint64_t delay_us)
{
	plx_timer_start_at(timer, plx_now() + plx_ticks_from_us(delay_us));
}

bool reactor_fire_timers(struct plx_reactor *reactor)
{
	bool fired = false;

	for (struct plx_timer *timer; (timer = reactor->timers) && timer->deadline <= plx_now();) {
		plx_timer_stop(timer);
		timer->fire(timer);
		fired = true;
	}
	return fired;
}
