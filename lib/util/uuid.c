/* UUIDs, on libuuid. */
#include <pollux/util.h>

#include <uuid/uuid.h>

/* Hosts store identifiers that are derived from this: it must never change. */
static const struct plx_uuid pollux_space = { { 0x6b, 0x1f, 0x0c, 0x52, 0x9d, 0x37, 0x4e, 0x8a,
						0xb2, 0x64, 0x50, 0x4f, 0x4c, 0x4c, 0x55, 0x58 } };

static __thread struct plx_uuid thread_seed;

void plx_uuid_seed_thread(const struct plx_uuid *seed)
{
	thread_seed = seed ? *seed : (struct plx_uuid){ 0 };
}

void plx_uuid_random(struct plx_uuid *uuid)
{
	if (plx_uuid_is_zero(&thread_seed)) {
		uuid_generate_random(uuid->bytes);
		return;
	}
	plx_uuid_derive(uuid, &thread_seed, "", 0);
	uuid->bytes[6] = 0x40 | (uuid->bytes[6] & 0x0f); /* version 4: random */
	thread_seed = *uuid;
}

void plx_uuid_derive(struct plx_uuid *uuid, const struct plx_uuid *space, const void *name,
		     size_t bytes)
{
	uuid_generate_sha1(uuid->bytes, (space ? space : &pollux_space)->bytes, name, bytes);
}

bool plx_uuid_parse(struct plx_uuid *uuid, const char *text)
{
	return uuid_parse(text, uuid->bytes) == 0;
}

bool plx_uuid_is_zero(const struct plx_uuid *uuid)
{
	return uuid_is_null(uuid->bytes);
}

char *plx_uuid_format(const struct plx_uuid *uuid, char text[PLX_UUID_TEXT_BYTES])
{
	uuid_unparse_lower(uuid->bytes, text);
	return text;
}
