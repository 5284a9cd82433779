/*
 * Keys, known by name. A key is a file, which is read each time that it is used: the process keeps
 * no copy. Everything here needs the control lock.
 */
#pragma once

#include <pollux/util.h>

#define PLX_KEY_MAX_BYTES 256

struct plx_key;

/*
 * Takes a reference to the key of that name; a NULL name gives a NULL key. An absolute path that
 * is no key's name stands for that file. Errors name `field`.
 */
int plx_key_get(struct plx_key **key, const char *name, const char *field, struct plx_error *error);
/* The same for a file that a program was given, with any path. */
int plx_key_open(struct plx_key **key, const char *path, const char *field,
		 struct plx_error *error);

/* These four take NULL too. */
struct plx_key *plx_key_hold(struct plx_key *key);
void plx_key_put(struct plx_key *key);
const char *plx_key_name(const struct plx_key *key);
/* A removed key cannot be read until one is added under its name again. */
bool plx_key_is_removed(const struct plx_key *key);

/* Yields. Gives the file's text without the space at its end; wipe it after use. */
int plx_key_read(struct plx_key *key, char text[PLX_KEY_MAX_BYTES + 1], const char *field,
		 struct plx_error *error);
