/*
 * Small files that must outlive a crash: the state file, and reservations. Everything here needs
 * the control lock. `field` names the parameter that an error blames.
 */
#pragma once

#include <pollux/rpc.h>

/*
 * Yields. On success the bytes are on the medium, with mode 0600; a crash leaves the old contents
 * or the new. It goes by way of `path`.new, and fails if another is replacing the same file.
 */
int plx_file_replace(const char *path, const void *data, size_t bytes, const char *field,
		     struct plx_error *error);
/* The same for JSON. It takes `root`; NULL counts as being out of memory. */
int plx_file_replace_json(const char *path, json_t *root, const char *field,
			  struct plx_error *error);

/*
 * Yields. Fails with -ENOENT if there is no such file. It succeeds with `*data`, a block to free(),
 * NULL for what is no regular file or is larger than `max_bytes`.
 */
int plx_file_read(const char *path, size_t max_bytes, char **data, size_t *bytes, const char *field,
		  struct plx_error *error);
/* The same for JSON. `*root` is also NULL for what is not JSON. */
int plx_file_read_json(const char *path, size_t max_bytes, json_t **root, const char *field,
		       struct plx_error *error);

/*
 * Opens `path` for writing, creating it, and takes its flock. Returns the descriptor, or -1 with
 * errno set: EWOULDBLOCK if another has it. A holder may remove or rename the file before closing.
 */
int plx_file_lock(const char *path);
