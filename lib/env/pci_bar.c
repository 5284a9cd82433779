/*
 * Maps a device's registers so that its removal cannot kill the process: the kernel takes the
 * mapping away, and the SIGBUS that follows puts ones in its place, as the bus itself would.
 */
#include "pci.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

enum { MAX_DEVICES = 1024, MAX_REGISTER_BYTES = PLX_MIB };

static struct {
	char *_Atomic base;
	_Atomic size_t bytes;
} bars[MAX_DEVICES];
static struct sigaction previous_action;

/* Filled elsewhere and moved into place, so that no other thread can read a zero. */
static bool replace_with_ones(void *base, size_t bytes)
{
	void *ones = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (ones == MAP_FAILED)
		return false;
	memset(ones, 0xff, bytes);
	return mremap(ones, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, base) != MAP_FAILED;
}

static void pass_on(int number, siginfo_t *info, void *context)
{
	if (previous_action.sa_flags & SA_SIGINFO) {
		previous_action.sa_sigaction(number, info, context);
	} else if (previous_action.sa_handler != SIG_DFL && previous_action.sa_handler != SIG_IGN) {
		previous_action.sa_handler(number);
	} else {
		signal(number, SIG_DFL);
		raise(number);
	}
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
	int saved_errno = errno;

	for (size_t i = 0; i < MAX_DEVICES; i++) {
		char *base = bars[i].base;

		if (base && (uintptr_t)info->si_addr - (uintptr_t)base < bars[i].bytes &&
		    replace_with_ones(base, bars[i].bytes)) {
			errno = saved_errno;
			return;
		}
	}
	pass_on(number, info, context);
}

static void catch_bus_errors(void)
{
	static bool is_catching;
	struct sigaction action = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO };

	if (!is_catching)
		is_catching = !sigaction(SIGBUS, &action, &previous_action);
}

static size_t find_bar(const volatile void *base)
{
	size_t i = 0;

	while (i < MAX_DEVICES && bars[i].base != base)
		i++;
	return i;
}

int pci_bar_map(struct pci_device *device, int fd, off_t offset, uint64_t bytes,
		struct plx_error *error)
{
	size_t place = find_bar(NULL);

	if (place == MAX_DEVICES)
		return plx_fail(error, -ENOSPC, "too_many_devices", NULL,
				"At most %d PCI devices may be open.", MAX_DEVICES);
	bytes = plx_min(bytes, MAX_REGISTER_BYTES);
	void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
	if (base == MAP_FAILED)
		return plx_fail_errno(error, "traddr", "Cannot map the registers of PCI device %s",
				      device->public.address);
	catch_bus_errors();
	bars[place].bytes = bytes;
	bars[place].base = base;
	device->public.registers = base;
	device->public.register_bytes = bytes;
	return 0;
}

void pci_bar_unmap(struct pci_device *device)
{
	if (!device->public.registers)
		return;
	bars[find_bar(device->public.registers)].base = NULL;
	munmap((void *)device->public.registers, device->public.register_bytes);
}
