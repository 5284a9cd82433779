/* The threads of reactors and control tasks. */
#include "internal.h"

#include <signal.h>

int reactor_thread_create(pthread_t *thread, const char *name, const cpu_set_t *cpus,
			  void *(*run)(void *), void *arg)
{
	static const int faults[] = { SIGBUS, SIGSEGV, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS };
	pthread_attr_t attributes;
	sigset_t blocked;

	sigfillset(&blocked);
	for (size_t i = 0; i < PLX_COUNT_OF(faults); i++)
		sigdelset(&blocked, faults[i]);
	int result = pthread_attr_init(&attributes);
	if (result)
		return -result;
	result = pthread_attr_setsigmask_np(&attributes, &blocked);
	if (!result)
		result = pthread_attr_setaffinity_np(&attributes, sizeof(*cpus), cpus);
	if (!result)
		result = pthread_create(thread, &attributes, run, arg);
	pthread_attr_destroy(&attributes);
	if (!result)
		pthread_setname_np(*thread, name);
	return -result;
}
