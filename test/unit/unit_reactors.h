/* For tests that need reactors. Afterwards the calling thread is a control task. */
#pragma once

#include <pollux/reactor_task.h>

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

/* They may run on any CPU that the test may, so this works on a machine of any size. */
static inline void unit_start_reactors(unsigned count)
{
	struct plx_reactor_config configs[8] = { 0 };
	struct plx_error error = { 0 };
	cpu_set_t allowed;

	if (count > PLX_COUNT_OF(configs) || sched_getaffinity(0, sizeof(allowed), &allowed))
		abort();
	for (unsigned i = 0; i < count; i++) {
		configs[i].core = i;
		for (unsigned cpu = 0; cpu < PLX_MAX_CPUS; cpu++) {
			if (CPU_ISSET(cpu, &allowed))
				plx_cpuset_add(&configs[i].cpus, cpu);
		}
	}
	plx_control_lock();
	if (plx_env_init(&(struct plx_env_options){ .no_huge = true }, &error) ||
	    plx_reactors_start(configs, count, &error)) {
		fprintf(stderr, "%s\n", error.hint);
		abort();
	}
}
