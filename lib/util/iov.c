/* Copying to, from and out of iovecs. */
#include <pollux/util.h>

#include <string.h>

/* A walk over the pieces of one byte range of a vector. */
struct walk {
	const struct iovec *iov;
	size_t count, skip, wanted, done;
};

static inline bool walk_next(struct walk *walk, struct iovec *piece)
{
	while (walk->count && walk->done < walk->wanted) {
		const struct iovec *element = walk->iov++;

		walk->count--;
		if (walk->skip >= element->iov_len) {
			walk->skip -= element->iov_len;
			continue;
		}
		piece->iov_base = (char *)element->iov_base + walk->skip;
		piece->iov_len = plx_min(element->iov_len - walk->skip, walk->wanted - walk->done);
		walk->skip = 0;
		walk->done += piece->iov_len;
		return true;
	}
	return false;
}

size_t plx_iov_bytes(const struct iovec *iov, size_t count)
{
	size_t bytes = 0;

	for (size_t i = 0; i < count; i++)
		bytes += iov[i].iov_len;
	return bytes;
}

size_t plx_iov_gather(void *to, const struct iovec *iov, size_t count, size_t offset, size_t bytes)
{
	struct walk walk = { iov, count, offset, bytes, 0 };

	for (struct iovec piece; walk_next(&walk, &piece);)
		memcpy((char *)to + walk.done - piece.iov_len, piece.iov_base, piece.iov_len);
	return walk.done;
}

size_t plx_iov_scatter(const struct iovec *iov, size_t count, size_t offset, const void *from,
		       size_t bytes)
{
	struct walk walk = { iov, count, offset, bytes, 0 };

	for (struct iovec piece; walk_next(&walk, &piece);)
		memcpy(piece.iov_base, (const char *)from + walk.done - piece.iov_len,
		       piece.iov_len);
	return walk.done;
}

size_t plx_iov_zero(const struct iovec *iov, size_t count, size_t offset, size_t bytes)
{
	struct walk walk = { iov, count, offset, bytes, 0 };

	for (struct iovec piece; walk_next(&walk, &piece);)
		memset(piece.iov_base, 0, piece.iov_len);
	return walk.done;
}

size_t plx_iov_slice(struct iovec *slice, size_t room, const struct iovec *iov, size_t count,
		     size_t offset, size_t bytes)
{
	struct walk walk = { iov, count, offset, bytes, 0 };
	size_t used = 0;

	for (struct iovec piece; used < room && walk_next(&walk, &piece);)
		slice[used++] = piece;
	return used;
}
