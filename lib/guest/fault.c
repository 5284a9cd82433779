/* Survives a peer that shrinks a file which we have mapped. */
#include "internal.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

/* As many as Linux allows a process by default. */
enum { MAX_WINDOWS = 65536 };

/* The handler follows `window` only for the range that faulted, which is in use and so stays. */
static struct slot {
	_Atomic uintptr_t start, end;
	struct plx_guest_window *_Atomic window;
} slots[MAX_WINDOWS];
static _Atomic unsigned slot_count;
static struct sigaction earlier_action;

static struct plx_guest_window *window_at(uintptr_t address)
{
	for (struct slot *slot = slots; slot < slots + slot_count; slot++) {
		uintptr_t start = slot->start;

		/* The second look at `start` rules out a slot that changed hands meanwhile. */
		if (start && address >= start && address < slot->end && slot->start == start)
			return slot->window;
	}
	return NULL;
}

static bool replace_with_zeroes(const struct plx_mem_region *mapping)
{
	return mmap(mapping->base, mapping->bytes, PROT_READ | PROT_WRITE,
		    MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

static void pass_on(int number, siginfo_t *info, void *context)
{
	if (earlier_action.sa_flags & SA_SIGINFO) {
		earlier_action.sa_sigaction(number, info, context);
		return;
	}
	sigaction(number, &earlier_action, NULL);
	(void)raise(number);
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
	int saved_errno = errno;
	bool is_fault = info->si_code > 0;
	struct plx_guest_window *window = is_fault ? window_at((uintptr_t)info->si_addr) : NULL;

	/* The owner hears first, so that no other thread takes the zeroes for the guest's data. */
	if (window)
		window->fault->notify(window->fault);
	if (!window || !replace_with_zeroes(&window->mapping))
		pass_on(number, info, context);
	errno = saved_errno;
}

int guest_fault_watch(struct plx_guest_window *window, struct plx_error *error)
{
	struct sigaction action = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO };
	unsigned index = 0;

	if (!slot_count)
		sigaction(SIGBUS, &action, &earlier_action);
	while (index < slot_count && slots[index].start)
		index++;
	if (index == MAX_WINDOWS)
		return plx_fail(error, -ENOSPC, "too_many_regions", NULL,
				"The VMs have %d memory regions between them, which is the limit.",
				MAX_WINDOWS);
	window->slot = index;
	slots[index].window = window;
	slots[index].end = (uintptr_t)window->mapping.base + window->mapping.bytes;
	slots[index].start = (uintptr_t)window->mapping.base;
	if (index == slot_count)
		slot_count++;
	return 0;
}

void guest_fault_unwatch(struct plx_guest_window *window)
{
	slots[window->slot].start = 0;
}
