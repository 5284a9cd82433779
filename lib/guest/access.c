/* Translates addresses and logs dirty pages. No system calls, no locks. */
#include <pollux/guest.h>

#include <string.h>

enum { LOG_PAGE_SHIFT = 12 };

const struct plx_guest_region *plx_guest_find(const struct plx_guest_map *map,
					      uint64_t guest_address)
{
	if (!map || !map->count)
		return NULL;

	const struct plx_guest_region *region = map->regions;
	for (unsigned count = map->count; count > 1; count -= count / 2) {
		if (region[count / 2].guest_address <= guest_address)
			region += count / 2;
	}
	return guest_address - region->guest_address < region->bytes ? region : NULL;
}

void *plx_guest_from_monitor(const struct plx_guest_map *map, uint64_t monitor_address,
			     uint64_t bytes)
{
	for (unsigned i = 0; map && i < map->count; i++) {
		const struct plx_guest_region *region = &map->regions[i];
		uint64_t offset = monitor_address - region->monitor_address;

		if (offset < region->bytes && bytes <= region->bytes - offset)
			return region->host + offset;
	}
	return NULL;
}

/* Takes from the front of a range the part that lies in one region. No region wraps around. */
static bool take_piece(const struct plx_guest_map *map, uint64_t *guest_address, uint64_t *bytes,
		       struct iovec *piece)
{
	const struct plx_guest_region *region = plx_guest_find(map, *guest_address);

	if (!region)
		return false;

	uint64_t offset = *guest_address - region->guest_address;
	*piece = (struct iovec){ region->host + offset, plx_min(*bytes, region->bytes - offset) };
	*guest_address += piece->iov_len;
	*bytes -= piece->iov_len;
	return true;
}

int plx_guest_translate(const struct plx_guest_map *map, uint64_t guest_address, uint64_t bytes,
			struct iovec *iov, unsigned room)
{
	unsigned count = 0;

	for (struct iovec piece; bytes; count++) {
		if (!take_piece(map, &guest_address, &bytes, &piece))
			return -1;
		if (count < room)
			iov[count] = piece;
	}
	return (int)count;
}

bool plx_guest_read(const struct plx_guest_map *map, uint64_t guest_address, void *to, size_t bytes)
{
	char *next = to;

	for (struct iovec piece; bytes; next += piece.iov_len) {
		if (!take_piece(map, &guest_address, &bytes, &piece))
			return false;
		memcpy(next, piece.iov_base, piece.iov_len);
	}
	return true;
}

void plx_guest_log_mark(const struct plx_guest_log *log, uint64_t guest_address, uint64_t bytes)
{
	if (!bytes)
		return;

	uint64_t last_address = guest_address + plx_min(bytes - 1, ~guest_address);
	uint64_t end = plx_min((last_address >> LOG_PAGE_SHIFT) + 1, log->bytes * 8);

	for (uint64_t page = guest_address >> LOG_PAGE_SHIFT; page < end;) {
		uint64_t count = plx_min(8 - page % 8, end - page);
		uint8_t bits = (uint8_t)(((1U << count) - 1) << page % 8);

		/* Pairs with the monitor, which clears a bit and then reads the page. */
		__atomic_fetch_or(&log->bits[page / 8], bits, __ATOMIC_SEQ_CST);
		page += count;
	}
}

void plx_guest_log_mark_host(const struct plx_guest_log *log, const struct plx_guest_map *map,
			     const void *host, uint64_t bytes)
{
	for (unsigned i = 0; i < map->count; i++) {
		const struct plx_guest_region *region = &map->regions[i];
		uint64_t offset = (uintptr_t)host - (uintptr_t)region->host;

		if (offset < region->bytes) {
			plx_guest_log_mark(log, region->guest_address + offset, bytes);
			return;
		}
	}
}
