/* The tables that the build makes from an rpc.json. Only generated code and lib/rpc use these. */
#pragma once

#include <pollux/rpc.h>

enum plx_rpc_type {
	PLX_RPC_STRING,
	PLX_RPC_BOOL,
	PLX_RPC_U8,
	PLX_RPC_U16,
	PLX_RPC_U32,
	PLX_RPC_U64,
	PLX_RPC_I32,
	PLX_RPC_UUID,
	PLX_RPC_ENUM,
	PLX_RPC_STRINGS,
	PLX_RPC_MAP,
	PLX_RPC_OBJECT,
};

enum plx_rpc_policy { PLX_RPC_IMPLEMENTED, PLX_RPC_TUNING, PLX_RPC_REFUSED };
enum plx_rpc_saving { PLX_RPC_SAVE_IF_SET, PLX_RPC_SAVE_IF_GIVEN, PLX_RPC_SAVE_NEVER };
enum plx_rpc_state { PLX_RPC_RUNTIME, PLX_RPC_STARTUP, PLX_RPC_ANY };

/* Lists of names end with NULL, and may be NULL themselves. */
struct plx_rpc_param {
	const char *name;
	const char *const *legacy, *const *values;
	const struct plx_rpc_shape *shape; /* of an object */
	const char *accept;		   /* a JSON array */
	const char *why;
	int64_t min, max;
	size_t offset, has_offset;
	enum plx_rpc_type type;
	enum plx_rpc_policy policy;
	enum plx_rpc_saving saving;
	bool is_required, is_inline, has_default, zero_is_unset;
};

/* Describes a struct of parameters. */
struct plx_rpc_shape {
	const struct plx_rpc_param *params;
	size_t count, bytes;
	const void *defaults;
};

struct plx_rpc_method {
	const char *name;
	const char *const *aliases;
	const struct plx_rpc_shape *shape; /* NULL without parameters */
	json_t *(*handler)(const void *params, struct plx_error *error);
	const char *refusal;	 /* why it does not exist, if it does not */
	const char *remember_in; /* a component */
	enum plx_rpc_state state;
	int decode_error;
	bool ignores_unknown, waits, is_durable;
	const char *const *undoes, *const *identity;

	/* The registry's own. */
	void *remembered;
	struct plx_list link;
};

void plx_rpc_register(struct plx_rpc_method *method);

/* One block that holds the struct and all it points to; NULL when out of memory. */
void *plx_rpc_copy(const struct plx_rpc_shape *shape, const void *params);
json_t *plx_rpc_encode(const struct plx_rpc_shape *shape, const void *params);
