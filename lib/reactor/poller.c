/* Pollers, and the parking of those that have gone quiet. */
#include "internal.h"

#include <stdatomic.h>
#include <sys/epoll.h>

enum {
	/* A long pass makes every poller look idle by the clock, so count its polls as well. */
	MIN_IDLE_POLLS = 8,
	EVENT_BATCH = 64,
};

void plx_poller_start(struct plx_poller *poller, const struct plx_poller_ops *ops, int fd)
{
	struct plx_reactor *reactor = plx_reactor_current();

	*poller = (struct plx_poller){
		.fd = fd, .events = EPOLLIN, .ops = ops, .id = ++reactor->next_poller_id
	};
	plx_list_append(&reactor->active, &poller->link);
	reactor->stats.active_pollers++;
}

/* Takes it off whichever list it is on. */
static void unlist(struct plx_reactor *reactor, struct plx_poller *poller)
{
	if (reactor->next_active == &poller->link)
		reactor->next_active = poller->link.next;
	plx_list_remove(&poller->link);
	if (!poller->is_parked) {
		reactor->stats.active_pollers--;
		return;
	}
	/* In an epoll set, even disabled, a socket costs its sender a callback for each packet. */
	if (poller->fd >= 0) {
		epoll_ctl(reactor->epoll_fd, EPOLL_CTL_DEL, poller->fd, NULL);
		reactor->parked_descriptors--;
	}
	poller->is_parked = false;
	reactor->stats.parked_pollers--;
}

void plx_poller_stop(struct plx_poller *poller)
{
	struct plx_reactor *reactor = plx_reactor_current();

	if (!plx_list_is_linked(&poller->link))
		return;
	if (reactor->polling == poller)
		reactor->polling = NULL;
	unlist(reactor, poller);
}

static void disarm(struct plx_poller *poller)
{
	poller->idle_polls = 0;
	if (poller->ops->disarm)
		poller->ops->disarm(poller);
}

void plx_poller_unpark(struct plx_poller *poller)
{
	struct plx_reactor *reactor = plx_reactor_current();

	if (!poller->is_parked)
		return;
	unlist(reactor, poller);
	plx_list_append(&reactor->active, &poller->link);
	reactor->stats.active_pollers++;
	disarm(poller);
}

bool reactor_unpark_ready(struct plx_reactor *reactor, int timeout_ms)
{
	struct epoll_event events[EVENT_BATCH];
	int count = epoll_wait(reactor->epoll_fd, events, EVENT_BATCH, timeout_ms);

	for (int i = 0; i < count; i++) {
		if (events[i].data.ptr) /* the reactor's own wake-up has none */
			plx_poller_unpark(events[i].data.ptr);
	}
	return count > 0;
}

static bool park(struct plx_reactor *reactor, struct plx_poller *poller)
{
	struct epoll_event event = { .events = poller->events, .data.ptr = poller };

	if (poller->fd >= 0) {
		if (epoll_ctl(reactor->epoll_fd, EPOLL_CTL_ADD, poller->fd, &event))
			return false;
		reactor->parked_descriptors++;
	}
	unlist(reactor, poller);
	plx_list_append(&reactor->parked, &poller->link);
	poller->is_parked = true;
	reactor->stats.parked_pollers++;
	return true;
}

/* Returns whether the last look found work. */
static bool try_to_park(struct plx_reactor *reactor, struct plx_poller *poller)
{
	poller->idle_polls = 0;
	if (poller->ops->arm && !poller->ops->arm(poller))
		return false;
	/* Pairs with the peer's fence: either it sees us armed, or this poll sees its work. */
	atomic_thread_fence(memory_order_seq_cst);
	bool worked = poller->ops->poll(poller);
	if (reactor->polling && (worked || !park(reactor, poller)))
		disarm(poller);
	return worked;
}

static bool poll_one(struct plx_reactor *reactor, struct plx_poller *poller)
{
	reactor->polling = poller;
	poller->run_count++;
	bool worked = poller->ops->poll(poller);

	if (plx_unlikely(!reactor->polling))
		return worked;
	if (worked) {
		poller->busy_count++;
		poller->idle_polls = 0;
		return true;
	}
	if (!poller->idle_polls++)
		poller->idle_since = plx_now();
	else if (poller->idle_polls >= MIN_IDLE_POLLS &&
		 plx_now() - poller->idle_since > reactor->idle_window_ticks)
		return try_to_park(reactor, poller);
	return false;
}

bool reactor_poll(struct plx_reactor *reactor)
{
	bool worked = false;

	for (struct plx_list *link = reactor->active.next; link != &reactor->active;
	     link = reactor->next_active) {
		reactor->next_active = link->next;
		worked |= poll_one(reactor, plx_container_of(link, struct plx_poller, link));
	}
	return worked;
}

void plx_reactor_visit_pollers(void (*visit)(const struct plx_poller *poller, void *arg), void *arg)
{
	struct plx_reactor *reactor = plx_reactor_current();

	plx_list_for_each(struct plx_poller, poller, &reactor->active, link)
		visit(poller, arg);
	plx_list_for_each(struct plx_poller, poller, &reactor->parked, link)
		visit(poller, arg);
}
