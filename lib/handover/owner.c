/*
 * Whose daemon it is. The new one carries out the configuration that it is sent, and serves the
 * old one's RPC clients, so it must have no more rights than the user who made the socket.
 */
#include "internal.h"

#include <errno.h>
#include <grp.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static int become(int fd, const struct ucred *owner, struct plx_error *error)
{
	socklen_t bytes = NGROUPS_MAX * sizeof(gid_t);
	gid_t *groups = malloc(bytes);
	int result = 0;

	if (!groups)
		return plx_fail_no_memory(error);
	if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups, &bytes) ||
	    setgroups(bytes / sizeof(gid_t), groups) ||
	    setresgid(owner->gid, owner->gid, owner->gid) ||
	    setresuid(owner->uid, owner->uid, owner->uid))
		result = plx_fail_errno(error, "takeover", "Cannot become the daemon's user, %u",
					owner->uid);
	else
		plx_log_notice("Takeover: running as the daemon's user, %u", owner->uid);
	free(groups);
	return result;
}

int handover_adopt_owner(int fd, struct plx_error *error)
{
	struct ucred owner;

	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){ sizeof(owner) }))
		return plx_fail_errno(error, "takeover", "Cannot tell whose daemon answers");
	if (!owner.uid || owner.uid == geteuid())
		return 0;
	if (geteuid())
		return plx_fail(error, -EPERM, "wrong_user", "takeover",
				"Only user %u or root may take over, not user %u.", owner.uid,
				geteuid());
	return become(fd, &owner, error);
}
