#pragma once

#include <pollux/keyring.h>

/* Yields. Checks who may read the file, and reads it. */
int key_file_read(const char *path, char text[PLX_KEY_MAX_BYTES + 1], const char *field,
		  struct plx_error *error);
