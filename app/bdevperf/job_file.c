/* Job files: a section for each job, over the defaults of [global] and of the flags. */
#include "bdevperf.h"

#include <pollux/rpc_ini.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int set_key(struct perf_plan *plan, const char *key, const char *value,
		   struct plx_error *error)
{
	if (!strcmp(key, "filename")) {
		plan->bdev_name = value;
		return 0;
	}
	if (!strcmp(key, "offset"))
		return plx_load_parse_number(value, 0, UINT64_MAX, &plan->offset_blocks, error);
	if (!strcmp(key, "length"))
		return plx_load_parse_number(value, 0, UINT64_MAX, &plan->num_blocks, error);
	if (strcmp(key, "cpumask") != 0)
		return plx_load_spec_set(&plan->spec, key, value, error);
	if (plx_cpuset_parse(&plan->cores, value))
		return 0;
	return plx_fail(error, -EINVAL, "bad_value", NULL, "'%s' is not a mask such as 0x3.",
			value);
}

static int set_keys(struct perf_plan *plan, json_t *section, struct plx_error *error)
{
	const char *key;
	json_t *lines;

	json_object_foreach(json_object_get(section, "keys"), key, lines) {
		json_t *line = json_array_get(lines, json_array_size(lines) - 1);
		json_t *values = json_object_get(line, "values");
		int result = json_array_size(values) == 1
				     ? set_key(plan, key,
					       json_string_value(json_array_get(values, 0)), error)
				     : plx_fail(error, -EINVAL, "bad_value", NULL,
						"%s needs one value.", key);

		if (result)
			return plx_fail(error, result, error->reason, NULL, "Line %lld: %s",
					json_integer_value(json_object_get(line, "line")),
					error->hint);
	}
	return 0;
}

/* `filename` may name several bdevs, with colons between them. */
static int add_plans(struct perf_plan *plan, const char *section, struct plx_error *error)
{
	if (!plan->bdev_name)
		return plx_fail(error, -EINVAL, "missing_parameter", NULL, "[%s] needs a filename.",
				section);
	char *names = strdup(plan->bdev_name), *rest = names;
	int result = names ? 0 : plx_fail_no_memory(error);

	while (!result && (plan->bdev_name = strsep(&rest, ":")))
		result = perf_add_plan(plan, error);
	free(names);
	return result;
}

int perf_add_job_file(const char *path, struct plx_error *error)
{
	struct perf_plan defaults = { perf_settings.bdev_name, plx_load_settings.spec };
	json_t *sections = plx_ini_read(path, error);
	int result = sections ? 0 : error->code;

	for (size_t i = 0; i < json_array_size(sections) && !result; i++) {
		json_t *section = json_array_get(sections, i);
		const char *name = json_string_value(json_object_get(section, "name"));
		struct perf_plan plan = defaults;

		result = set_keys(&plan, section, error);
		if (!strcasecmp(name, "global"))
			defaults = plan;
		else if (!result)
			result = add_plans(&plan, name, error);
	}
	json_decref(sections);
	return result ? plx_fail(error, result, error->reason, "job-file", "%s: %s", path,
				 error->hint)
		      : 0;
}
