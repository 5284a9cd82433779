/*
 * The control lock, and the threads that run tasks under it.
 *
 * One queue holds both tasks that have not begun and threads that want the lock back. Whoever
 * gives the lock up hands it straight to the head of that queue, so nothing can be overtaken.
 */
#include "internal.h"

#include <assert.h>
#include <errno.h>
#include <stdatomic.h>

/* A thread for each task that is waiting; past the limit, new tasks wait for one to end. */
enum { MAX_WORKERS = 4096, MAX_IDLE_WORKERS = 4 };

/* Stands in the queue for a thread; told from a task by having no `run`. */
struct sleeper {
	struct plx_task place;
	struct plx_event turn;
};

struct idle_worker {
	struct plx_list link;
	struct plx_task *task;
	struct plx_event hired;
};

/* `guard` protects these for a few instructions at a time. No reactor takes it. */
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static struct plx_task *queue, **queue_end = &queue;
static struct plx_list idle_workers = PLX_LIST_INIT(idle_workers);
static unsigned worker_count, idle_count;
static bool is_taken;

static cpu_set_t worker_cpus;
static _Atomic bool is_stopping;
static __thread bool is_holder;

static void queue_append(struct plx_task *task)
{
	task->next = NULL;
	*queue_end = task;
	queue_end = &task->next;
}

static struct plx_task *queue_remove(struct plx_task **place)
{
	struct plx_task *task = *place;

	*place = task->next;
	if (!*place)
		queue_end = place;
	return task;
}

static void *worker_run(void *arg);

static bool spawn_worker(struct plx_task *task)
{
	pthread_t thread;

	if (worker_count == MAX_WORKERS ||
	    reactor_thread_create(&thread, "control", &worker_cpus, worker_run, task))
		return false;
	pthread_detach(thread);
	worker_count++;
	return true;
}

/* Gives the head of the queue, a task, to a thread along with the lock. */
static bool hire_worker(void)
{
	struct idle_worker *worker = plx_list_pop(&idle_workers, struct idle_worker, link);
	struct plx_task *task = queue_remove(&queue);

	if (worker) {
		idle_count--;
		worker->task = task;
		plx_event_set(&worker->hired);
		return true;
	}
	if (spawn_worker(task))
		return true;
	if (!queue)
		queue_end = &task->next;
	queue = task;
	return false;
}

static void hand_over(void)
{
	if (queue && queue->run && hire_worker())
		return;
	for (struct plx_task **place = &queue; *place; place = &(*place)->next) {
		if (!(*place)->run) {
			struct plx_task *found = queue_remove(place);

			plx_event_set(&plx_container_of(found, struct sleeper, place)->turn);
			return;
		}
	}
	is_taken = false;
}

/* Returns with the lock and the next task, or without either if this thread is not needed. */
static struct plx_task *next_task(void)
{
	struct idle_worker self = { 0 };

	pthread_mutex_lock(&guard);
	if (queue && queue->run) {
		struct plx_task *task = queue_remove(&queue);

		pthread_mutex_unlock(&guard);
		return task;
	}
	hand_over();
	bool stays = idle_count < MAX_IDLE_WORKERS;
	if (stays) {
		plx_list_prepend(&idle_workers, &self.link);
		idle_count++;
	} else {
		worker_count--;
	}
	pthread_mutex_unlock(&guard);
	if (stays)
		reactor_event_block(&self.hired, PLX_WAIT_FOREVER);
	return self.task;
}

static void *worker_run(void *arg)
{
	is_holder = true;
	for (struct plx_task *task = arg; task; task = next_task())
		task->run(task);
	return NULL;
}

static void do_nothing(struct plx_task *task)
{
}

/* One thread stays from the start, so that tasks still run when no more can be made. */
int reactor_tasks_start(const cpu_set_t *cpus)
{
	static struct plx_task first = { .run = do_nothing };
	bool was_holder = is_holder;

	if (!was_holder)
		plx_control_lock();
	worker_cpus = *cpus;
	reactor_task_enqueue(&first);
	plx_task_yield();
	pthread_mutex_lock(&guard);
	int result = worker_count ? 0 : -EAGAIN;
	pthread_mutex_unlock(&guard);
	if (!was_holder)
		plx_control_unlock();
	return result;
}

void reactor_task_enqueue(struct plx_task *task)
{
	pthread_mutex_lock(&guard);
	queue_append(task);
	pthread_mutex_unlock(&guard);
}

void plx_control_lock(void)
{
	struct sleeper self = { 0 };
	int saved_errno = errno;

	assert(!is_holder && !plx_reactor_current());
	pthread_mutex_lock(&guard);
	bool must_wait = is_taken;
	if (must_wait)
		queue_append(&self.place);
	is_taken = true;
	pthread_mutex_unlock(&guard);
	if (must_wait)
		reactor_event_block(&self.turn, PLX_WAIT_FOREVER);
	is_holder = true;
	errno = saved_errno;
}

void plx_control_unlock(void)
{
	int saved_errno = errno;

	assert(is_holder);
	is_holder = false;
	pthread_mutex_lock(&guard);
	hand_over();
	pthread_mutex_unlock(&guard);
	errno = saved_errno;
}

bool plx_control_is_held(void)
{
	return is_holder;
}

void plx_control_set_stopping(void)
{
	is_stopping = true;
}

bool plx_control_is_stopping(void)
{
	return is_stopping;
}
