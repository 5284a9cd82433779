/* Checksums, on ISA-L, which chooses its instructions at run time. */
#include <pollux/util.h>

#include <isa-l/crc.h>
#include <nmmintrin.h>
#include <string.h>

/* A PDU's header. ISA-L's wide code takes longer than this to set itself up. */
enum { MAX_SHORT_BYTES = 128 };

static uint32_t crc32c_of_words(uint64_t crc, const char *data, size_t bytes)
{
	for (uint64_t word; bytes; bytes -= sizeof(word), data += sizeof(word)) {
		memcpy(&word, data, sizeof(word));
		crc = _mm_crc32_u64(crc, word);
	}
	return (uint32_t)crc;
}

uint32_t plx_crc32c(uint32_t crc, const void *data, size_t bytes)
{
	enum { STEP_BYTES = 1 << 30 }; /* the length is an int */

	crc = ~crc;
	if (bytes <= MAX_SHORT_BYTES && bytes % sizeof(uint64_t) == 0)
		return ~crc32c_of_words(crc, data, bytes);
	for (size_t at = 0; at < bytes; at += STEP_BYTES)
		crc = crc32_iscsi((unsigned char *)data + at, (int)plx_min(bytes - at, STEP_BYTES),
				  crc);
	return ~crc;
}

uint32_t plx_crc32c_iov(uint32_t crc, const struct iovec *iov, size_t count)
{
	for (size_t i = 0; i < count; i++)
		crc = plx_crc32c(crc, iov[i].iov_base, iov[i].iov_len);
	return crc;
}

uint32_t plx_crc32(uint32_t crc, const void *data, size_t bytes)
{
	return crc32_gzip_refl(crc, data, bytes);
}
