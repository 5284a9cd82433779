/* Changes a table of device addresses. Tables only grow, so that readers need no lock. */
#include <pollux/env_pci.h>

#include <errno.h>
#include <stdlib.h>

static _Atomic uint64_t *new_table(void)
{
	return calloc(PLX_IOVA_TABLE_ENTRIES, sizeof(_Atomic uint64_t));
}

static _Atomic uint64_t *small_pages_of(uint64_t entry)
{
	return entry & PLX_IOVA_IS_MAPPED ? NULL : (_Atomic uint64_t *)(uintptr_t)entry;
}

/* The range lies within one huge page. */
static int set_within(struct plx_iova_map *map, uintptr_t address, size_t bytes, uint64_t value)
{
	_Atomic uint64_t *_Atomic *gib = &map->gibs[address >> 30];

	if (!*gib && value)
		*gib = new_table();
	if (!*gib)
		return value ? -ENOMEM : 0;
	_Atomic uint64_t *entry = &(*gib)[address >> 21 & (PLX_IOVA_TABLE_ENTRIES - 1)];
	_Atomic uint64_t *small = small_pages_of(*entry);
	if (!small && (bytes == PLX_HUGE_PAGE_BYTES || !value)) {
		*entry = value;
		return 0;
	}
	if (!small) {
		small = new_table();
		if (!small)
			return -ENOMEM;
		*entry = (uintptr_t)small;
	}
	for (uintptr_t end = address + bytes; address < end; address += PLX_PAGE_BYTES)
		small[address >> 12 & (PLX_IOVA_TABLE_ENTRIES - 1)] = value;
	return 0;
}

static int set_range(struct plx_iova_map *map, uintptr_t address, size_t bytes, uint64_t value)
{
	for (size_t piece; bytes; address += piece, bytes -= piece) {
		if (address >> 30 >= PLX_IOVA_GIB_ENTRIES)
			return -ERANGE;
		piece = plx_min(bytes, PLX_HUGE_PAGE_BYTES - address % PLX_HUGE_PAGE_BYTES);
		int result = set_within(map, address, piece, value);
		if (result)
			return result;
	}
	return 0;
}

int plx_iova_map_set(struct plx_iova_map *map, const void *base, size_t bytes, uint64_t iova)
{
	return set_range(map, (uintptr_t)base, bytes,
			 (iova - (uintptr_t)base) | PLX_IOVA_IS_MAPPED);
}

void plx_iova_map_clear(struct plx_iova_map *map, const void *base, size_t bytes)
{
	set_range(map, (uintptr_t)base, bytes, 0);
}

void plx_iova_map_reset(struct plx_iova_map *map)
{
	for (size_t i = 0; i < PLX_IOVA_GIB_ENTRIES; i++) {
		_Atomic uint64_t *table = map->gibs[i];

		if (!table)
			continue;
		for (size_t j = 0; j < PLX_IOVA_TABLE_ENTRIES; j++)
			free(small_pages_of(table[j]));
		free(table);
		map->gibs[i] = NULL;
	}
}
