/* Secrets in their interchange formats, and the keys that hold them. */
#include "crypto.h"

#include <errno.h>
#include <openssl/evp.h>

enum { CRC_BYTES = 4, MAX_BASE64_BYTES = 92 };

static const struct format {
	const char *prefix, *title, *wrong_prefix, *generator;
	enum plx_auth_hash last_hash;
} formats[] = {
	[PLX_SECRET_DHCHAP] = { "DHHC-1:", "DH-HMAC-CHAP secret", "it does not begin with DHHC-1:",
				"gen-dhchap-key", PLX_AUTH_SHA512 },
	[PLX_SECRET_TLS] = { "NVMeTLSkey-1:", "TLS key", "it does not begin with NVMeTLSkey-1:",
			     "gen-tls-key", PLX_AUTH_SHA384 },
};

/* Returns how many bytes it decoded, or 0. */
static size_t decode_base64(uint8_t *out, const char *text, size_t length)
{
	if (!length || length % 4 || length > MAX_BASE64_BYTES)
		return 0;
	int bytes = EVP_DecodeBlock(out, (const uint8_t *)text, (int)length);
	if (bytes != (int)length / 4 * 3)
		return 0;
	return bytes - (text[length - 1] == '=') - (text[length - 2] == '=');
}

static const char *take_decoded(struct plx_secret *secret, const struct format *format,
				const uint8_t *decoded, size_t bytes)
{
	size_t length = bytes - CRC_BYTES;
	uint32_t crc;

	if (!bytes)
		return "its third field is not the base64 of a key";
	if (length % 16 || length < auth_hash_bytes(PLX_AUTH_SHA256) ||
	    length > auth_hash_bytes(format->last_hash))
		return "it has a length that the format does not allow";
	memcpy(&crc, decoded + length, CRC_BYTES);
	if (crc != plx_crc32(0, decoded, length))
		return "its checksum is wrong";
	memcpy(secret->bytes, decoded, length);
	secret->length = length;
	return NULL;
}

const char *plx_secret_parse(struct plx_secret *secret, enum plx_secret_kind kind, const char *text)
{
	const struct format *format = &formats[kind];
	uint8_t decoded[MAX_BASE64_BYTES];

	*secret = (struct plx_secret){ 0 };
	if (strncmp(text, format->prefix, strlen(format->prefix)) != 0)
		return format->wrong_prefix;
	text += strlen(format->prefix);
	if (text[0] != '0' || text[1] < '0' || text[1] > '0' + (int)format->last_hash ||
	    text[2] != ':')
		return "its second field is not the number of a hash";
	secret->hash = text[1] - '0';
	text += 3;

	const char *end = strchr(text, ':');
	if (!end || end[1])
		return "it does not end with the colon after its third field";
	const char *fault =
		take_decoded(secret, format, decoded, decode_base64(decoded, text, end - text));
	explicit_bzero(decoded, sizeof(decoded));
	if (!fault && kind == PLX_SECRET_TLS && secret->hash &&
	    secret->length != auth_hash_bytes(secret->hash))
		fault = "its length is not that of its hash";
	if (fault)
		plx_secret_wipe(secret);
	return fault;
}

void plx_secret_wipe(struct plx_secret *secret)
{
	explicit_bzero(secret, sizeof(*secret));
}

int plx_secret_load(struct plx_secret *secret, enum plx_secret_kind kind, struct plx_key *key,
		    const char *field, struct plx_error *error)
{
	char text[PLX_KEY_MAX_BYTES + 1];
	struct plx_secret unwanted;

	secret = secret ?: &unwanted;
	plx_secret_wipe(secret);
	if (!key)
		return 0;
	int result = plx_key_read(key, text, field, error);
	if (result)
		return result;
	const char *fault = plx_secret_parse(secret, kind, text);
	explicit_bzero(text, sizeof(text));
	plx_secret_wipe(&unwanted);
	if (!fault)
		return 0;
	return plx_fail(error, -EINVAL, "invalid_key", field,
			"The key '%s' is not a %s: %s. `nvme %s` makes one.", plx_key_name(key),
			formats[kind].title, fault, formats[kind].generator);
}

static int check_keys(const struct plx_auth_keys *keys, struct plx_error *error)
{
	int result = plx_secret_load(NULL, PLX_SECRET_TLS, keys->psk, "psk", error);

	if (!result)
		result = plx_secret_load(NULL, PLX_SECRET_DHCHAP, keys->host, "dhchap_key", error);
	if (!result)
		result = plx_secret_load(NULL, PLX_SECRET_DHCHAP, keys->controller,
					 "dhchap_ctrlr_key", error);
	return result;
}

/* The names need not outlast the first yield. */
int plx_auth_keys_get(struct plx_auth_keys *keys, const char *psk, const char *host,
		      const char *controller, struct plx_error *error)
{
	*keys = (struct plx_auth_keys){ 0 };
	if (controller && !host)
		return plx_fail(error, -EINVAL, "missing_key", "dhchap_key",
				"dhchap_ctrlr_key needs dhchap_key: a controller proves itself "
				"only to a host that has done so.");
	int result = plx_key_get(&keys->psk, psk, "psk", error);
	result = result ?: plx_key_get(&keys->host, host, "dhchap_key", error);
	result = result ?: plx_key_get(&keys->controller, controller, "dhchap_ctrlr_key", error);
	result = result ?: check_keys(keys, error);
	if (result)
		plx_auth_keys_put(keys);
	return result;
}

struct plx_auth_keys plx_auth_keys_hold(const struct plx_auth_keys *keys)
{
	return (struct plx_auth_keys){ plx_key_hold(keys->psk), plx_key_hold(keys->host),
				       plx_key_hold(keys->controller) };
}

void plx_auth_keys_put(struct plx_auth_keys *keys)
{
	plx_key_put(keys->psk);
	plx_key_put(keys->host);
	plx_key_put(keys->controller);
	*keys = (struct plx_auth_keys){ 0 };
}
