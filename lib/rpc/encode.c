/* From a struct of parameters to JSON, or to a copy that owns what it points to. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

static json_t *encode_strings(const struct plx_rpc_strings *strings)
{
	json_t *array = json_array();

	for (size_t i = 0; i < strings->count; i++)
		json_array_append_new(array, plx_json_text(strings->items[i]));
	return array;
}

static json_t *encode_map(const struct plx_rpc_map *map)
{
	json_t *object = json_object();

	for (size_t i = 0; i < map->count; i++)
		json_object_set_new(object, map->keys[i], plx_json_text(map->values[i]));
	return object;
}

json_t *rpc_encode_value(const struct plx_rpc_param *param, const void *value)
{
	switch (param->type) {
	case PLX_RPC_STRING:
		return plx_json_text(*(const char *const *)value);
	case PLX_RPC_BOOL:
		return json_boolean(*(const bool *)value);
	case PLX_RPC_U8:
		return json_integer(*(const uint8_t *)value);
	case PLX_RPC_U16:
		return json_integer(*(const uint16_t *)value);
	case PLX_RPC_U32:
		return json_integer(*(const uint32_t *)value);
	case PLX_RPC_U64:
		return plx_json_u64(*(const uint64_t *)value);
	case PLX_RPC_I32:
		return json_integer(*(const int32_t *)value);
	case PLX_RPC_UUID:
		return plx_json_uuid(value);
	case PLX_RPC_ENUM:
		return json_string(param->values[*(const unsigned *)value]);
	case PLX_RPC_STRINGS:
		return encode_strings(value);
	case PLX_RPC_MAP:
		return encode_map(value);
	case PLX_RPC_OBJECT:
		return plx_rpc_encode(param->shape, value);
	}
	return NULL;
}

static bool is_filled_in(const struct plx_rpc_param *param, const void *params);

/* A member's default does not count: it would make an object appear that nobody gave. */
static bool has_filled_in_member(const struct plx_rpc_shape *shape, const void *params)
{
	for (size_t i = 0; i < shape->count; i++) {
		if (is_filled_in(&shape->params[i], params))
			return true;
	}
	return false;
}

static bool needs_a_member(const struct plx_rpc_shape *shape)
{
	for (size_t i = 0; i < shape->count; i++) {
		if (shape->params[i].is_required)
			return true;
	}
	return false;
}

static bool is_zero(const struct plx_rpc_param *param, const void *value)
{
	static const uint64_t zero;

	switch (param->type) {
	case PLX_RPC_BOOL:
	case PLX_RPC_U8:
		return !memcmp(value, &zero, sizeof(uint8_t));
	case PLX_RPC_U16:
		return !memcmp(value, &zero, sizeof(uint16_t));
	case PLX_RPC_U32:
	case PLX_RPC_I32:
	case PLX_RPC_ENUM:
		return !memcmp(value, &zero, sizeof(uint32_t));
	case PLX_RPC_U64:
		return !*(const uint64_t *)value;
	case PLX_RPC_STRING:
		return !*(const char *const *)value;
	case PLX_RPC_UUID:
		return plx_uuid_is_zero(value);
	case PLX_RPC_STRINGS:
		return !((const struct plx_rpc_strings *)value)->count;
	case PLX_RPC_MAP:
		return !((const struct plx_rpc_map *)value)->count;
	case PLX_RPC_OBJECT:
		return !has_filled_in_member(param->shape, value);
	}
	return true;
}

static bool is_filled_in(const struct plx_rpc_param *param, const void *params)
{
	return *(const bool *)rpc_field(params, param->has_offset) ||
	       (!param->has_default && !is_zero(param, rpc_field(params, param->offset)));
}

static bool is_saved(const struct plx_rpc_param *param, const void *params)
{
	if (param->saving != PLX_RPC_SAVE_IF_SET)
		return param->saving == PLX_RPC_SAVE_IF_GIVEN &&
		       *(const bool *)rpc_field(params, param->has_offset);
	return param->is_required || param->has_default || param->is_inline ||
	       (param->shape && !needs_a_member(param->shape)) || is_filled_in(param, params);
}

json_t *plx_rpc_encode(const struct plx_rpc_shape *shape, const void *params)
{
	json_t *object = json_object();

	for (size_t i = 0; i < shape->count; i++) {
		const struct plx_rpc_param *param = &shape->params[i];

		if (!is_saved(param, params))
			continue;
		json_t *value = rpc_encode_value(param, rpc_field(params, param->offset));
		if (param->is_inline)
			json_object_update_new(object, value);
		else if (param->shape && !param->is_required && !json_object_size(value))
			json_decref(value);
		else
			json_object_set_new(object, param->name, value);
	}
	return object;
}

/* A copy takes two walks: one without a block, to measure, and one that fills the block. */
struct copier {
	char *block;
	size_t used_bytes;
};

static void *copy_bytes(struct copier *copier, const void *from, size_t bytes)
{
	size_t at = copier->used_bytes;

	copier->used_bytes += plx_round_up(bytes, sizeof(void *));
	return copier->block && bytes ? memcpy(copier->block + at, from, bytes) : (void *)from;
}

static void copy_string(struct copier *copier, const char **string)
{
	const char *copy = *string ? copy_bytes(copier, *string, strlen(*string) + 1) : NULL;

	if (copier->block)
		*string = copy;
}

static void copy_list(struct copier *copier, const char *const **list, size_t count)
{
	const char **copy = copy_bytes(copier, *list, count * sizeof(*copy));

	for (size_t i = 0; i < count; i++)
		copy_string(copier, &copy[i]);
	if (copier->block)
		*list = count ? copy : NULL;
}

static void copy_members(struct copier *copier, const struct plx_rpc_shape *shape, void *params)
{
	for (size_t i = 0; i < shape->count; i++) {
		const struct plx_rpc_param *param = &shape->params[i];
		void *value = rpc_field(params, param->offset);
		struct plx_rpc_strings *strings = value;
		struct plx_rpc_map *map = value;

		if (param->type == PLX_RPC_STRING) {
			copy_string(copier, value);
		} else if (param->type == PLX_RPC_STRINGS) {
			copy_list(copier, &strings->items, strings->count);
		} else if (param->type == PLX_RPC_MAP) {
			copy_list(copier, &map->keys, map->count);
			copy_list(copier, &map->values, map->count);
		} else if (param->type == PLX_RPC_OBJECT) {
			copy_members(copier, param->shape, value);
		}
	}
}

void *plx_rpc_copy(const struct plx_rpc_shape *shape, const void *params)
{
	struct copier copier = { 0 };

	copy_members(&copier, shape, copy_bytes(&copier, params, shape->bytes));
	copier = (struct copier){ .block = malloc(copier.used_bytes) };
	if (copier.block)
		copy_members(&copier, shape, copy_bytes(&copier, params, shape->bytes));
	return copier.block;
}
