/*
 * NVMe's secrets and what is done with them, for the target and the initiator alike: DH-HMAC-CHAP,
 * and the derivation of TLS keys. Only plx_secret_load() touches a file or needs the control lock.
 */
#pragma once

#include <pollux/keyring.h>

/* Numbered as on the wire. A set of either is a mask of 1 << number. */
enum plx_auth_hash { PLX_AUTH_NO_HASH, PLX_AUTH_SHA256, PLX_AUTH_SHA384, PLX_AUTH_SHA512 };
enum plx_auth_group {
	PLX_AUTH_NULL_GROUP,
	PLX_AUTH_FFDHE2048,
	PLX_AUTH_FFDHE3072,
	PLX_AUTH_FFDHE4096,
	PLX_AUTH_FFDHE6144,
	PLX_AUTH_FFDHE8192,
};

#define PLX_AUTH_ALL_HASHES 0x0e
#define PLX_AUTH_ALL_GROUPS 0x3f
#define PLX_AUTH_MAX_HASH_BYTES 64

/* "sha256", ... and "null", "ffdhe2048", ... */
const char *plx_auth_hash_name(enum plx_auth_hash hash);
const char *plx_auth_group_name(enum plx_auth_group group);
/* The set of those that are named. */
uint8_t plx_auth_hash_set(const char *const *names, size_t count);
uint8_t plx_auth_group_set(const char *const *names, size_t count);

/* ---- Secrets ---- */

enum plx_secret_kind {
	PLX_SECRET_DHCHAP, /* DHHC-1:hh:base64: */
	PLX_SECRET_TLS,	   /* NVMeTLSkey-1:hh:base64: */
};

struct plx_secret {
	uint8_t bytes[PLX_AUTH_MAX_HASH_BYTES];
	uint8_t length;		 /* 0: there is none */
	enum plx_auth_hash hash; /* that transforms it, if any */
};

/* Returns NULL, or what is wrong with the text, which it never quotes. */
const char *plx_secret_parse(struct plx_secret *secret, enum plx_secret_kind kind,
			     const char *text);
/* Yields. A NULL key gives a secret of no length. With no `secret` it only checks the key. */
int plx_secret_load(struct plx_secret *secret, enum plx_secret_kind kind, struct plx_key *key,
		    const char *field, struct plx_error *error);
void plx_secret_wipe(struct plx_secret *secret);

/* ---- The keys of one host, for one subsystem ---- */

struct plx_auth_keys {
	struct plx_key *psk, *host, *controller; /* each may be NULL */
};

/*
 * Yields. Finds the keys by name and checks that each is of its kind. Errors name the fields "psk",
 * "dhchap_key" and "dhchap_ctrlr_key", and leave no key held.
 */
int plx_auth_keys_get(struct plx_auth_keys *keys, const char *psk, const char *host,
		      const char *controller, struct plx_error *error);
struct plx_auth_keys plx_auth_keys_hold(const struct plx_auth_keys *keys);
/* Leaves them NULL. */
void plx_auth_keys_put(struct plx_auth_keys *keys);

/* ---- DH-HMAC-CHAP: one transaction, at either end ---- */

/* A Reply with the longest hash and the largest group. */
#define PLX_DHCHAP_MAX_MESSAGE_BYTES (16 + 2 * PLX_AUTH_MAX_HASH_BYTES + 1024)

enum plx_dhchap_outcome { PLX_DHCHAP_GOING, PLX_DHCHAP_PASSED, PLX_DHCHAP_FAILED };

struct plx_dhchap {
	/* Zero it, and set these. The NQNs must last. */
	const char *hostnqn, *subnqn;
	uint8_t hashes, groups;
	struct plx_secret host_secret, controller_secret; /* the second is optional */

	/* To read after each call. `out` goes to the peer whatever the outcome, if it has bytes. */
	enum plx_dhchap_outcome outcome;
	const char *cause; /* of a failure */
	enum plx_auth_hash hash;
	enum plx_auth_group group;
	uint16_t expected; /* enum plx_nvmf_auth_kind */
	uint16_t out_bytes;
	uint8_t out[PLX_DHCHAP_MAX_MESSAGE_BYTES];

	/* Its own. */
	bool is_host;
	uint16_t transaction;
	uint32_t sequence;
	uint8_t challenge[PLX_AUTH_MAX_HASH_BYTES], awaited_response[PLX_AUTH_MAX_HASH_BYTES];
	void *private_key;
};

/* Yields. Reads both secrets. */
int plx_dhchap_load(struct plx_dhchap *chap, const struct plx_auth_keys *keys,
		    struct plx_error *error);
/* Makes it the host's end, with the first message. A controller begins by taking that. */
void plx_dhchap_begin(struct plx_dhchap *chap, uint16_t transaction);
/* Takes the peer's next message, which may be padded. It can compute for many milliseconds. */
void plx_dhchap_take(struct plx_dhchap *chap, const void *message, size_t bytes);
/* Yields. The same from a control task, with the lock released. */
void plx_dhchap_take_in_task(struct plx_dhchap *chap, const void *message, size_t bytes);
/* Fails it for a reason of the caller's, with an enum plx_nvmf_auth_explanation for the peer. */
void plx_dhchap_fail(struct plx_dhchap *chap, uint8_t explanation, const char *cause);
/* Frees what it holds, and wipes it. */
void plx_dhchap_end(struct plx_dhchap *chap);

/* ---- TLS pre-shared keys ---- */

#define PLX_PSK_NQN_BYTES 224
#define PLX_PSK_IDENTITY_BYTES 544 /* a prefix, two NQNs and a digest */

struct plx_psk_terms {
	unsigned version; /* of the identity: 0 or 1 */
	/* As nvme-cli 2.13 does, which lays HKDF's labels out otherwise than RFC 8446. */
	bool is_compat;
	char hostnqn[PLX_PSK_NQN_BYTES], subnqn[PLX_PSK_NQN_BYTES];
};

/* From a configured key, the identity and the key that TLS uses. False if there can be none. */
bool plx_psk_derive(struct plx_secret *psk, char identity[PLX_PSK_IDENTITY_BYTES],
		    const struct plx_secret *configured, const struct plx_psk_terms *terms);
/* False unless it is the identity of a retained key. */
bool plx_psk_identity_parse(struct plx_psk_terms *terms, const char *identity);
/* The key for an identity that a host presented. False if that is not the configured key's. */
bool plx_psk_match(struct plx_secret *psk, const char *identity,
		   const struct plx_secret *configured);
