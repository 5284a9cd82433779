/* A reactor's load, as another thread sees it. */
#include "internal.h"

void plx_reactor_peek_load(const struct plx_reactor *reactor, struct plx_reactor_load *load)
{
	/* In this order: a reactor that wakes meanwhile has its sleep counted once at most. */
	uint64_t now = plx_ticks(), slept = plx_peek(&reactor->stats.sleep_ticks);
	uint64_t sleep_began = plx_peek(&reactor->sleep_began);
	uint64_t pass_began = plx_peek(&reactor->pass_began);

	*load = (struct plx_reactor_load){
		.busy_ticks = plx_peek(&reactor->stats.busy_ticks),
		.sleep_ticks = slept + (sleep_began ? now - plx_min(sleep_began, now) : 0),
		.pass_ticks = sleep_began || !pass_began ? 0 : now - plx_min(pass_began, now),
		.sleep_count = plx_peek(&reactor->stats.sleep_count),
		.stall_count = plx_peek(&reactor->stall_count),
	};
}
