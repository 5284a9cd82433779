/*
 * Records: the form in which state and descriptors go from one daemon to the next.
 *
 * A record holds numbers, bytes, descriptors and other records, each under a key. Zero, no bytes
 * and descriptor -1 are left out, and are what a missing key reads as. A takeover fails, naming the
 * key, if the new daemon leaves anything unread. So a later release may add a key whose zero means
 * "as before", and can still hand over to an earlier one while that feature is not in use.
 * Keys and the meaning of their values are a stored format: never carry a struct of ours as bytes.
 *
 * No call here reports failure. The first one sticks to the tree of records and fails the takeover
 * afterwards. A NULL record takes nothing and holds nothing. Use a tree on one thread at a time.
 */
#pragma once

#include <pollux/util.h>

struct plx_record;

/* ---- Writing. Keys and bytes are copied. ---- */

/* Several records may have one key; they keep their order. */
struct plx_record *plx_record_add(struct plx_record *parent, const char *key);
void plx_record_put(struct plx_record *record, const char *key, uint64_t value);
void plx_record_put_bytes(struct plx_record *record, const char *key, const void *data,
			  size_t bytes);
/* The same, for the caller to fill in. NULL for no bytes, or after a failure. */
void *plx_record_reserve(struct plx_record *record, const char *key, size_t bytes);
/* `text` may be NULL. */
void plx_record_put_text(struct plx_record *record, const char *key, const char *text);
/* `fd` stays the caller's. The other daemon gets a duplicate, which shares its locks and flags. */
void plx_record_put_fd(struct plx_record *record, const char *key, int fd);

/* ---- Reading: quickest in the order of writing. Pointers last as long as the tree. ---- */

/* The first record with that key, and the next with the same key; NULL if there is none. */
struct plx_record *plx_record_first(struct plx_record *parent, const char *key);
struct plx_record *plx_record_next(struct plx_record *record);
/* For a key that only one record has, among thousands. */
struct plx_record *plx_record_find(struct plx_record *parent, const char *key);
/* A value above `max` is a failure, and reads as 0. */
uint64_t plx_record_get(struct plx_record *record, const char *key, uint64_t max);
/* Neither returns NULL. The bytes have no alignment. */
const void *plx_record_get_bytes(struct plx_record *record, const char *key, size_t *bytes);
const char *plx_record_get_text(struct plx_record *record, const char *key);
/* The descriptor becomes the caller's. */
int plx_record_take_fd(struct plx_record *record, const char *key);
/* Counts all that the record holds as read, for what is of no use here and no loss. */
void plx_record_skip(struct plx_record *record);
/* For a value that makes no sense. */
void plx_record_reject(struct plx_record *record, const char *key);

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared */
#define plx_record_for_each(child, parent, key)                               \
	for (struct plx_record *child = plx_record_first(parent, key); child; \
	     child = plx_record_next(child))
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- Carrying: one function that writes in the old daemon and reads in the new ---- */

bool plx_record_is_incoming(const struct plx_record *record);

/* For an integer, enum or bool of any size, atomic too. A value that does not fit is a failure. */
#define plx_record_carry(record, key, lvalue)                                 \
	do {                                                                  \
		if (plx_record_is_incoming(record)) {                         \
			uint64_t carried = plx_record_get(record, key, ~0UL); \
			(lvalue) = carried;                                   \
			if ((uint64_t)(lvalue) != carried)                    \
				plx_record_reject(record, key);               \
		} else {                                                      \
			plx_record_put(record, key, (uint64_t)(lvalue));      \
		}                                                             \
	} while (0)
/* An array of bytes, or a layout that a specification fixes. Zeroes at its end are left out. */
void plx_record_carry_bytes(struct plx_record *record, const char *key, void *data, size_t bytes);
void plx_record_carry_text(struct plx_record *record, const char *key, char *text, size_t room);
void plx_record_carry_fd(struct plx_record *record, const char *key, int *fd);
/* Adds or finds a record. One that is missing reads as empty; one left empty is not sent. */
struct plx_record *plx_record_nest(struct plx_record *parent, const char *key);

/* ---- Whole trees ---- */

/* Returns the root, or NULL when out of memory. */
struct plx_record *plx_record_create(void);
/* Takes the root, and closes the descriptors that came with it and were not taken. */
void plx_record_free(struct plx_record *root);
/* Gives the tree's first failure. In one that came in, anything unread is one if `is_finished`. */
int plx_record_check(struct plx_record *root, bool is_finished, struct plx_error *error);

/* A tree as bytes, and the descriptors that those refer to by position. */
struct plx_record_image {
	void *data;
	size_t bytes;
	int *fds;
	unsigned fd_count;
};

/* Frees its two blocks, and closes its descriptors. */
void plx_record_image_free(const struct plx_record_image *image);
/* The image lasts as long as the tree, which takes no more. A second call gives the same one. */
int plx_record_encode(struct plx_record *root, struct plx_record_image *image,
		      struct plx_error *error);
/* Takes what the image holds, even if it fails with NULL. */
struct plx_record *plx_record_decode(const struct plx_record_image *image, struct plx_error *error);
