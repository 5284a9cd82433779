/* uses: rpc */
/* The state file. What is read and written again must read as the same. No call is made. */
#include "../../lib/rpc/state.h"
#include "fuzz.h"

/* Gives the text to free(), or NULL if it is refused. */
static char *rewrite(char *text, size_t bytes)
{
	struct plx_error error = { 0 };
	struct state_contents contents;
	json_t *root = rpc_parse(text, bytes, &error);
	char *again = NULL;

	if (root && !state_decode(root, &contents, &error)) {
		char *calls = state_encode_calls(contents.calls);

		REQUIRE(calls);
		again = state_encode(calls, contents.pending, contents.replays);
		free(calls);
		json_decref(contents.calls);
		json_decref(contents.pending);
	}
	json_decref(root);
	return again;
}

void fuzz_start(void)
{
}

void fuzz_run(struct input input)
{
	char *text = input_copy(input), *first = rewrite(text, input.bytes);

	if (first) {
		char *copy = strdup(first), *second = rewrite(copy, strlen(copy));

		REQUIRE(second && !strcmp(first, second));
		free(second);
		free(copy);
	}
	free(first);
	free(text);
}
