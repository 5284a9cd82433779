/* Long computations, for control tasks. */
#include <pollux/reactor_task.h>

#include <semaphore.h>

/* Tasks may share cores with reactors, which a storm of connections must not crowd out. */
enum { MAX_AT_ONCE = 2 };

static sem_t turns;

__attribute__((constructor)) static void make_turns(void)
{
	sem_init(&turns, 0, MAX_AT_ONCE);
}

void plx_task_compute(void (*function)(void *arg), void *arg)
{
	plx_control_unlock();
	while (sem_wait(&turns))
		;
	function(arg);
	sem_post(&turns);
	plx_control_lock();
}
