/* uses: rpc */
#include "unit.h"

#include <errno.h>
#include <pollux/rpc_method.h>
#include <pollux/rpc_server.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* ---- A method with a parameter of each kind, as the schema's generator would declare it ---- */

struct place {
	const char *host;
	uint16_t port;
	struct {
		bool host, port;
	} has;
};

struct sample {
	const char *name;
	uint8_t small;
	uint32_t depth, metadata, cache;
	uint64_t large;
	int32_t node;
	bool on;
	unsigned colour;
	struct plx_uuid uuid;
	struct plx_rpc_strings colours;
	struct plx_rpc_map labels;
	struct place place;
	struct {
		bool name, small, depth, metadata, cache, large, node, on, colour, uuid, colours,
			labels, place;
	} has;
};

#define PARAM(owner, member, kind, ...)                                                            \
	{                                                                                          \
		.name = #member, .type = PLX_RPC_##kind, .offset = offsetof(struct owner, member), \
		.has_offset = offsetof(struct owner, has.member), __VA_ARGS__                      \
	}

static const char *const colours[] = { "Red", "Green", NULL };
static const struct plx_rpc_param place_params[] = {
	PARAM(place, host, STRING, .max = 9, .is_required = true),
	PARAM(place, port, U16, .max = UINT16_MAX, .has_default = true),
};
static const struct place place_defaults = { .port = 80 };
static const struct plx_rpc_shape place_shape = { place_params, PLX_COUNT_OF(place_params),
						  sizeof(struct place), &place_defaults };
static const struct plx_rpc_param sample_params[] = {
	PARAM(sample, name, STRING, .max = 8),
	PARAM(sample, small, U8, .max = UINT8_MAX),
	PARAM(sample, depth, U32, .min = 2, .max = 64, .has_default = true, .zero_is_unset = true,
	      .legacy = (const char *const[]){ "old_depth", NULL }),
	PARAM(sample, metadata, U32, .max = 99, .policy = PLX_RPC_REFUSED, .accept = "[7]"),
	PARAM(sample, cache, U32, .max = 99, .policy = PLX_RPC_TUNING,
	      .saving = PLX_RPC_SAVE_NEVER),
	PARAM(sample, large, U64, .max = INT64_MAX),
	PARAM(sample, node, I32, .min = INT32_MIN, .max = INT32_MAX),
	PARAM(sample, on, BOOL),
	PARAM(sample, colour, ENUM, .values = colours),
	PARAM(sample, uuid, UUID),
	PARAM(sample, colours, STRINGS, .max = 2, .values = colours),
	PARAM(sample, labels, MAP),
	PARAM(sample, place, OBJECT, .shape = &place_shape),
};
static const struct sample sample_defaults = { .depth = 32, .place.port = 80 };
static const struct plx_rpc_shape sample_shape = { sample_params, PLX_COUNT_OF(sample_params),
						   sizeof(struct sample), &sample_defaults };

static json_t *echo(const void *params, struct plx_error *error)
{
	if (((const struct sample *)params)->small == 13)
		return plx_rpc_fail(error, -EINVAL, "unlucky", "small", "Not 13.");
	return plx_rpc_encode(&sample_shape, params);
}

static struct plx_rpc_method methods[] = {
	{ .name = "echo", .state = PLX_RPC_ANY },
	{ .name = "keep", .state = PLX_RPC_ANY, .remember_in = "top" },
	{ .name = "lenient", .state = PLX_RPC_ANY, .ignores_unknown = true },
	{ .name = "early", .state = PLX_RPC_STARTUP },
};

static struct plx_error error;

/* The texts write ' for ". */
static json_t *parse(const char *text)
{
	char copy[512];

	snprintf(copy, sizeof(copy), "%s", text);
	for (char *quote = copy; (quote = strchr(quote, '\''));)
		*quote = '"';
	json_t *json = json_loads(copy, 0, NULL);
	CU_ASSERT_PTR_NOT_NULL_FATAL(json);
	return json;
}

static json_t *call(const char *method, const char *text)
{
	json_t *params = parse(text), *result = plx_rpc_call(method, params, &error);

	json_decref(params);
	return result;
}

static bool equals(json_t *taken, const char *text)
{
	json_t *expected = parse(text);
	bool is_equal = json_equal(taken, expected);

	if (!is_equal)
		printf("\nnot %s\n", text);
	json_decref(taken);
	json_decref(expected);
	return is_equal;
}

TEST(every_type_survives_decoding_and_encoding)
{
	const char *all =
		"{'name':'x', 'small':255, 'depth':2, 'metadata':7, 'on':false,"
		"'large':9223372036854775807, 'node':-2147483648, 'colour':'Red',"
		"'uuid':'304c3d4c-7e9a-4995-bed1-4dbe83ae75b2', 'colours':['Green','Red'],"
		"'labels':{'a':'1','b':''}, 'place':{'host':'h','port':65535}}";

	CU_ASSERT(equals(call("echo", all), all));
}

TEST(loose_spellings_are_understood)
{
	static const char *const cases[][2] = {
		{ "{}", "{'depth':32}" },
		{ "[]", "{'depth':32}" },
		{ "{'depth':0,'name':'','uuid':'','colour':'','on':null}", "{'depth':32}" },
		{ "{'old_depth':4}", "{'depth':4}" },
		{ "{'old_depth':4,'depth':0}", "{'depth':4}" },
		{ "{'depth':1.6e1,'cache':5}", "{'depth':16}" },
		{ "{'colour':'GREEN','colours':['red']}",
		  "{'depth':32,'colour':'Green','colours':['Red']}" },
		{ "{'place':{'host':'h'}}", "{'depth':32,'place':{'host':'h','port':80}}" },
	};

	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++)
		CU_ASSERT(equals(call("echo", cases[i][0]), cases[i][1]));
}

TEST(a_bad_parameter_is_named)
{
	static const char *const cases[][3] = {
		{ "[1]", "params", "wrong_type" },
		{ "{'nmae':'x'}", "nmae", "unknown_parameter" },
		{ "{'name':1}", "name", "wrong_type" },
		{ "{'name':'123456789'}", "name", "out_of_range" },
		{ "{'small':256}", "small", "out_of_range" },
		{ "{'small':-1}", "small", "out_of_range" },
		{ "{'small':1.5}", "small", "wrong_type" },
		{ "{'small':'1'}", "small", "wrong_type" },
		{ "{'depth':1}", "depth", "out_of_range" },
		{ "{'large':1e300}", "large", "out_of_range" },
		{ "{'node':2147483648}", "node", "out_of_range" },
		{ "{'metadata':8}", "metadata", "not_supported" },
		{ "{'on':1}", "on", "wrong_type" },
		{ "{'colour':'blue'}", "colour", "bad_value" },
		{ "{'uuid':'1234'}", "uuid", "bad_value" },
		{ "{'colours':'Red'}", "colours", "wrong_type" },
		{ "{'colours':['Red',1]}", "colours", "wrong_type" },
		{ "{'colours':['blue']}", "colours", "bad_value" },
		{ "{'colours':['Red','Red','Red']}", "colours", "out_of_range" },
		{ "{'labels':{'a':1}}", "labels", "wrong_type" },
		{ "{'labels':[]}", "labels", "wrong_type" },
		{ "{'place':'h'}", "place", "wrong_type" },
		{ "{'place':{}}", "place.host", "missing_parameter" },
		{ "{'place':{'host':'h','x':1}}", "place.x", "unknown_parameter" },
	};

	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++) {
		CU_ASSERT_PTR_NULL(call("echo", cases[i][0]));
		CU_ASSERT_EQUAL(error.code, PLX_RPC_INVALID_PARAMS);
		CU_ASSERT_STRING_EQUAL(error.field, cases[i][1]);
		CU_ASSERT_STRING_EQUAL(error.reason, cases[i][2]);
	}
}

TEST(unknown_parameters_are_dropped_at_the_top_only)
{
	CU_ASSERT(equals(call("lenient", "{'x':1}"), "{'depth':32}"));
	CU_ASSERT_PTR_NULL(call("lenient", "{'place':{'host':'h','x':1}}"));
}

TEST(a_copy_owns_its_strings)
{
	char text[] = "Red";
	const char *items[] = { text };
	struct sample original = { .name = text, .colours = { items, 1 }, .place.host = text };

	original.labels = (struct plx_rpc_map){ items, items, 1 };
	struct sample *copy = plx_rpc_copy(&sample_shape, &original);
	text[0] = 'B';
	items[0] = NULL;
	CU_ASSERT(equals(plx_rpc_encode(&sample_shape, copy),
			 "{'name':'Red', 'depth':0, 'colours':['Red'], 'labels':{'Red':'Red'},"
			 "'place':{'host':'Red','port':0}}"));
	free(copy);
}

TEST(foreign_bytes_become_text)
{
	json_t *text = plx_json_text("a\xff\xc3\xa9\xed\xa0\x80z\xe2\x82");

	CU_ASSERT_STRING_EQUAL(json_string_value(text), "a?\xc3\xa9???z??");
	json_decref(text);
}

/* ---- Components ---- */

static char events[16];
static bool top_fails;

static int note(char event)
{
	events[strlen(events)] = event;
	return 0;
}

static int init_base(struct plx_error *unused)
{
	return note('B');
}

static int init_top(struct plx_error *failure)
{
	return top_fails ? plx_fail_no_memory(failure) : note('T');
}

static void fini_base(void)
{
	note('b');
}

static void fini_top(void)
{
	note('t');
}

PLX_COMPONENT(top, .depends_on = { "absent", "base" }, .init = init_top, .fini = fini_top);
PLX_COMPONENT(base, .init = init_base, .fini = fini_base);

TEST(only_components_that_started_are_finished)
{
	top_fails = true;
	CU_ASSERT_EQUAL(plx_components_init(&error), -ENOMEM);
	CU_ASSERT_FALSE(plx_components_are_ready());
	plx_components_fini();
	top_fails = false;
	CU_ASSERT_EQUAL(plx_components_init(&error), 0);
	plx_components_fini();
	CU_ASSERT_STRING_EQUAL(events, "BbBTtb");
}

TEST(options_add_up_and_a_failed_call_leaves_them)
{
	json_decref(call("keep", "{'name':'a'}"));
	json_decref(call("keep", "{'depth':8}"));
	CU_ASSERT_PTR_NULL(call("keep", "{'name':'b','small':13}"));
	CU_ASSERT_PTR_NULL(call("keep", "{'name':'b','on':2}"));
	CU_ASSERT_PTR_NULL(call("framework_get_config", "{'name':'top'}"));
	CU_ASSERT_EQUAL(error.code, PLX_RPC_INVALID_STATE);

	CU_ASSERT_EQUAL(plx_components_init(&error), 0);
	CU_ASSERT(equals(call("framework_get_config", "{'name':'top'}"),
			 "[{'method':'keep','params':{'name':'a','depth':8}}]"));
	CU_ASSERT_PTR_NULL(call("early", "{}"));
	CU_ASSERT_EQUAL(error.code, PLX_RPC_INVALID_STATE);
	plx_components_fini();
}

/* ---- Configuration files ---- */

static bool is_readable_config(const char *text, size_t bytes)
{
	int fd = memfd_create("config", MFD_CLOEXEC);
	char path[32];

	CU_ASSERT_EQUAL(write(fd, text, bytes), (ssize_t)bytes);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	error = (struct plx_error){ 0 };
	json_t *config = plx_rpc_config_read(path, &error);
	bool is_readable = config;
	json_decref(config);
	close(fd);
	return is_readable;
}

TEST(a_damaged_configuration_is_read_or_explained)
{
	static const char sound[] = "\xef\xbb\xbf/* a \" */{\"subsystems\": [ // b\r\n"
				    "{\"subsystem\":\"top\",\"config\":[[{\"method\":\"echo\","
				    "\"params\":{\"name\":\"/*\\\"//\",\"small\":12}}]]}]}";
	static const char damage[] = "\"\\/*{}[]:,\n9e\xff\xfe";
	uint64_t seed = 1;

	CU_ASSERT(is_readable_config(sound, sizeof(sound) - 1));
	for (size_t bytes = 0; bytes < sizeof(sound) - 1; bytes++) {
		CU_ASSERT_FALSE(is_readable_config(sound, bytes));
		CU_ASSERT_PTR_NOT_NULL(strstr(error.hint, "column"));
	}
	for (unsigned round = 0; round < unit_size(2000, 200000); round++) {
		char text[sizeof(sound)];

		memcpy(text, sound, sizeof(text));
		for (unsigned i = 0; i <= round % 3; i++)
			text[unit_random(&seed) % sizeof(text)] =
				damage[unit_random(&seed) % sizeof(damage)];
		CU_ASSERT(is_readable_config(text, sizeof(text) - 1) || strlen(error.hint) > 20);
	}
}

int main(void)
{
	for (size_t i = 0; i < PLX_COUNT_OF(methods); i++) {
		methods[i].shape = &sample_shape;
		methods[i].handler = echo;
		methods[i].decode_error = PLX_RPC_INVALID_PARAMS;
		plx_rpc_register(&methods[i]);
	}
	plx_log_set_level(PLX_LOG_ERROR);
	plx_control_lock();
	return unit_run("rpc");
}
