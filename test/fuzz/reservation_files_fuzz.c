/* uses: nvmf scsi module/bdev/malloc */
/* A ptpl_file, given to an NVMe namespace and to a SCSI unit. */
#include "fuzz.h"

#include <pollux/scsi.h>

static char *path;

static void ignore_event(void *arg, enum plx_bdev_event event)
{
}

void fuzz_start(void)
{
	rig_start();
	fuzz_create_disk("disk");
	rig_call("nvmf_create_subsystem", "{'nqn':'" FUZZ_NQN "'}");
	REQUIRE(asprintf(&path, "%s/reservations", fuzz_folder()) > 0);
}

void fuzz_run(struct input input)
{
	const struct plx_bdev_user user = { "fuzz", PLX_BDEV_WRITE, ignore_event };
	struct plx_error error = { 0 };
	struct plx_scsi_nexus *nexus;

	fuzz_write_file(path, input.data, input.bytes);
	REQUIRE(!plx_scsi_nexus_open("disk", "fuzz", &user, &nexus, NULL));
	plx_scsi_nexus_keep_reservations(nexus, path, &error);
	plx_scsi_nexus_close(nexus);
	if (!rig_try("nvmf_subsystem_add_ns",
		     "{'nqn':'" FUZZ_NQN "','namespace':{'bdev_name':'disk','ptpl_file':'%s'}}",
		     path))
		rig_call("nvmf_subsystem_remove_ns", "{'nqn':'" FUZZ_NQN "','nsid':1}");
}
