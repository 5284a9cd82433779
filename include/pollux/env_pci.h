/* PCI functions driven from user space, through vfio-pci or uio_pci_generic. */
#pragma once

#include <pollux/env.h>

#define PLX_PCI_ADDRESS_BYTES 20

/*
 * Takes "0000:60:00.0", "60:00.0" or "0000.60.00.0" and writes the first of these spellings.
 * `address` may be `text`.
 */
bool plx_pci_parse_address(char address[PLX_PCI_ADDRESS_BYTES], const char *text);

/* ---- Which devices may be taken. Set these before anything else here is used. ---- */

/* Each may be repeated; they exclude each other. */
int plx_pci_allow(const char *address, struct plx_error *error);
int plx_pci_block(const char *address, struct plx_error *error);
void plx_pci_disable(void);
/* The UUID that VFIO demands for an SR-IOV function. */
int plx_pci_set_vf_token(const char *uuid, struct plx_error *error);

/* ---- The addresses by which a device knows our memory ---- */

#define PLX_IOVA_NONE UINT64_MAX

/*
 * A page table. Any thread may translate without a lock, while one at a time changes it. An entry
 * is 0, or a device's address less ours with PLX_IOVA_IS_MAPPED, or a pointer to the entries for
 * the small pages of a huge one.
 */
enum { PLX_IOVA_IS_MAPPED = 1, PLX_IOVA_TABLE_ENTRIES = 512, PLX_IOVA_GIB_ENTRIES = 1 << 17 };

struct plx_iova_map {
	_Atomic uint64_t *_Atomic gibs[PLX_IOVA_GIB_ENTRIES];
};

/* Zeroed is empty. Both take whole pages; -ENOMEM or -ERANGE may leave some of them set. */
int plx_iova_map_set(struct plx_iova_map *map, const void *base, size_t bytes, uint64_t iova);
void plx_iova_map_clear(struct plx_iova_map *map, const void *base, size_t bytes);
/* Frees what it holds, once nothing translates with it, and leaves it empty. */
void plx_iova_map_reset(struct plx_iova_map *map);

/* PLX_IOVA_NONE if the device cannot reach it. `*run` is how far on the answer surely holds. */
static inline uint64_t plx_iova_of(const struct plx_iova_map *map, const void *memory, size_t *run)
{
	uintptr_t address = (uintptr_t)memory;
	uint64_t page_bytes = PLX_HUGE_PAGE_BYTES;

	if (plx_unlikely(address >> 30 >= PLX_IOVA_GIB_ENTRIES))
		return PLX_IOVA_NONE;
	const _Atomic uint64_t *table = map->gibs[address >> 30];
	if (plx_unlikely(!table))
		return PLX_IOVA_NONE;
	uint64_t entry = table[address >> 21 & (PLX_IOVA_TABLE_ENTRIES - 1)];
	if (plx_unlikely(!(entry & PLX_IOVA_IS_MAPPED))) {
		table = (const _Atomic uint64_t *)(uintptr_t)entry;
		entry = table ? table[address >> 12 & (PLX_IOVA_TABLE_ENTRIES - 1)] : 0;
		if (!entry)
			return PLX_IOVA_NONE;
		page_bytes = PLX_PAGE_BYTES;
	}
	*run = page_bytes - (address & (page_bytes - 1));
	return address + entry - PLX_IOVA_IS_MAPPED;
}

/* ---- Devices. Any thread but a reactor's, and one at a time for a device. ---- */

#define PLX_PCI_CLASS_NVME 0x010802

struct plx_pci_device {
	char address[PLX_PCI_ADDRESS_BYTES];
	int numa_node;
	/* The start of BAR 0. Once the device has gone it reads as all ones, and never faults. */
	volatile void *registers;
	size_t register_bytes;
	/* Follows every registered region that the device can safely reach. */
	const struct plx_iova_map *iova_map;
	/* If not -1, this reports those epoll events, or an error, when the kernel wants it back.
	 */
	int recall_fd;
	uint32_t recall_events;
};

/* Calls `found`, in order of address, for each device of the class that is free to be opened. */
int plx_pci_scan(uint32_t class_code, void (*found)(void *arg, const char *address), void *arg,
		 struct plx_error *error);
/* Fails if this process would not be allowed to open it, even once it is free. */
int plx_pci_check(const char *address, struct plx_error *error);
/* Takes it from every other process. This and closing may block, for a reset and for pinning. */
int plx_pci_open(const char *address, uint32_t class_code, struct plx_pci_device **opened,
		 struct plx_error *error);
void plx_pci_close(struct plx_pci_device *device);
/* Whether it may reach memory; at first it may not. Forbidding succeeds if the device has gone. */
int plx_pci_set_bus_master(struct plx_pci_device *public, bool is_allowed);

/* A descriptor that is readable when the kernel has news of devices, or a negative errno. */
int plx_pci_monitor_open(struct plx_error *error);
/* Takes the news. True if plx_pci_scan() may now find more. */
bool plx_pci_monitor_read(int fd);
