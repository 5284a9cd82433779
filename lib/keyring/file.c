/* Reads a key's file, if it is private. */
#include "file.h"

#include <pollux/reactor_task.h>

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

/*
 * Hiding our own copies from a dump would not do: keys also pass through OpenSSL's heap, through
 * stacks, and through vector registers that a sleeping thread keeps for any time.
 */
static void forbid_core_files(void)
{
	if (!prctl(PR_GET_DUMPABLE))
		return;
	prctl(PR_SET_DUMPABLE, 0);
	plx_log_notice("This process now handles keys, and so will write no core file");
}

static int check_privacy(int fd, const char *path, const char *field, struct plx_error *error)
{
	struct stat status;

	if (fstat(fd, &status))
		return plx_fail_errno(error, field, "Cannot examine the key file %s", path);
	if (!S_ISREG(status.st_mode))
		return plx_fail(error, -EINVAL, "not_a_file", field,
				"The key file %s is not a regular file.", path);
	if (status.st_mode & (S_IRWXG | S_IRWXO))
		return plx_fail(
			error, -EPERM, "key_not_private", field,
			"The key file %s has mode %04o, which opens it to others: chmod 600 it.",
			path, status.st_mode & ALLPERMS);
	if (status.st_uid && status.st_uid != geteuid())
		return plx_fail(error, -EPERM, "key_not_private", field,
				"The key file %s belongs to user %u: give it to user %u.", path,
				status.st_uid, geteuid());
	return 0;
}

static int read_text(int fd, const char *path, char *text, const char *field,
		     struct plx_error *error)
{
	ssize_t bytes = read(fd, text, PLX_KEY_MAX_BYTES + 1);

	if (bytes < 0)
		return plx_fail_errno(error, field, "Cannot read the key file %s", path);
	if (bytes > PLX_KEY_MAX_BYTES) {
		explicit_bzero(text, PLX_KEY_MAX_BYTES + 1);
		return plx_fail(error, -EFBIG, "invalid_key", field,
				"The key file %s has more than %d bytes.", path, PLX_KEY_MAX_BYTES);
	}
	while (bytes && isspace((unsigned char)text[bytes - 1]))
		bytes--;
	text[bytes] = '\0';
	return 0;
}

int key_file_read(const char *path, char text[PLX_KEY_MAX_BYTES + 1], const char *field,
		  struct plx_error *error)
{
	int result;

	forbid_core_files();
	plx_control_unlock();
	/* O_NONBLOCK, or a FIFO would hold the task for ever. */
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	if (fd < 0) {
		result = plx_fail_errno(error, field, "Cannot open the key file %s", path);
	} else {
		result = check_privacy(fd, path, field, error);
		result = result ?: read_text(fd, path, text, field, error);
		close(fd);
	}
	plx_control_lock();
	return result;
}
