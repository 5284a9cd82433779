/* The changes of one request or batch, on their way through the state file. */
#include "state.h"

#include <stdlib.h>

static bool is_change(const struct plx_rpc_method *method)
{
	/* A start-up call that comes late will be refused, but would succeed at the next start. */
	return state_store.path && method->is_durable &&
	       (method->state != PLX_RPC_STARTUP || rpc_components_await_init());
}

void rpc_changes_add(struct rpc_changes *changes, size_t index, const struct plx_rpc_method *method,
		     json_t *params)
{
	if (!is_change(method) || changes->refusal.code)
		return;
	if (!changes->intents)
		changes->intents = calloc(changes->call_count, sizeof(*changes->intents));
	if (!changes->intents) {
		plx_fail_no_memory(&changes->refusal);
		return;
	}
	struct rpc_intent *intent = &changes->intents[index];
	plx_uuid_random(&intent->seed);
	intent->entry = json_pack("{s:s, s:O*, s:o}", "method", method->name, "params", params,
				  "seed", plx_json_uuid(&intent->seed));
	if (intent->entry)
		plx_list_append(&state_store.intents, &intent->link);
	else
		plx_fail_no_memory(&changes->refusal);
}

void state_withdraw(struct rpc_changes *changes)
{
	for (size_t i = 0; changes->intents && i < changes->call_count; i++) {
		if (changes->intents[i].entry)
			plx_list_remove(&changes->intents[i].link);
		json_decref(changes->intents[i].entry);
	}
	free(changes->intents);
	changes->intents = NULL;
}

void rpc_changes_announce(struct rpc_changes *changes)
{
	struct plx_error *refusal = &changes->refusal;

	if (refusal->code)
		state_withdraw(changes);
	else if (changes->intents && state_commit(changes, refusal))
		plx_error_set(refusal, refusal->code, "state_not_saved", STATE_FIELD,
			      "Nothing was changed. %s", refusal->hint);
}

json_t *state_invoke(struct plx_rpc_method *method, json_t *params, const struct plx_uuid *seed,
		     struct plx_error *error)
{
	plx_uuid_seed_thread(seed);
	json_t *result = state_invoke_on_unrestored(method, params, error);
	plx_uuid_seed_thread(NULL);
	/* A call that fails may have had an effect too: a removal that is still draining. */
	state_store.is_outdated = true;
	return result;
}

json_t *rpc_changes_invoke(struct rpc_changes *changes, size_t index, struct plx_rpc_method *method,
			   json_t *params, struct plx_error *error)
{
	struct rpc_intent *intent = changes->intents ? &changes->intents[index] : NULL;

	if (changes->refusal.code && is_change(method)) {
		*error = changes->refusal;
		return NULL;
	}
	if (!intent || !intent->entry)
		return rpc_method_invoke(method, params, error);
	json_t *result = state_invoke(method, params, &intent->seed, error);
	plx_list_remove(&intent->link);
	if (result && !state_store.is_restored)
		json_array_append(state_store.early, intent->entry);
	return result;
}

void rpc_changes_settle(struct rpc_changes *changes)
{
	struct plx_error error;

	if (!changes->intents)
		return;
	state_withdraw(changes);
	/* If this fails, the file still has them as pending calls. */
	state_commit(NULL, &error);
}
