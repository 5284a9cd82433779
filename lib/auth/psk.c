/* From a configured key to the identity and the key of a TLS handshake, as NVMe/TCP says. */
#include "crypto.h"

#include <openssl/evp.h>
#include <stdio.h>

enum { PREFIX_BYTES = sizeof("NVMe0R01 ") - 1, DIGEST_TEXT_BYTES = 65 };

/* A key of 32 bytes goes with SHA-256 and AES-128; one of 48 with SHA-384 and AES-256. */
static enum plx_auth_hash hash_of(const struct plx_secret *key)
{
	return key->length == auth_hash_bytes(PLX_AUTH_SHA256) ? PLX_AUTH_SHA256 : PLX_AUTH_SHA384;
}

/* HKDF-Expand-Label. The older layout has its length backwards, and no length before a string. */
static bool expand(struct plx_secret *out, const struct plx_secret *key, const char *label,
		   const char *context, bool is_compat)
{
	char info[32 + PLX_PSK_IDENTITY_BYTES];
	int bytes;

	if (is_compat)
		bytes = snprintf(info, sizeof(info), "%c%c%s%s", key->length, 0, label, context);
	else if (strlen(context) <= UINT8_MAX)
		bytes = snprintf(info, sizeof(info), "%c%c%c%s%c%s", 0, key->length,
				 (int)strlen(label), label, (int)strlen(context), context);
	else
		return false;
	out->length = key->length;
	out->hash = hash_of(key);
	return auth_hkdf(out->bytes, out->length, out->hash, key, info, bytes);
}

static bool write_digest(char text[DIGEST_TEXT_BYTES], const struct plx_secret *retained,
			 const struct plx_psk_terms *terms)
{
	const struct iovec parts[] = { AUTH_TEXT(terms->hostnqn), AUTH_TEXT(" "),
				       AUTH_TEXT(terms->subnqn), AUTH_TEXT(" " AUTH_LABEL) };
	uint8_t digest[PLX_AUTH_MAX_HASH_BYTES];

	return auth_hmac(digest, hash_of(retained), retained->bytes, retained->length, parts,
			 PLX_COUNT_OF(parts)) &&
	       EVP_EncodeBlock((uint8_t *)text, digest, retained->length);
}

static bool derive_from_retained(struct plx_secret *psk, char identity[PLX_PSK_IDENTITY_BYTES],
				 const struct plx_secret *retained,
				 const struct plx_psk_terms *terms)
{
	char digest[DIGEST_TEXT_BYTES] = "", context[DIGEST_TEXT_BYTES + 3];
	char hash = (char)('0' + hash_of(retained));

	if (terms->version && !write_digest(digest, retained, terms))
		return false;
	snprintf(identity, PLX_PSK_IDENTITY_BYTES, "NVMe%cR0%c %s %s%s%s",
		 terms->version ? '1' : '0', hash, terms->hostnqn, terms->subnqn,
		 terms->version ? " " : "", digest);
	snprintf(context, sizeof(context), "0%c %s", hash, digest);
	return expand(psk, retained, "tls13 nvme-tls-psk", terms->version ? context : identity,
		      terms->is_compat);
}

bool plx_psk_derive(struct plx_secret *psk, char identity[PLX_PSK_IDENTITY_BYTES],
		    const struct plx_secret *configured, const struct plx_psk_terms *terms)
{
	struct plx_secret retained = *configured;
	bool is_good = (!configured->hash || expand(&retained, configured, "tls13 HostNQN",
						    terms->hostnqn, terms->is_compat)) &&
		       derive_from_retained(psk, identity, &retained, terms);

	plx_secret_wipe(&retained);
	return is_good;
}

/* Returns what follows the word, or NULL. */
static const char *take_nqn(char nqn[PLX_PSK_NQN_BYTES], const char *text)
{
	size_t length = strcspn(text, " ");

	if (!length || length >= PLX_PSK_NQN_BYTES)
		return NULL;
	memcpy(nqn, text, length);
	nqn[length] = '\0';
	return text + length;
}

bool plx_psk_identity_parse(struct plx_psk_terms *terms, const char *identity)
{
	if (strlen(identity) < PREFIX_BYTES || identity[PREFIX_BYTES - 1] != ' ' ||
	    (strncmp(identity, "NVMe0R", 6) != 0 && strncmp(identity, "NVMe1R", 6) != 0))
		return false;
	terms->version = identity[4] - '0';
	terms->is_compat = false;

	const char *rest = take_nqn(terms->hostnqn, identity + PREFIX_BYTES);
	rest = rest && *rest ? take_nqn(terms->subnqn, rest + 1) : NULL;
	return rest && *rest == (terms->version ? ' ' : '\0');
}

static bool gives_identity(struct plx_secret *psk, const char *identity,
			   const struct plx_secret *configured, const struct plx_psk_terms *terms)
{
	char ours[PLX_PSK_IDENTITY_BYTES];

	return plx_psk_derive(psk, ours, configured, terms) && !strcmp(ours, identity);
}

/* Where both ways give the same identity, the standard one is taken. */
bool plx_psk_match(struct plx_secret *psk, const char *identity,
		   const struct plx_secret *configured)
{
	struct plx_psk_terms terms;

	if (!plx_psk_identity_parse(&terms, identity))
		return false;
	if (gives_identity(psk, identity, configured, &terms))
		return true;
	terms.is_compat = true;
	if (gives_identity(psk, identity, configured, &terms))
		return true;
	plx_secret_wipe(psk);
	return false;
}
