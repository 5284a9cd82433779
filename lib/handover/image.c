/*
 * Records as bytes. A record is its entries, then ENTRY_END. An entry is its kind, its key and a
 * zero, then: a number; a length, that many bytes and a zero; a descriptor's position; or a record.
 * Numbers, lengths and positions are unsigned LEB128.
 */
#include "record.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void plx_record_image_free(const struct plx_record_image *image)
{
	for (unsigned i = 0; i < image->fd_count; i++) {
		if (image->fds[i] >= 0)
			close(image->fds[i]);
	}
	free(image->fds);
	free(image->data);
}

/* ---- Encoding ---- */

static uint8_t *write_number(uint8_t *to, uint64_t number)
{
	for (; number > 0x7f; number >>= 7)
		*to++ = (uint8_t)(number | 0x80);
	*to++ = (uint8_t)number;
	return to;
}

static uint8_t *write_record(uint8_t *to, const struct plx_record *record)
{
	struct plx_record_image *image = &record->tree->image;

	for (const struct plx_record *entry = record->first; entry; entry = entry->next) {
		uint8_t *start = to;

		*to++ = entry->kind;
		to = (uint8_t *)stpcpy((char *)to, entry->key) + 1;
		if (entry->kind == ENTRY_NUMBER) {
			to = write_number(to, entry->number);
		} else if (entry->kind == ENTRY_BYTES) {
			to = mempcpy(write_number(to, entry->bytes), entry->data, entry->bytes);
			*to++ = 0;
		} else if (entry->kind == ENTRY_FD) {
			to = write_number(to, image->fd_count);
			image->fds[image->fd_count++] = (int)entry->number;
		} else {
			uint8_t *end = write_record(to, entry);

			to = entry->is_optional && end == to + 1 ? start : end;
		}
	}
	*to++ = ENTRY_END;
	return to;
}

int plx_record_encode(struct plx_record *root, struct plx_record_image *image,
		      struct plx_error *error)
{
	struct plx_record_image *own = &root->tree->image;
	int result = plx_record_check(root, false, error);

	*image = *own;
	if (result || own->data)
		return result;
	own->data = malloc(own->bytes + 1);
	own->fds = calloc(own->fd_count + 1, sizeof(int));
	if (!own->data || !own->fds)
		return plx_fail_no_memory(error);
	own->fd_count = 0;
	own->bytes = (size_t)(write_record(own->data, root) - (uint8_t *)own->data);
	*image = *own;
	return 0;
}

/* ---- Decoding ---- */

struct input {
	uint8_t *at, *end;
};

static size_t left(const struct input *input)
{
	return (size_t)(input->end - input->at);
}

static bool read_number(struct input *input, uint64_t *number)
{
	*number = 0;
	for (unsigned shift = 0; shift < 64 && left(input); shift += 7) {
		uint8_t byte = *input->at++;

		*number |= (uint64_t)(byte & 0x7f) << shift;
		if (byte < 0x80)
			return shift < 63 || byte <= 1;
	}
	return false;
}

static bool read_bytes(struct input *input, struct plx_record *entry)
{
	uint64_t bytes;

	if (!read_number(input, &bytes) || bytes >= left(input) || input->at[bytes])
		return false;
	entry->data = input->at;
	entry->bytes = bytes;
	input->at += bytes + 1;
	return true;
}

static bool read_record(struct input *input, struct plx_record *record, unsigned depth);

static bool read_value(struct input *input, struct plx_record *entry, unsigned depth)
{
	switch (entry->kind) {
	case ENTRY_NUMBER:
		return read_number(input, &entry->number);
	case ENTRY_BYTES:
		return read_bytes(input, entry);
	case ENTRY_FD:
		return read_number(input, &entry->number) &&
		       entry->number < entry->parent->tree->image.fd_count;
	case ENTRY_RECORD:
		return depth < RECORD_MAX_DEPTH && read_record(input, entry, depth + 1);
	default:
		return false;
	}
}

static bool read_record(struct input *input, struct plx_record *record, unsigned depth)
{
	while (left(input)) {
		uint8_t kind = *input->at++, *key = input->at;

		if (kind == ENTRY_END) {
			record->cursor = record->first;
			return true;
		}
		uint8_t *key_end = memchr(key, 0, plx_min(left(input), RECORD_MAX_KEY_BYTES));
		struct plx_record *entry =
			key_end ? record_append(record, (char *)key, kind) : NULL;
		if (!entry)
			return false;
		input->at = key_end + 1;
		if (!read_value(input, entry, depth))
			return false;
	}
	return false;
}

struct plx_record *plx_record_decode(const struct plx_record_image *image, struct plx_error *error)
{
	struct input input = { image->data, (uint8_t *)image->data + image->bytes };
	struct plx_record *root = plx_record_create();

	if (!root) {
		plx_record_image_free(image);
		plx_fail_no_memory(error);
		return NULL;
	}
	root->tree->is_incoming = true;
	root->tree->image = *image;
	if (read_record(&input, root, 0) && !left(&input))
		return root;
	if (!plx_record_check(root, false, error))
		plx_error_set(error, -EPROTO, "bad_handover", NULL,
			      "The handover is damaged at byte %zu.", image->bytes - left(&input));
	plx_record_free(root);
	return NULL;
}
