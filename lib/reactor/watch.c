/*
 * The thread that turns outside events into tasks: a ready descriptor, or a task started by a
 * thread that may not wait for the control lock. It collects them with the lock held, so a watch
 * that has been stopped is never seen again.
 */
#include "internal.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { EVENT_BATCH = 64 };

struct plx_watch {
	struct plx_task task;
	void (*ready)(void *arg);
	void *arg;
	int fd;
	uint32_t events;
	enum { WATCH_ARMED, WATCH_QUEUED, WATCH_RUNNING, WATCH_HELD } state;
	bool is_stopped, is_gated;
	struct plx_list held_link;
	pthread_t runner;
	struct plx_event *finished; /* of a task that waits in plx_watch_stop() */
};

static int epoll_fd = -1, inbox_fd = -1;
static struct plx_task *_Atomic inbox; /* newest first */

static bool is_gate_closed;
static unsigned running_gated_count;
static struct plx_list held = PLX_LIST_INIT(held);

void plx_task_start(struct plx_task *task)
{
	if (plx_control_is_held()) {
		reactor_task_enqueue(task);
		return;
	}
	struct plx_task *newest = atomic_load_explicit(&inbox, memory_order_relaxed);
	do
		task->next = newest;
	while (!atomic_compare_exchange_weak(&inbox, &newest, task));
	if (!newest)
		eventfd_write(inbox_fd, 1);
}

static void empty_inbox(void)
{
	struct plx_task *oldest = NULL, *next;

	for (struct plx_task *task = atomic_exchange(&inbox, NULL); task; task = next) {
		next = task->next;
		task->next = oldest;
		oldest = task;
	}
	for (; oldest; oldest = next) {
		next = oldest->next;
		reactor_task_enqueue(oldest);
	}
}

static int arm(struct plx_watch *watch, int operation)
{
	struct epoll_event event = { .events = watch->events | EPOLLONESHOT, .data.ptr = watch };

	watch->state = WATCH_ARMED;
	return epoll_ctl(epoll_fd, operation, watch->fd, &event);
}

static void watch_run(struct plx_task *task)
{
	struct plx_watch *watch = plx_container_of(task, struct plx_watch, task);

	if (watch->is_gated && is_gate_closed && !watch->is_stopped) {
		watch->state = WATCH_HELD;
		plx_list_append(&held, &watch->held_link);
		return;
	}
	watch->state = WATCH_RUNNING;
	watch->runner = pthread_self();
	running_gated_count += watch->is_gated;
	if (!watch->is_stopped)
		watch->ready(watch->arg);
	running_gated_count -= watch->is_gated;
	if (!watch->is_stopped) {
		arm(watch, EPOLL_CTL_MOD);
		return;
	}
	if (watch->finished)
		plx_event_set(watch->finished);
	free(watch);
}

static void collect(void)
{
	struct epoll_event events[EVENT_BATCH];
	int count = epoll_wait(epoll_fd, events, EVENT_BATCH, 0);

	for (int i = 0; i < count; i++) {
		struct plx_watch *watch = events[i].data.ptr;

		if (watch) {
			watch->state = WATCH_QUEUED;
			reactor_task_enqueue(&watch->task);
		} else {
			empty_inbox();
		}
	}
}

static void *watch_all(void *arg)
{
	for (;;) {
		poll(&(struct pollfd){ .fd = epoll_fd, .events = POLLIN }, 1, -1);
		plx_control_lock();
		collect();
		plx_control_unlock();
	}
	return NULL;
}

int reactor_watches_start(const cpu_set_t *cpus)
{
	static bool is_started;
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	pthread_t thread;

	if (is_started)
		return 0;
	epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	inbox_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (epoll_fd < 0 || inbox_fd < 0 || epoll_ctl(epoll_fd, EPOLL_CTL_ADD, inbox_fd, &event))
		return -errno;
	int result = reactor_thread_create(&thread, "control_events", cpus, watch_all, NULL);
	if (!result)
		pthread_detach(thread);
	is_started = !result;
	return result;
}

struct plx_watch *plx_watch_start(int fd, uint32_t events, void (*ready)(void *arg), void *arg)
{
	struct plx_watch *watch = malloc(sizeof(*watch));

	if (!watch)
		return NULL;
	*watch = (struct plx_watch){
		.task.run = watch_run, .ready = ready, .arg = arg, .fd = fd, .events = events
	};
	if (arm(watch, EPOLL_CTL_ADD)) {
		free(watch);
		return NULL;
	}
	return watch;
}

void plx_watch_set_events(struct plx_watch *watch, uint32_t events)
{
	if (watch->events == events)
		return;
	watch->events = events;
	if (watch->state == WATCH_ARMED)
		arm(watch, EPOLL_CTL_MOD);
}

void plx_watch_stop(struct plx_watch *watch)
{
	struct plx_event finished = { 0 };

	if (!watch || watch->is_stopped)
		return;
	epoll_ctl(epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
	watch->is_stopped = true;
	if (watch->state == WATCH_HELD)
		plx_list_remove(&watch->held_link);
	if (watch->state == WATCH_ARMED || watch->state == WATCH_HELD) {
		free(watch);
	} else if (watch->state == WATCH_RUNNING && !pthread_equal(watch->runner, pthread_self())) {
		watch->finished = &finished;
		plx_event_wait(&finished, PLX_WAIT_FOREVER);
	}
}

struct plx_watch *plx_watch_start_gated(int fd, uint32_t events, void (*ready)(void *arg),
					void *arg)
{
	struct plx_watch *watch = plx_watch_start(fd, events, ready, arg);

	if (watch)
		watch->is_gated = true;
	return watch;
}

void plx_watch_gate_close(void)
{
	is_gate_closed = true;
}

void plx_watch_gate_open(void)
{
	is_gate_closed = false;
	for (struct plx_watch *watch; (watch = plx_list_pop(&held, struct plx_watch, held_link));)
		arm(watch, EPOLL_CTL_MOD);
}

bool plx_watch_gate_is_busy(void)
{
	return running_gated_count;
}
