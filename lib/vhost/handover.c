/*
 * Controllers and sessions in a takeover. A session changes only by its messages, which are held
 * from the second round on. So the new daemon builds its queues then, and the pause carries little
 * more than each ring's position.
 */
#include "internal.h"

#include <errno.h>
#include <pollux/metrics_handover.h>
#include <sys/stat.h>

/* ---- The plan: listening sockets ---- */

static void carry_coalescing(struct vhost_controller *controller, struct plx_record *record)
{
	plx_record_carry(record, "delay_base_us", controller->coalescing.delay_base_us);
	plx_record_carry(record, "iops_threshold", controller->coalescing.iops_threshold);
}

static int export_plan(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link) {
		struct plx_record *record = plx_record_add(all, controller->public.name);
		struct stat file;

		if (!controller->public.type->can_hand_over)
			return plx_fail(error, -ENOTSUP, "not_supported", NULL,
					"The vhost controller '%s' cannot be handed over.",
					controller->public.name);
		carry_coalescing(controller, record);
		if (!controller->watch)
			continue;
		plx_record_put_fd(record, "listener", controller->listen_fd);
		if (!stat(controller->address.sun_path, &file))
			plx_record_put(record, "inode", file.st_ino);
	}
	return 0;
}

int vhost_inherit_listener(const struct vhost_controller *controller, struct plx_error *error)
{
	struct plx_record *record =
		plx_record_find(plx_handover_inherited("vhost"), controller->public.name);
	uint64_t inode = plx_record_get(record, "inode", UINT64_MAX);
	struct stat file;

	if (inode && (stat(controller->address.sun_path, &file) || file.st_ino != inode))
		return plx_fail(error, -EINVAL, "bad_socket_dir", "-S",
				"The old daemon's socket is not at '%s'. Give the same -S.",
				controller->address.sun_path);
	int fd = plx_record_take_fd(record, "listener");
	return fd >= 0 ? fd
		       : plx_fail(error, -EPROTO, "bad_handover", NULL,
				  "The handover has no socket for '%s'.", controller->public.name);
}

static int import_plan(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link) {
		struct plx_record *record = plx_record_find(all, controller->public.name);

		carry_coalescing(controller, record);
		if (!controller->coalescing.iops_threshold)
			plx_record_reject(record, "iops_threshold");
	}
	return 0;
}

/* ---- Sessions ---- */

static int check_unlocked(struct plx_error *error)
{
	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link) {
		if (controller->is_locked)
			return plx_fail(error, -EBUSY, "busy", NULL,
					"The vhost controller '%s' is waiting for its disk.",
					controller->public.name);
	}
	return 0;
}

static void carry_message(struct vhost_session *session, struct plx_record *record)
{
	struct vhost_user_message *message = &session->message;

	plx_record_carry(record, "received_bytes", session->received_bytes);
	plx_record_carry_bytes(record, "header", &message->header, sizeof(message->header));
	plx_record_carry_bytes(record, "payload", &message->payload, sizeof(message->payload));
	for (unsigned i = 0; !plx_record_is_incoming(record) && i < message->fd_count; i++)
		plx_record_put_fd(plx_record_add(record, "descriptor"), "fd", message->fds[i]);
	if (!plx_record_is_incoming(record))
		return;
	plx_record_for_each(entry, record, "descriptor") {
		if (message->fd_count < VHOST_USER_MAX_FDS)
			message->fds[message->fd_count++] = plx_record_take_fd(entry, "fd");
	}
}

static void carry_session(struct vhost_session *session, struct plx_record *record)
{
	plx_record_carry(record, "id", session->id);
	plx_record_carry(record, "serial", session->serial);
	plx_record_carry_fd(record, "backend", &session->backend_fd);
	plx_record_carry(record, "is_open", session->is_open);
	plx_record_carry(record, "is_ending", session->is_ending);
	plx_record_carry(record, "features", session->public.features);
	plx_record_carry(record, "protocol_features", session->protocol_features);
	plx_record_carry(record, "inflight_queue_count", session->inflight.queue_count);
	plx_record_carry(record, "inflight_queue_size", session->inflight.queue_size);
	carry_message(session, plx_record_nest(record, "message"));
}

static void carry_ring(struct vhost_ring *ring, struct plx_record *record)
{
	plx_record_carry(record, "size", ring->size);
	plx_record_carry(record, "base", ring->base);
	plx_record_carry(record, "descriptors", ring->addresses.desc_user_addr);
	plx_record_carry(record, "available", ring->addresses.avail_user_addr);
	plx_record_carry(record, "used", ring->addresses.used_user_addr);
	plx_record_carry_fd(record, "kick", &ring->kick_fd);
	plx_record_carry_fd(record, "call", &ring->call_fd);
	plx_record_carry_fd(record, "error", &ring->error_fd);
	plx_record_carry(record, "has_addresses", ring->has_addresses);
	plx_record_carry(record, "is_started", ring->is_started);
	plx_record_carry(record, "is_enabled", ring->is_enabled);
	plx_record_carry(record, "has_run", ring->has_run);
}

static void export_session(struct vhost_session *session, struct plx_record *record)
{
	plx_record_put_fd(record, "socket", session->fd);
	carry_session(session, record);
	plx_guest_map_export(session->map, plx_record_nest(record, "memory"));
	plx_guest_window_export(session->log_window, plx_record_nest(record, "log"));
	plx_guest_window_export(session->inflight.window, plx_record_nest(record, "inflight"));
	for (unsigned i = 0; i < session->ring_count; i++) {
		struct plx_record *entry =
			session->rings[i] ? plx_record_add(record, "ring") : NULL;

		if (!entry)
			continue;
		plx_record_put(entry, "index", i);
		carry_ring(session->rings[i], entry);
		plx_record_put(entry, "is_running", session->rings[i]->queue != NULL);
	}
}

static int export_sessions(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link) {
		struct plx_record *record = plx_record_add(all, controller->public.name);

		plx_record_put(record, "next_session_id", controller->next_session_id);
		plx_list_for_each(struct vhost_session, session, &controller->sessions, link)
			export_session(session, plx_record_add(record, "session"));
	}
	return 0;
}

static int import_memory(struct vhost_session *session, struct plx_record *record,
			 struct plx_error *error)
{
	struct vhost_inflight *inflight = &session->inflight;

	if (plx_guest_map_import(NULL, plx_record_nest(record, "memory"), &session->fault,
				 &session->map, error) ||
	    plx_guest_window_import(plx_record_nest(record, "log"), &session->fault,
				    &session->log_window, error) ||
	    plx_guest_window_import(plx_record_nest(record, "inflight"), &session->fault,
				    &inflight->window, error))
		return error->code;
	if (session->log_window)
		session->log =
			(struct plx_guest_log){ plx_guest_window_base(session->log_window),
						plx_guest_window_bytes(session->log_window) };
	if (inflight->window &&
	    plx_guest_window_bytes(inflight->window) <
		    inflight->queue_count * vhost_inflight_ring_bytes(inflight->queue_size))
		return plx_fail(error, -EPROTO, "bad_handover", NULL,
				"The in-flight records are too small for their rings.");
	return 0;
}

static int import_ring(struct vhost_session *session, struct plx_record *record,
		       struct plx_error *error)
{
	unsigned index = plx_record_get(record, "index", UINT16_MAX);
	struct vhost_ring *ring;

	if (vhost_ring_get(session, index, &ring, error))
		return error->code;
	carry_ring(ring, record);
	if (!plx_record_get(record, "is_running", 1))
		return 0;
	if (session->map && !ring->queue && ring->size && ring->size <= VHOST_MAX_RING_SIZE)
		return vhost_ring_build(session, index, error);
	plx_record_reject(record, "is_running");
	return 0;
}

static int import_session(struct vhost_controller *controller, struct plx_record *record,
			  struct plx_error *error)
{
	const struct plx_vhost_type *type = controller->public.type;
	struct vhost_session *session =
		vhost_session_create(controller, plx_record_take_fd(record, "socket"));

	if (!session)
		return plx_fail_no_memory(error);
	carry_session(session, record);
	vhost_next_session_serial = plx_max(vhost_next_session_serial, session->serial + 1UL);
	if (session->is_open && type->open_session)
		type->open_session(&session->public);
	int result = import_memory(session, record, error);
	plx_record_for_each(entry, record, "ring")
		result = result ?: import_ring(session, entry, error);
	return result;
}

static int import_sessions(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link) {
		struct plx_record *record = plx_record_find(all, controller->public.name);
		int result = 0;

		if (!plx_vhost_controller_lock(&controller->public))
			return plx_fail(error, -ENODEV, "changed", NULL, "A controller has gone.");
		plx_record_for_each(entry, record, "session")
			result = result ?: import_session(controller, entry, error);
		plx_record_carry(record, "next_session_id", controller->next_session_id);
		plx_vhost_controller_unlock(&controller->public);
		if (result)
			return plx_fail(error, result, error->reason, NULL, "vhost %s: %s",
					controller->public.name, error->hint);
	}
	return 0;
}

/* ---- The pause ---- */

struct sweep {
	/* Returns false to be named in `found`. */
	bool (*visit)(struct vhost_queue *queue);
	const struct plx_vhost_controller *found;
};

static void sweep_here(void *arg)
{
	struct sweep *sweep = arg;

	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link) {
		plx_list_for_each(struct plx_vhost_queue, queue, &controller->public.queues, link) {
			if (queue->reactor == plx_reactor_current() &&
			    !sweep->visit(vhost_queue_of(queue)))
				sweep->found = &controller->public;
		}
	}
}

/* Visits every running queue on its reactor. */
static const struct plx_vhost_controller *sweep(bool (*visit)(struct vhost_queue *queue))
{
	struct sweep sweep = { visit };

	if (!plx_list_is_empty(&vhost_controllers))
		plx_reactor_call_all(sweep_here, &sweep);
	return sweep.found;
}

static bool pause_queue(struct vhost_queue *queue)
{
	vhost_queue_pause(queue);
	return true;
}

static void quiesce(void)
{
	sweep(pause_queue);
}

static bool is_drained(struct vhost_queue *queue)
{
	return queue->free_count == queue->size;
}

static int check_drained(struct plx_error *error)
{
	const struct plx_vhost_controller *busy = sweep(is_drained);

	if (busy)
		return plx_fail(error, -EBUSY, "busy", NULL,
				"The vhost controller '%s' still has requests.", busy->name);
	return check_unlocked(error);
}

/* Both daemons have the same sessions and running rings by now, in the same order. */
static void carry_positions(struct vhost_session *session, struct plx_record *record)
{
	bool is_incoming = plx_record_is_incoming(record);
	struct plx_record *entry = is_incoming ? plx_record_first(record, "ring") : NULL;

	for (unsigned i = 0; i < session->ring_count; i++) {
		struct vhost_queue *queue = session->rings[i] ? session->rings[i]->queue : NULL;

		if (!queue)
			continue;
		if (!is_incoming)
			entry = plx_record_add(record, "ring");
		else if (!entry)
			plx_record_reject(record, "ring");
		plx_record_carry(entry, "position", queue->next_available);
		/* A ring that had failed stays so. */
		plx_record_carry(entry, "is_healthy", queue->is_paused);
		entry = is_incoming ? plx_record_next(entry) : NULL;
	}
	if (session->is_open && vhost_type_of(session)->carry_session)
		vhost_type_of(session)->carry_session(&session->public,
						      plx_record_nest(record, "device"));
}

static int export_state(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link) {
		struct plx_record *record = plx_record_add(all, controller->public.name);
		struct plx_meter total = controller->retired;

		plx_list_for_each(struct plx_vhost_queue, queue, &controller->public.queues, link)
			plx_meter_add(&total, &queue->meter);
		plx_meter_carry(&total, record);
		plx_list_for_each(struct vhost_session, session, &controller->sessions, link) {
			if (session->has_lost_memory)
				return plx_fail(error, -EAGAIN, "changed", NULL,
						"A VM on '%s' has just lost its memory. Try again.",
						controller->public.name);
			carry_positions(session, plx_record_add(record, "session"));
		}
	}
	return 0;
}

static int import_state(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct vhost_controller, controller, &vhost_controllers, link) {
		struct plx_record *record = plx_record_nest(all, controller->public.name);
		struct plx_record *entry = plx_record_first(record, "session");

		plx_meter_carry(&controller->retired, record);
		plx_list_for_each(struct vhost_session, session, &controller->sessions, link) {
			if (entry)
				carry_positions(session, entry);
			else
				plx_record_reject(record, "session");
			entry = plx_record_next(entry);
		}
	}
	return 0;
}

static bool resume_queue(struct vhost_queue *queue)
{
	const struct vhost_session *session =
		plx_container_of(queue->public.session, struct vhost_session, public);
	int kick_fd = session->rings[queue->public.index]->kick_fd;

	/* Drained, a queue has nothing but its position, so a new one just starts from there. */
	if (queue->is_paused && plx_handover_is_incoming())
		vhost_queue_start(queue, kick_fd, queue->next_available, false);
	else
		vhost_queue_resume(queue, kick_fd);
	queue->is_paused = false;
	return true;
}

static void resume(void)
{
	sweep(resume_queue);
}

PLX_HANDOVER(vhost, .version = 1, .layer = PLX_HANDOVER_FRONT_END,
	     .plan = { NULL, check_unlocked, export_plan, import_plan },
	     .sessions = { NULL, check_unlocked, export_sessions, import_sessions },
	     .state = { quiesce, check_drained, export_state, import_state }, .resume = resume);
