/* A subsystem that is made anew for each input, so that controller IDs and reservations repeat. */
#pragma once

#include "fuzz.h"

#define PLAIN_HOST "nqn.2016-06.org.example:host"
#define KEYED_HOST "nqn.2016-06.org.example:keyed"

static inline void subsystem_prepare(const char *trtype)
{
	char *path;

	rig_start();
	fuzz_create_disk("disk");
	fuzz_create_slow_disk("second");
	REQUIRE(asprintf(&path, "%s/key", fuzz_folder()) > 0);
	fuzz_write_file(path, FUZZ_SECRET, strlen(FUZZ_SECRET));
	rig_call("keyring_file_add_key", "{'name':'key','path':'%s'}", path);
	free(path);
	rig_call("nvmf_create_transport", "{'trtype':'%s'}", trtype);
}

/* `address` is the members of a listen address. */
static inline void subsystem_create(const char *address)
{
	rig_call("nvmf_create_subsystem", "{'nqn':'" FUZZ_NQN "','ana_reporting':true}");
	rig_call("nvmf_subsystem_add_host",
		 "{'nqn':'" FUZZ_NQN "','host':'" KEYED_HOST "','dhchap_key':'key'}");
	rig_call("nvmf_subsystem_add_host", "{'nqn':'" FUZZ_NQN "','host':'" PLAIN_HOST "'}");
	rig_call("nvmf_subsystem_add_ns",
		 "{'nqn':'" FUZZ_NQN "','namespace':{'bdev_name':'disk'}}");
	rig_call("nvmf_subsystem_add_ns",
		 "{'nqn':'" FUZZ_NQN "','namespace':{'bdev_name':'second'}}");
	rig_call("nvmf_subsystem_add_listener", "{'nqn':'" FUZZ_NQN "','listen_address':{%s}}",
		 address);
}

static inline void subsystem_delete(void)
{
	rig_call("nvmf_delete_subsystem", "{'nqn':'" FUZZ_NQN "'}");
}
