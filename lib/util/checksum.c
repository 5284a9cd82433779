/* Checksums, on ISA-L, which chooses its instructions at run time. */
#include <pollux/util.h>

#include <isa-l/crc.h>

uint32_t plx_crc32c(uint32_t crc, const void *data, size_t bytes)
{
	enum { STEP_BYTES = 1 << 30 }; /* the length is an int */

	crc = ~crc;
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
