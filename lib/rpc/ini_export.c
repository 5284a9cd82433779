/* The INI sections that serve block devices: NVMe-oF and vhost. */
#include "ini.h"

#include <string.h>

enum { DEFAULT_MAX_NAMESPACES = 32 };

static bool require(struct ini *ini, json_t *params, const char *parameter, const char *key)
{
	if (!json_object_get(params, parameter))
		ini_fail(ini, "the key %s is missing.", key);
	return !ini->has_failed;
}

/* ---- NVMe-oF ---- */

/* These stood in [Nvmf] before there was a [Transport]. */
static const struct ini_key queue_keys[] = {
	{ "MaxQueueDepth", INI_NUMBER, "max_queue_depth" },
	{ "MaxQueuesPerSession", INI_NUMBER, "max_qpairs_per_ctrlr" },
	{ "InCapsuleDataSize", INI_NUMBER, "in_capsule_data_size" },
	{ "MaxIOSize", INI_NUMBER, "max_io_size" },
	{ "IOUnitSize", INI_TUNING },
	{ 0 },
};

void ini_nvmf(struct ini *ini)
{
	static const struct ini_key keys[] = {
		{ "AdminCmdPassthruIdentifyCtrlr", INI_SWITCH, "passes_through" },
		{ "MaxSubsystems", INI_TUNING },
		{ "AcceptorCore", INI_TUNING },
		{ "AcceptorPollRate", INI_TUNING },
		{ "ConnectionScheduler", INI_TUNING },
		{ 0 },
	};

	ini_read_keys(ini, queue_keys, ini->transport_defaults);
	if (ini_take(ini_read_keys(ini, keys, ini->transport_defaults), "passes_through", false))
		ini_lack(ini, "Pollux does not pass admin commands through.");
}

/* Notes that the transport exists, and returns whether that is news. */
static bool is_new_transport(struct ini *ini, const char *type)
{
	char lower[16] = "";

	ini_lower(lower, sizeof(lower), type);
	bool is_new = !json_object_get(ini->transports, lower);
	json_object_set_new(ini->transports, lower, json_true());
	return is_new;
}

void ini_transport(struct ini *ini)
{
	static const struct ini_key keys[] = {
		{ "Type", INI_TEXT, "trtype" },
		{ "MaxAQDepth", INI_NUMBER, "max_aq_depth" },
		{ "NumSharedBuffers", INI_NUMBER, "num_shared_buffers" },
		{ "BufCacheSize", INI_NUMBER, "buf_cache_size" },
		{ "MaxSRQDepth", INI_NUMBER, "max_srq_depth" },
		{ "NoSRQ", INI_SWITCH, "no_srq" },
		{ "C2HSuccess", INI_SWITCH, "c2h_success" },
		{ "DifInsertOrStrip", INI_SWITCH, "dif_insert_or_strip" },
		{ "SockPriority", INI_NUMBER, "sock_priority" },
		{ 0 },
	};
	json_t *params = ini_read_keys(ini, keys, json_copy(ini->transport_defaults));

	if (require(ini, ini_read_keys(ini, queue_keys, params), "trtype", "Type"))
		is_new_transport(ini, json_string_value(json_object_get(params, "trtype")));
	ini_call(ini, "nvmf", "nvmf_create_transport", params);
}

static void read_listener(struct ini *ini, json_t *nqn)
{
	const char *type = ini_text(ini, 0), *address = ini_text(ini, 1);
	bool is_ipv6 = *address == '[';
	size_t length = strcspn(address + is_ipv6, is_ipv6 ? "]" : ":");
	const char *rest = address + is_ipv6 + length;

	if (is_ipv6 && *rest)
		rest++;
	if (!length || *rest != ':' || !rest[1] || strchr(rest + 1, ':')) {
		ini_fail(ini, "'%.64s' is not ADDRESS:PORT, or [ADDRESS]:PORT for IPv6.", address);
		return;
	}
	if (is_new_transport(ini, type)) {
		json_t *params = json_copy(ini->transport_defaults);

		json_object_set_new(params, "trtype", json_string(type));
		ini_call(ini, "nvmf", "nvmf_create_transport", params);
	}
	ini_call(ini, "nvmf", "nvmf_subsystem_add_listener",
		 json_pack("{s:O, s:{s:s, s:s, s:s%, s:s}}", "nqn", nqn, "listen_address", "trtype",
			   type, "adrfam", is_ipv6 ? "IPv6" : "IPv4", "traddr", address + is_ipv6,
			   length, "trsvcid", rest + 1));
}

static void read_host(struct ini *ini, json_t *nqn)
{
	ini_call(ini, "nvmf", "nvmf_subsystem_add_host",
		 json_pack("{s:O, s:s}", "nqn", nqn, "host", ini_text(ini, 0)));
}

/* `room` has the subsystem's NQN, and counts how many namespace IDs it needs. */
static void read_namespace(struct ini *ini, json_t *room)
{
	json_int_t nsid = ini_number(ini, 1, 0), count = ini_take(room, "count", 0) + 1;
	json_int_t highest = ini_take(room, "highest", 0);

	json_object_set_new(room, "count", json_integer(count));
	json_object_set_new(room, "highest", json_integer(nsid > highest ? nsid : highest));
	ini_call(ini, "nvmf", "nvmf_subsystem_add_ns",
		 json_pack("{s:O, s:{s:s, s:I, s:s*}}", "nqn", json_object_get(room, "nqn"),
			   "namespace", "bdev_name", ini_text(ini, 0), "nsid", nsid, "uuid",
			   ini_text(ini, 2)));
}

static void read_mode(struct ini *ini, json_t *unused)
{
	if (strcasecmp(ini_text(ini, 0), "Virtual") != 0)
		ini_lack(ini, "the only Mode is Virtual. Attach the drive in [Nvme], and name its "
			      "disk in a Namespace line.");
}

/* Without MaxNamespaces, SPDK of that time made room for as many as there were. */
static void add_namespaces(struct ini *ini, json_t *subsystem)
{
	json_t *room = json_pack("{s:O}", "nqn", json_object_get(subsystem, "nqn"));

	ini_read_each(ini, "Namespace", "BDEV [NSID] [UUID]", read_namespace, room);
	uint64_t needed = plx_max(ini_take(room, "count", 0), ini_take(room, "highest", 0));
	if (needed > DEFAULT_MAX_NAMESPACES &&
	    !json_integer_value(json_object_get(subsystem, "max_namespaces")))
		json_object_set_new(subsystem, "max_namespaces", json_integer((json_int_t)needed));
	json_decref(room);
}

void ini_subsystem(struct ini *ini)
{
	static const struct ini_key keys[] = {
		{ "NQN", INI_TEXT, "nqn" },
		{ "SN", INI_TEXT, "serial_number" },
		{ "MN", INI_TEXT, "model_number" },
		{ "AllowAnyHost", INI_SWITCH, "allow_any_host" },
		{ "MaxNamespaces", INI_NUMBER, "max_namespaces" },
		{ "Core", INI_TUNING },
		{ 0 },
	};
	json_t *params = ini_read_keys(ini, keys, json_object());
	json_t *nqn = json_object_get(params, "nqn");

	ini_read_each(ini, "Mode", "Virtual", read_mode, NULL);
	if (require(ini, params, "nqn", "NQN")) {
		if (!json_object_get(params, "allow_any_host") &&
		    !json_object_get(json_object_get(ini->section, "keys"), "host"))
			plx_log_notice("%s admits no host: add a Host line, or AllowAnyHost Yes",
				       json_string_value(nqn));
		ini_call(ini, "nvmf", "nvmf_create_subsystem", json_incref(params));
		ini_read_each(ini, "Host", "NQN", read_host, nqn);
		add_namespaces(ini, params);
		ini_read_each(ini, "Listen", "TRANSPORT ADDRESS:PORT", read_listener, nqn);
	}
	json_decref(params);
}

/* ---- vhost ---- */

static json_t *read_controller(struct ini *ini)
{
	static const struct ini_key keys[] = { { "Name", INI_TEXT, "ctrlr" },
					       { "Cpumask", INI_TEXT, "cpumask" },
					       { 0 } };
	json_t *params = ini_read_keys(ini, keys, json_object());

	require(ini, params, "ctrlr", "Name");
	return params;
}

static void read_target(struct ini *ini, json_t *name)
{
	ini_call(ini, "vhost_scsi", "vhost_scsi_controller_add_target",
		 json_pack("{s:O, s:I, s:s}", "ctrlr", name, "scsi_target_num",
			   ini_number(ini, 0, 0), "bdev_name", ini_text(ini, 1)));
}

/* The socket appears last, so that a VM which is waiting to reconnect finds all its disks. */
void ini_vhost_scsi(struct ini *ini)
{
	json_t *params = read_controller(ini), *name = json_object_get(params, "ctrlr");

	json_object_set_new(params, "delay", json_true());
	ini_call(ini, "vhost_scsi", "vhost_create_scsi_controller", json_incref(params));
	ini_read_each(ini, "Dev", "NUMBER BDEV", read_target, name);
	ini_read_each(ini, "Target", "NUMBER BDEV", read_target, name);
	ini_call(ini, "vhost_scsi", "vhost_start_scsi_controller",
		 json_pack("{s:O}", "ctrlr", name));
	json_decref(params);
}

void ini_vhost_blk(struct ini *ini)
{
	static const struct ini_key keys[] = { { "Dev", INI_TEXT, "dev_name" },
					       { "ReadOnly", INI_SWITCH, "readonly" },
					       { "PackedRing", INI_SWITCH, "packed_ring" },
					       { 0 } };
	json_t *params = ini_read_keys(ini, keys, read_controller(ini));

	require(ini, params, "dev_name", "Dev");
	ini_call(ini, "vhost_blk", "vhost_create_blk_controller", params);
}

static void read_vhost_namespace(struct ini *ini, json_t *name)
{
	ini_call(ini, "vhost_nvme", "vhost_nvme_controller_add_ns",
		 json_pack("{s:O, s:s}", "ctrlr", name, "bdev_name", ini_text(ini, 0)));
}

void ini_vhost_nvme(struct ini *ini)
{
	static const struct ini_key keys[] = { { "NumberOfQueues", INI_NUMBER, "io_queues" },
					       { 0 } };
	json_t *params = ini_read_keys(ini, keys, read_controller(ini));

	require(ini, params, "io_queues", "NumberOfQueues");
	ini_call(ini, "vhost_nvme", "vhost_create_nvme_controller", json_incref(params));
	ini_read_each(ini, "Namespace", "BDEV", read_vhost_namespace,
		      json_object_get(params, "ctrlr"));
	json_decref(params);
}
