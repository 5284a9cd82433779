/* Reads a client's messages on a reactor, so that a doorbell wakes it with no thread between. */
#include "session.h"

enum { MESSAGES_A_POLL = 16 };
enum receipt { RECEIPT_WHOLE, RECEIPT_PARTIAL, RECEIPT_END };

bool vfio_holds_messages;

void vfio_message_clear(struct vfio_message *message)
{
	while (message->fd_count)
		plx_fd_replace(&message->fds[--message->fd_count], -1);
	message->received_bytes = 0;
}

/* False if the client has gone, or has so many replies unread that the socket is full. */
static bool answer(struct vfio_session *session, int result, struct vfio_reply reply)
{
	struct vfio_message *message = &session->message;
	struct plx_vfio_user_header *header = &message->header;
	bool wants_reply = !(header->flags & PLX_VFIO_USER_NO_REPLY);

	vfio_message_clear(message);
	if (!wants_reply)
		return true;
	header->bytes = sizeof(*header) + (result ? 0 : reply.bytes);
	header->flags = PLX_VFIO_USER_REPLY | (result ? PLX_VFIO_USER_ERROR : 0);
	header->error = -result;
	return plx_unix_send(session->fd, &(struct iovec){ message, header->bytes }, 1, &reply.fd,
			     !result && reply.fd >= 0) == header->bytes;
}

/* ---- In a task ---- */

static void serve(struct vfio_session *session)
{
	uint16_t command = session->message.header.command;
	struct vfio_reply reply = { .fd = -1 };
	struct plx_error error;

	plx_log_debug(vfio_user, "%s: command %u, of %u bytes", session->name, command,
		      session->message.header.bytes);
	int result = vfio_message_serve(session, &reply, &error);
	if (result)
		plx_log_limited(PLX_LOG_WARNING, "vfio-user %s: refused command %u. %s",
				session->name, command, error.hint);
	/* A reset that was cut short has not stopped the disks, so only hanging up may follow. */
	if (session->is_ending)
		return;
	if (!answer(session, result, reply))
		vfio_session_end(session, plx_unix_has_hung_up(session->fd)
						  ? NULL
						  : "it does not read its replies");
	else if (!session->has_version)
		vfio_session_end(session, "it agreed on no version");
}

static void read_on(void *arg)
{
	struct vfio_session *session = arg;

	session->is_with_task = false;
	vfio_socket_resume(session);
}

/* It was started before the admin queue closed, and so begins before that is destroyed. */
static void run_task(struct plx_task *task)
{
	struct vfio_session *session = plx_container_of(task, struct vfio_session, task);

	if (vfio_holds_messages || session->is_ending) {
		session->is_with_task = false;
		return;
	}
	session->references++;
	session->is_busy = true;
	serve(session);
	session->is_busy = false;
	plx_reactor_call(vfio_home(session), read_on, session);
	vfio_session_put(session);
}

/* ---- On the reactor ---- */

static void hand_to_task(struct vfio_session *session)
{
	plx_poller_stop(&session->poller);
	session->is_with_task = true;
	session->task.run = run_task;
	plx_task_start(&session->task);
}

static enum receipt give_up(const struct vfio_session *session, const char *why)
{
	plx_log_limited(PLX_LOG_WARNING, "vfio-user %s: closing a connection: %s", session->name,
			why);
	return RECEIPT_END;
}

/* Reads up to that point of the message and no further: descriptors follow bytes. */
static enum receipt receive_until(struct vfio_session *session, uint32_t end)
{
	struct vfio_message *message = &session->message;

	while (message->received_bytes < end) {
		ssize_t got =
			plx_unix_receive(session->fd, (char *)message + message->received_bytes,
					 end - message->received_bytes, message->fds,
					 &message->fd_count, VFIO_MAX_FDS);

		if (got == -EMFILE)
			return give_up(session, "a message has over 16 descriptors, or the process "
						"has reached its limit (ulimit -n)");
		if (got <= 0)
			return got == -EAGAIN ? RECEIPT_PARTIAL : RECEIPT_END;
		message->received_bytes += got;
	}
	return RECEIPT_WHOLE;
}

static enum receipt receive(struct vfio_session *session)
{
	const struct plx_vfio_user_header *header = &session->message.header;

	_Static_assert(offsetof(struct vfio_message, payload) == sizeof(*header), "as on the wire");
	if (session->has_lost_memory)
		return give_up(session, "its shared memory was truncated, or ran out of pages");

	enum receipt receipt = receive_until(session, sizeof(*header));
	if (receipt != RECEIPT_WHOLE)
		return receipt;
	if (header->flags & PLX_VFIO_USER_TYPE_MASK || header->bytes < sizeof(*header))
		return give_up(session, "it does not speak vfio-user");
	if (header->bytes > sizeof(*header) + sizeof(union vfio_payload))
		return give_up(session, "a message is too long");
	return receive_until(session, header->bytes);
}

static bool is_doorbell(const struct vfio_session *session)
{
	const struct plx_vfio_user_header *header = &session->message.header;
	const struct plx_vfio_user_access *access = &session->message.payload.access;

	return header->command == PLX_VFIO_USER_REGION_WRITE && session->has_version &&
	       (access->bytes == sizeof(uint32_t) || access->bytes == sizeof(uint64_t)) &&
	       header->bytes == sizeof(*header) + sizeof(*access) + access->bytes &&
	       access->region == VFIO_REGISTERS_REGION && access->offset % sizeof(uint32_t) == 0 &&
	       access->offset >= PLX_NVME_REG_DOORBELLS &&
	       access->offset <= VFIO_BAR_BYTES - access->bytes;
}

static bool ring_doorbell(struct vfio_session *session)
{
	const union vfio_payload *payload = &session->message.payload;
	uint32_t index = (payload->access.offset - PLX_NVME_REG_DOORBELLS) / sizeof(uint32_t);

	for (uint32_t done = 0, value; done < payload->access.bytes; done += sizeof(value)) {
		memcpy(&value, payload->data + done, sizeof(value));
		vfio_doorbell_write(session, index++, value);
	}
	return answer(session, 0, (struct vfio_reply){ sizeof(payload->access), -1 });
}

static bool poll_socket(struct plx_poller *poller)
{
	struct vfio_session *session = plx_container_of(poller, struct vfio_session, poller);

	for (unsigned count = 0; count < MESSAGES_A_POLL; count++) {
		enum receipt receipt = receive(session);

		if (receipt == RECEIPT_PARTIAL)
			return count;
		if (receipt == RECEIPT_WHOLE && !is_doorbell(session)) {
			hand_to_task(session);
			break;
		}
		if (receipt == RECEIPT_END || !ring_doorbell(session)) {
			plx_nvmf_queue_close(&session->admin_sq.nvmf);
			break;
		}
	}
	return true;
}

void vfio_socket_resume(void *arg)
{
	static const struct plx_poller_ops ops = { "vfio_user_socket", poll_socket };
	struct vfio_session *session = arg;

	if (session->is_ending || session->is_paused || session->is_with_task)
		return;
	/* A message that was held is found whole again, since it has not been cleared. */
	plx_poller_stop(&session->poller);
	plx_poller_start(&session->poller, &ops, session->fd);
}
