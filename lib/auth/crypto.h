/* The primitives, on OpenSSL. Each that returns a bool returns false if OpenSSL fails. */
#pragma once

#include <pollux/auth.h>

#include <string.h>

#define AUTH_MAX_GROUP_BYTES 1024
#define AUTH_LABEL "NVMe-over-Fabrics"

#define AUTH_BYTES(pointer, count) ((struct iovec){ (void *)(pointer), (count) })
#define AUTH_TEXT(text) AUTH_BYTES(text, strlen(text))

/* Both are 0 for a number that stands for none. */
size_t auth_hash_bytes(unsigned hash);
size_t auth_group_bytes(unsigned group);

bool auth_hmac(uint8_t *out, enum plx_auth_hash hash, const void *key, size_t key_bytes,
	       const struct iovec *parts, size_t count);
/* Extracts with no salt, then expands. */
bool auth_hkdf(uint8_t *out, size_t bytes, enum plx_auth_hash hash, const struct plx_secret *key,
	       const void *info, size_t info_bytes);

/* Returns the private key or NULL, and writes the public value. */
void *auth_dh_generate(enum plx_auth_group group, uint8_t *public_value);
/* Writes the hash of the shared secret. It also fails on a value that is not in the group. */
bool auth_dh_agree(uint8_t *out, enum plx_auth_hash hash, void *private_key,
		   const uint8_t *peer_value, size_t bytes);
void auth_dh_free(void *private_key);
