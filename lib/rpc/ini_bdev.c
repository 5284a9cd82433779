/* The INI sections that make block devices. */
#include "ini.h"

#include <stdio.h>
#include <string.h>

enum { DEFAULT_BLOCK_SIZE = 512, US_PER_SECOND = 1000000 };

static void call(struct ini *ini, const char *method, json_t *params)
{
	ini_call(ini, "bdev", method, params);
}

/* The name that the line gives, or else the next of a series. */
static json_t *name_or_next(const char *name, const char *series, unsigned *count)
{
	unsigned number = (*count)++;

	return name ? json_string(name) : json_sprintf("%s%u", series, number);
}

static void create_sized(struct ini *ini, const char *method, json_t *name, json_int_t mib,
			 json_int_t block_size)
{
	block_size = block_size ?: DEFAULT_BLOCK_SIZE;
	call(ini, method,
	     json_pack("{s:o, s:I, s:I}", "name", name, "num_blocks",
		       mib * (json_int_t)PLX_MIB / block_size, "block_size", block_size));
}

void ini_bdev(struct ini *ini)
{
	static const struct ini_key keys[] = { { "BdevIoPoolSize", INI_TUNING },
					       { "BdevIoCacheSize", INI_TUNING },
					       { 0 } };

	ini_read_keys(ini, keys, NULL);
}

void ini_gpt(struct ini *ini)
{
	static const struct ini_key keys[] = { { "Disable", INI_SWITCH, "disable" }, { 0 } };
	json_t *params = ini_read_keys(ini, keys, json_object());

	/* Partition tables are all that examining looks for. */
	json_object_set_new(params, "bdev_auto_examine",
			    json_boolean(!ini_take(params, "disable", false)));
	call(ini, "bdev_set_options", params);
}

void ini_malloc(struct ini *ini)
{
	static const struct ini_key keys[] = { { "NumberOfLuns", INI_NUMBER, "count" },
					       { "LunSizeInMB", INI_NUMBER, "mib" },
					       { "BlockSize", INI_NUMBER, "block_size" },
					       { 0 } };
	json_t *given = ini_read_keys(ini, keys, json_object());
	json_int_t count = ini_take(given, "count", -1), mib = ini_take(given, "mib", 0);
	json_int_t block_size = ini_take(given, "block_size", 0);

	json_decref(given);
	if (count < 0 || (count && !mib))
		ini_fail(ini, "NumberOfLuns and LunSizeInMB are both needed.");
	for (json_int_t i = 0; i < count && !ini->has_failed; i++)
		create_sized(ini, "bdev_malloc_create",
			     name_or_next(NULL, "Malloc", &ini->malloc_count), mib, block_size);
}

static void read_null(struct ini *ini, json_t *unused)
{
	if (ini_number(ini, 3, 0) || ini_number(ini, 4, 0))
		ini_lack(ini, "Pollux has no metadata or protection information.");
	create_sized(ini, "bdev_null_create", json_string(ini_text(ini, 0)), ini_number(ini, 1, 0),
		     ini_number(ini, 2, 0));
}

void ini_null(struct ini *ini)
{
	ini_read_each(ini, "Dev", "NAME MIB [BLOCK_SIZE] [0] [0]", read_null, NULL);
}

static void create_on_file(struct ini *ini, const char *method, json_t *name)
{
	call(ini, method,
	     json_pack("{s:s, s:o, s:I}", "filename", ini_text(ini, 0), "name", name, "block_size",
		       ini_number(ini, 2, 0)));
}

static void read_aio(struct ini *ini, json_t *unused)
{
	create_on_file(ini, "bdev_aio_create",
		       name_or_next(ini_text(ini, 1), "AIO", &ini->aio_count));
}

void ini_aio(struct ini *ini)
{
	ini_read_each(ini, "AIO", "FILE [NAME] [BLOCK_SIZE]", read_aio, NULL);
}

static void read_uring(struct ini *ini, json_t *unused)
{
	create_on_file(ini, "bdev_uring_create", json_string(ini_text(ini, 1)));
}

void ini_uring(struct ini *ini)
{
	ini_read_each(ini, "URING", "FILE NAME [BLOCK_SIZE]", read_uring, NULL);
}

static void read_image(struct ini *ini, json_t *unused)
{
	call(ini, "bdev_rbd_create",
	     json_pack("{s:s, s:s, s:I}", "pool_name", ini_text(ini, 0), "rbd_name",
		       ini_text(ini, 1), "block_size", ini_number(ini, 2, DEFAULT_BLOCK_SIZE)));
}

void ini_ceph(struct ini *ini)
{
	ini_read_each(ini, "Ceph", "POOL IMAGE [BLOCK_SIZE]", read_image, NULL);
}

/* The keys of a transport ID are the names of the method's parameters. */
static void add_transport_id(struct ini *ini, json_t *params, const char *text)
{
	for (size_t length; *(text += strspn(text, " \t")); text += length) {
		size_t key_length = strcspn(text, ":= \t");
		char key[16];

		length = strcspn(text, " \t");
		snprintf(key, sizeof(key), "%.*s", (int)plx_min(key_length, sizeof(key)), text);
		if (key_length + 1 >= length || !ini_lower(key, sizeof(key), key) ||
		    json_object_set_new(
			    params, key,
			    json_stringn(text + key_length + 1, length - key_length - 1)))
			ini_fail(ini, "'%.*s' is not a key and value such as trtype:PCIe.",
				 (int)plx_min(length, 64), text);
	}
}

static void read_controller(struct ini *ini, json_t *shared)
{
	json_t *params = json_copy(shared);

	if (ini_text(ini, 2))
		ini_lack(ini, "Pollux has no protection information.");
	add_transport_id(ini, params, ini_text(ini, 0));
	json_object_set_new(params, "name",
			    name_or_next(ini_text(ini, 1), "Nvme", &ini->nvme_count));
	call(ini, "bdev_nvme_attach_controller", params);
}

static void set_nvme_options(struct ini *ini)
{
	static const struct ini_key keys[] = {
		{ "NvmeRetryCount", INI_NUMBER, "transport_retry_count" },
		{ "RetryCount", INI_NUMBER, "transport_retry_count" },
		{ "NvmeTimeoutValue", INI_NUMBER, "seconds" },
		{ "Timeout", INI_NUMBER, "seconds" },
		{ "TimeoutUsec", INI_NUMBER, "timeout_us" },
		{ "ResetControllerOnTimeout", INI_SWITCH, "resets" },
		{ "ActionOnTimeout", INI_TEXT, "action_on_timeout" },
		{ "AdminPollRate", INI_TUNING },
		{ "IOPollRate", INI_TUNING },
		{ "HotplugPollRate", INI_TUNING },
		{ "DelayCmdSubmit", INI_TUNING },
		{ 0 },
	};
	json_t *params = ini_read_keys(ini, keys, json_object());
	json_int_t seconds = ini_take(params, "seconds", 0);

	if (seconds && !json_object_get(params, "timeout_us"))
		json_object_set_new(params, "timeout_us", json_integer(seconds * US_PER_SECOND));
	if (ini_take(params, "resets", false) && !json_object_get(params, "action_on_timeout"))
		json_object_set_new(params, "action_on_timeout", json_string("reset"));
	if (json_object_size(params))
		call(ini, "bdev_nvme_set_options", params);
	else
		json_decref(params);
}

void ini_nvme(struct ini *ini)
{
	static const struct ini_key keys[] = { { "HostNQN", INI_TEXT, "hostnqn" },
					       { "HotplugEnable", INI_SWITCH, "hotplug" },
					       { 0 } };
	json_t *shared = ini_read_keys(ini, keys, json_object());
	bool has_hotplug = ini_take(shared, "hotplug", false);

	set_nvme_options(ini);
	ini_read_each(ini, "TransportID", "\"ID\" [NAME] [CHECKS]", read_controller, shared);
	json_decref(shared);
	if (has_hotplug)
		call(ini, "bdev_nvme_set_hotplug", json_pack("{s:b}", "enable", true));
}

static void read_split(struct ini *ini, json_t *unused)
{
	call(ini, "bdev_split_create",
	     json_pack("{s:s, s:I, s:I}", "base_bdev", ini_text(ini, 0), "split_count",
		       ini_number(ini, 1, 0), "split_size_mb", ini_number(ini, 2, 0)));
}

void ini_split(struct ini *ini)
{
	ini_read_each(ini, "Split", "BDEV COUNT [MIB]", read_split, NULL);
}

static void read_error(struct ini *ini, json_t *unused)
{
	call(ini, "bdev_error_create", json_pack("{s:s}", "base_name", ini_text(ini, 0)));
}

void ini_bdev_error(struct ini *ini)
{
	ini_read_each(ini, "BdevError", "BDEV", read_error, NULL);
}

static void read_limit(struct ini *ini, json_t *parameter)
{
	call(ini, "bdev_set_qos_limit",
	     json_pack("{s:s, s:I}", "name", ini_text(ini, 0), json_string_value(parameter),
		       ini_number(ini, 1, 0)));
}

void ini_qos(struct ini *ini)
{
	static const char *const limits[][2] = {
		{ "Limit_IOPS", "rw_ios_per_sec" },	   { "Limit_BPS", "rw_mbytes_per_sec" },
		{ "Limit_BWPS", "rw_mbytes_per_sec" },	   { "Limit_Read_BPS", "r_mbytes_per_sec" },
		{ "Limit_Write_BPS", "w_mbytes_per_sec" },
	};

	for (size_t i = 0; i < PLX_COUNT_OF(limits); i++) {
		json_t *parameter = json_string(limits[i][1]);

		ini_read_each(ini, limits[i][0], "BDEV LIMIT", read_limit, parameter);
		json_decref(parameter);
	}
}
