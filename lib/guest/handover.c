/* A VM's memory, on its way to another daemon. */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

void plx_guest_window_export(const struct plx_guest_window *window, struct plx_record *record)
{
	if (!window)
		return;
	plx_record_put_fd(record, "file", window->fd);
	plx_record_put(record, "offset", window->offset);
	plx_record_put(record, "bytes", window->bytes);
}

static struct plx_guest_region_source take_source(struct plx_record *record)
{
	struct plx_guest_region_source source = { .fd = plx_record_take_fd(record, "file") };

	source.file_offset = plx_record_get(record, "offset", UINT64_MAX);
	source.bytes = plx_record_get(record, "bytes", UINT64_MAX);
	source.guest_address = plx_record_get(record, "guest_address", UINT64_MAX);
	source.monitor_address = plx_record_get(record, "monitor_address", UINT64_MAX);
	source.is_read_only = plx_record_get(record, "is_read_only", 1);
	return source;
}

int plx_guest_window_import(struct plx_record *record, struct plx_guest_fault *fault,
			    struct plx_guest_window **window, struct plx_error *error)
{
	struct plx_guest_region_source source = take_source(record);

	*window = NULL;
	if (source.fd < 0)
		return 0;
	int result = plx_guest_window_open(source.fd, source.file_offset, source.bytes, fault,
					   window, error);
	close(source.fd);
	return result;
}

void plx_guest_map_export(const struct plx_guest_map *map, struct plx_record *record)
{
	plx_record_put(record, "exists", map != NULL);
	for (unsigned i = 0; map && i < map->count; i++) {
		struct plx_record *entry = plx_record_add(record, "region");

		plx_guest_window_export(map->regions[i].window, entry);
		plx_record_put(entry, "guest_address", map->regions[i].guest_address);
		plx_record_put(entry, "monitor_address", map->regions[i].monitor_address);
		plx_record_put(entry, "is_read_only", map->regions[i].is_read_only);
	}
}

int plx_guest_map_import(const struct plx_guest_map *old, struct plx_record *record,
			 struct plx_guest_fault *fault, struct plx_guest_map **map,
			 struct plx_error *error)
{
	unsigned count = 0;

	*map = NULL;
	if (!plx_record_get(record, "exists", 1))
		return 0;
	struct plx_guest_region_source *sources = malloc(PLX_GUEST_MAX_REGIONS * sizeof(*sources));
	if (!sources)
		return plx_fail_no_memory(error);
	/* Any beyond the limit stay unread, which fails the takeover. */
	plx_record_for_each(entry, record, "region") {
		if (count < PLX_GUEST_MAX_REGIONS)
			sources[count++] = take_source(entry);
	}
	int result = plx_guest_map_replace(old, sources, count, fault, map, error);
	while (count--)
		close(sources[count].fd);
	free(sources);
	return result;
}
