/* uses: rpc */
/* An INI file, as far as the list of calls that it stands for. None of them is made. */
#include "../../lib/rpc/internal.h"
#include "fuzz.h"

#include <pollux/rpc_ini.h>

void fuzz_start(void)
{
}

void fuzz_run(struct input input)
{
	struct plx_error error = { 0 };
	json_t *sections = plx_ini_parse((const char *)input.data, input.bytes, &error);
	json_t *config = sections ? plx_ini_translate(sections, &error) : NULL;

	REQUIRE(config || error.code);
	if (config)
		json_decref(rpc_config_flatten(config, true, &error));
	json_decref(config);
	json_decref(sections);
}
