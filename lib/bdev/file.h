/* The threads that make a file's blocking calls. */
#pragma once

#include <pollux/bdev_file.h>

/* Both block. Starting returns false with errno set; stopping needs all I/O to have ended. */
bool file_threads_start(struct plx_bdev_file *file);
void file_threads_stop(struct plx_bdev_file *file);

/* Blocks until the I/O is done. */
enum plx_io_status file_perform(struct plx_bdev_file *file, const struct plx_bdev_io *io);
