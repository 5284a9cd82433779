/* From a request's JSON to a struct of parameters, with every check that the schema states. */
#include "internal.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATH_BYTES = sizeof(((struct plx_error *)NULL)->field), LIST_BYTES = 320 };

struct scratch {
	struct scratch *next;
	const char *items[];
};

struct decoder {
	const struct plx_rpc_method *method;
	struct plx_error *error;
	struct scratch *scratch;
	char path[PATH_BYTES]; /* of the parameter in hand, such as "namespace.nsid" */
};

static int decode_object(struct decoder *decoder, const struct plx_rpc_shape *shape, json_t *json,
			 void *params);

/* The format continues a sentence that begins with the parameter's name. */
static PLX_PRINTF(3, 4) int reject(struct decoder *decoder, const char *reason, const char *format,
				   ...)
{
	char complaint[sizeof(decoder->error->hint)];
	va_list args;

	va_start(args, format);
	vsnprintf(complaint, sizeof(complaint), format, args);
	va_end(args);
	plx_error_set(decoder->error, 0, reason, decoder->path, "%s %s", decoder->path, complaint);
	plx_error_recode(decoder->error, decoder->method->decode_error, "Invalid parameters");
	return -1;
}

/* Returns the length to cut the path back to. */
static size_t enter(struct decoder *decoder, const char *name)
{
	size_t length = strlen(decoder->path);

	snprintf(decoder->path + length, PATH_BYTES - length, "%s%s", length ? "." : "", name);
	return length;
}

static const char **new_list(struct decoder *decoder, size_t count)
{
	struct scratch *scratch = malloc(sizeof(*scratch) + count * sizeof(scratch->items[0]));

	if (!scratch) {
		plx_fail_no_memory(decoder->error);
		return NULL;
	}
	scratch->next = decoder->scratch;
	decoder->scratch = scratch;
	return scratch->items;
}

static int decode_integer(struct decoder *decoder, const struct plx_rpc_param *param, json_t *json,
			  void *value)
{
	/* Some clients write whole numbers as 1e6 or 512.0. Past 2^53 a real is no longer exact. */
	double real = json_real_value(json);
	bool is_exact = real >= -0x1p53 && real <= 0x1p53;
	int64_t number = json_is_real(json) && is_exact ? (int64_t)real : json_integer_value(json);

	if (!json_is_number(json) || (json_is_real(json) && is_exact && (double)number != real))
		return reject(decoder, "wrong_type", "must be a whole number.");
	if (!is_exact || number < param->min || number > param->max)
		return reject(decoder, "out_of_range", "must be from %" PRId64 " to %" PRId64 ".",
			      param->min, param->max);
	if (param->type == PLX_RPC_U8)
		*(uint8_t *)value = (uint8_t)number;
	else if (param->type == PLX_RPC_U16)
		*(uint16_t *)value = (uint16_t)number;
	else if (param->type == PLX_RPC_U64)
		*(uint64_t *)value = (uint64_t)number;
	else
		*(uint32_t *)value = (uint32_t)number;
	return 0;
}

static int decode_string(struct decoder *decoder, const struct plx_rpc_param *param, json_t *json,
			 const char **value)
{
	int64_t bytes = (int64_t)json_string_length(json);

	if (!json_is_string(json))
		return reject(decoder, "wrong_type", "must be a string.");
	if (bytes < param->min || bytes > param->max)
		return reject(decoder, "out_of_range",
			      "has %" PRId64 " bytes, and must have at %s %" PRId64 ".", bytes,
			      bytes < param->min ? "least" : "most",
			      bytes < param->min ? param->min : param->max);
	*value = json_string_value(json);
	return 0;
}

static int decode_choice(struct decoder *decoder, const struct plx_rpc_param *param, json_t *json,
			 unsigned *index)
{
	char choices[LIST_BYTES] = "";

	for (unsigned i = 0; param->values[i]; i++) {
		size_t length = strlen(choices);

		if (json_is_string(json) &&
		    !strcasecmp(json_string_value(json), param->values[i])) {
			*index = i;
			return 0;
		}
		snprintf(choices + length, sizeof(choices) - length, "%s%s", i ? ", " : "",
			 param->values[i]);
	}
	return reject(decoder, "bad_value", "must be one of: %s.", choices);
}

static int decode_strings(struct decoder *decoder, const struct plx_rpc_param *param, json_t *json,
			  struct plx_rpc_strings *strings)
{
	size_t count = json_array_size(json);

	if (!json_is_array(json))
		return reject(decoder, "wrong_type", "must be an array of strings.");
	if (count > (uint64_t)param->max)
		return reject(decoder, "out_of_range", "may have at most %" PRId64 " items.",
			      param->max);
	const char **items = new_list(decoder, count);
	if (!items)
		return -1;
	for (size_t i = 0; i < count; i++) {
		json_t *item = json_array_get(json, i);
		unsigned index = 0;

		if (!json_is_string(item))
			return reject(decoder, "wrong_type", "must be an array of strings.");
		if (param->values && decode_choice(decoder, param, item, &index))
			return -1;
		items[i] = param->values ? param->values[index] : json_string_value(item);
	}
	*strings = (struct plx_rpc_strings){ items, count };
	return 0;
}

static int decode_map(struct decoder *decoder, json_t *json, struct plx_rpc_map *map)
{
	size_t count = json_object_size(json), at = 0;
	const char **items = new_list(decoder, 2 * count), *key;
	json_t *item;

	if (!items)
		return -1;
	json_object_foreach(json, key, item) {
		if (!json_is_string(item))
			break;
		items[at] = key;
		items[count + at++] = json_string_value(item);
	}
	if (!json_is_object(json) || at < count)
		return reject(decoder, "wrong_type", "must be an object of strings.");
	*map = (struct plx_rpc_map){ items, items + count, count };
	return 0;
}

static int decode_value(struct decoder *decoder, const struct plx_rpc_param *param, json_t *json,
			void *value)
{
	switch (param->type) {
	case PLX_RPC_STRING:
		return decode_string(decoder, param, json, value);
	case PLX_RPC_BOOL:
		*(bool *)value = json_is_true(json);
		return json_is_boolean(json)
			       ? 0
			       : reject(decoder, "wrong_type", "must be true or false.");
	case PLX_RPC_UUID:
		if (json_is_string(json) && plx_uuid_parse(value, json_string_value(json)))
			return 0;
		return reject(decoder, "bad_value", "must be a UUID: 8-4-4-4-12 hex digits.");
	case PLX_RPC_ENUM:
		return decode_choice(decoder, param, json, value);
	case PLX_RPC_STRINGS:
		return decode_strings(decoder, param, json, value);
	case PLX_RPC_MAP:
		return decode_map(decoder, json, value);
	case PLX_RPC_OBJECT:
		if (!json_is_object(json))
			return reject(decoder, "wrong_type", "must be an object.");
		return decode_object(decoder, param->shape, json, value);
	default:
		return decode_integer(decoder, param, json, value);
	}
}

/* Whether the value is the default, or another that the schema accepts silently. */
static bool is_harmless(const struct plx_rpc_param *param, const void *value, const void *usual)
{
	json_t *given = rpc_encode_value(param, value), *standard = rpc_encode_value(param, usual);
	json_t *accepted = param->accept ? json_loads(param->accept, 0, NULL) : NULL;
	/* An enum without a default is zero when absent, but its first value is still a choice. */
	bool has_standard = param->type != PLX_RPC_ENUM || param->has_default;
	bool found = has_standard && json_equal(given, standard);

	for (size_t i = 0; i < json_array_size(accepted) && !found; i++)
		found = json_equal(given, json_array_get(accepted, i));
	json_decref(given);
	json_decref(standard);
	json_decref(accepted);
	return found;
}

static int apply_policy(struct decoder *decoder, const struct plx_rpc_param *param,
			const void *value, const void *usual)
{
	const char *why = param->why ? param->why : "", *space = param->why ? " " : "";

	/* An object's members have inherited its policy. */
	if (param->policy == PLX_RPC_IMPLEMENTED || param->shape ||
	    is_harmless(param, value, usual))
		return 0;
	if (param->policy == PLX_RPC_REFUSED)
		return reject(decoder, "not_supported",
			      "is not supported with this value; leave it out.%s%s", space, why);
	plx_log_notice("%s: %s has no effect in Pollux.%s%s", decoder->method->name, decoder->path,
		       space, why);
	return 0;
}

/* Go's clients send 0 and "" for what the user left out. */
static bool is_unset(const struct plx_rpc_param *param, json_t *json)
{
	bool is_text = param->type == PLX_RPC_STRING || param->type == PLX_RPC_ENUM ||
		       param->type == PLX_RPC_UUID;

	if (is_text && json_is_string(json))
		return !json_string_length(json);
	if (!is_text && param->zero_is_unset && json_is_number(json))
		return json_number_value(json) == 0;
	return !json || json_is_null(json);
}

static json_t *find_value(const struct plx_rpc_param *param, json_t *object)
{
	json_t *json = json_object_get(object, param->name);

	for (const char *const *old = param->legacy; old && *old && is_unset(param, json); old++)
		json = json_object_get(object, *old);
	return is_unset(param, json) ? NULL : json;
}

static int decode_members(struct decoder *decoder, const struct plx_rpc_shape *shape,
			  json_t *object, void *params, bool *any_given)
{
	for (size_t i = 0; i < shape->count; i++) {
		const struct plx_rpc_param *param = &shape->params[i];
		void *value = rpc_field(params, param->offset);
		bool *has = rpc_field(params, param->has_offset);

		if (param->is_inline) {
			if (decode_members(decoder, param->shape, object, value, has))
				return -1;
			*any_given |= *has;
			continue;
		}
		json_t *json = find_value(param, object);
		if (!json && !param->is_required)
			continue;
		size_t length = enter(decoder, param->name);
		if (!json)
			return reject(decoder, "missing_parameter", "is required.");
		if (decode_value(decoder, param, json, value) ||
		    apply_policy(decoder, param, value, rpc_field(shape->defaults, param->offset)))
			return -1;
		decoder->path[length] = '\0';
		*any_given = *has = true;
	}
	return 0;
}

static bool is_known(const struct plx_rpc_shape *shape, const char *key)
{
	for (size_t i = 0; i < shape->count; i++) {
		const struct plx_rpc_param *param = &shape->params[i];

		if (param->is_inline ? is_known(param->shape, key) : !strcmp(param->name, key))
			return true;
		for (const char *const *old = param->legacy; old && *old; old++) {
			if (!strcmp(*old, key))
				return true;
		}
	}
	return false;
}

static int decode_object(struct decoder *decoder, const struct plx_rpc_shape *shape, json_t *json,
			 void *params)
{
	bool ignores_unknown = decoder->method->ignores_unknown && !decoder->path[0];
	bool any_given = false;
	const char *key;
	json_t *value;

	json_object_foreach(json, key, value) {
		if (ignores_unknown || is_known(shape, key))
			continue;
		enter(decoder, key);
		return reject(decoder, "unknown_parameter", "is not a parameter of %s.",
			      decoder->method->name);
	}
	return decode_members(decoder, shape, json, params, &any_given);
}

void *rpc_decode(const struct plx_rpc_method *method, const void *base, json_t *json,
		 struct plx_error *error)
{
	static const struct plx_rpc_shape nothing = { .bytes = 1, .defaults = "" };
	const struct plx_rpc_shape *shape = method->shape ? method->shape : &nothing;
	struct decoder decoder = { .method = method, .error = error };
	void *draft = malloc(shape->bytes), *params = NULL;
	int result = 0;

	if (json_array_size(json) ||
	    (json && !json_is_null(json) && !json_is_object(json) && !json_is_array(json))) {
		enter(&decoder, "params");
		result = reject(&decoder, "wrong_type", "must be an object of named parameters.");
	} else if (draft) {
		memcpy(draft, base ? base : shape->defaults, shape->bytes);
		result = decode_object(&decoder, shape, json, draft);
		params = result ? NULL : plx_rpc_copy(shape, draft);
	}
	if (!params && !result)
		plx_fail_no_memory(error);
	for (struct scratch *scratch = decoder.scratch, *next; scratch; scratch = next) {
		next = scratch->next;
		free(scratch);
	}
	free(draft);
	return params;
}
