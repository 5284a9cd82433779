/* UNIX stream sockets, and the descriptors that travel over them. */
#include <pollux/util_unix.h>

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/vfs.h>
#include <unistd.h>

union control {
	struct cmsghdr header;
	char space[CMSG_SPACE(PLX_UNIX_MAX_FDS * sizeof(int))];
};

static int open_socket(const char *path, struct sockaddr_un *address, const char *field,
		       struct plx_error *error)
{
	*address = (struct sockaddr_un){ .sun_family = AF_UNIX };
	if (strlen(path) >= sizeof(address->sun_path))
		return plx_fail(error, -ENAMETOOLONG, "name_too_long", field,
				"A socket's path has at most %zu bytes, and '%s' has more.",
				sizeof(address->sun_path) - 1, path);
	memcpy(address->sun_path, path, strlen(path));

	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	return fd < 0 ? plx_fail_errno(error, NULL, "Cannot create a socket") : fd;
}

int plx_unix_connect(const char *path, const char *field, struct plx_error *error)
{
	struct sockaddr_un address;
	int fd = open_socket(path, &address, field, error);

	if (fd < 0 || !connect(fd, &address, sizeof(address)))
		return fd;

	int result = plx_fail_errno(error, field, "Cannot connect to '%s'", path);
	close(fd);
	return result;
}

static int clear_path(const char *path, const char *field, struct plx_error *error)
{
	struct stat status;

	if (lstat(path, &status))
		return 0;
	if (!S_ISSOCK(status.st_mode))
		return plx_fail(error, -EEXIST, "path_in_use", field,
				"'%s' exists and is not a socket. Move it, or choose another name.",
				path);

	int probe = plx_unix_connect(path, field, error);
	if (probe == -ECONNREFUSED) {
		unlink(path);
		return 0;
	}
	if (probe < 0 && probe != -EAGAIN)
		return probe;
	plx_fd_replace(&probe, -1);
	return plx_fail(error, -EADDRINUSE, "path_in_use", field,
			"Another process listens on '%s'. Stop it, or choose another name.", path);
}

int plx_unix_listen(const char *path, int backlog, const char *field, struct plx_error *error)
{
	struct sockaddr_un address;
	int result = clear_path(path, field, error);
	int fd = result ? result : open_socket(path, &address, field, error);

	if (fd < 0)
		return fd;
	if (bind(fd, &address, sizeof(address))) {
		result = plx_fail_errno(error, field, "Cannot create the socket '%s'", path);
	} else if (listen(fd, backlog)) {
		result = plx_fail_errno(error, field, "Cannot listen on '%s'", path);
		unlink(path);
	}
	if (!result)
		return fd;
	close(fd);
	return result;
}

ssize_t plx_unix_send(int socket, const struct iovec *iov, size_t iov_count, const int *fds,
		      unsigned fd_count)
{
	struct msghdr message = { .msg_iov = (struct iovec *)iov, .msg_iovlen = iov_count };
	size_t fd_bytes = fd_count * sizeof(int);
	union control control;

	if (fd_count > PLX_UNIX_MAX_FDS)
		return -EINVAL;
	if (fd_count) {
		memset(&control, 0, CMSG_SPACE(fd_bytes));
		control.header = (struct cmsghdr){ CMSG_LEN(fd_bytes), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA(&control.header), fds, fd_bytes);
		message.msg_control = &control;
		message.msg_controllen = CMSG_SPACE(fd_bytes);
	}

	ssize_t sent = sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
	return sent < 0 ? -errno : sent;
}

ssize_t plx_unix_receive(int socket, void *buffer, size_t bytes, int *fds, unsigned *fd_count,
			 unsigned room)
{
	union control control;
	struct iovec iov = { buffer, bytes };
	struct msghdr message = { .msg_iov = &iov,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	ssize_t got = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	if (got < 0)
		return -errno;
	if (message.msg_flags & MSG_CTRUNC)
		got = -EMFILE;

	const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
		return got;
	for (size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
		int fd;

		memcpy(&fd, CMSG_DATA(header) + at, sizeof(fd));
		if (*fd_count < room) {
			fds[(*fd_count)++] = fd;
		} else {
			close(fd);
			got = -EMFILE;
		}
	}
	return got;
}

bool plx_unix_has_hung_up(int socket)
{
	return poll(&(struct pollfd){ .fd = socket, .events = POLLRDHUP }, 1, 0) > 0;
}

void plx_fd_replace(int *fd, int replacement)
{
	if (*fd >= 0)
		close(*fd);
	*fd = replacement;
}

bool plx_fd_accept_event(int fd)
{
	struct statfs system;

	return !fstatfs(fd, &system) && system.f_type == ANON_INODE_FS_MAGIC &&
	       !fcntl(fd, F_SETFL, O_NONBLOCK);
}
