/* One client's socket: bytes in, replies out. A task, the reader, serves its requests in order. */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pollux/handover_daemon.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
	READ_BYTES = 16384,
	/* A client that leaves this much unread is not served until it catches up. */
	MAX_UNSENT_BYTES = 32 << 20,
	STOP_GRACE_MS = 3000,
};

struct buffer {
	char *data;
	size_t start, end, capacity;
};

struct rpc_connection {
	struct plx_list link; /* while the socket is open */
	struct plx_task reader;
	struct plx_watch *watch; /* NULL once replies cannot be delivered */
	int fd;
	struct buffer input, output;
	struct rpc_scanner scanner;
	unsigned holders, left_in_a_row;
	bool is_reading, has_spoken, input_has_ended;
};

static struct plx_list connections = PLX_LIST_INIT(connections);
static unsigned open_count, holder_count;
static bool is_stopping, is_paused;
static void (*answer_takeover)(int fd);

static size_t buffer_bytes(const struct buffer *buffer)
{
	return buffer->end - buffer->start;
}

static void buffer_clear(struct buffer *buffer)
{
	free(buffer->data);
	*buffer = (struct buffer){ 0 };
}

static bool buffer_reserve(struct buffer *buffer, size_t room)
{
	size_t bytes = buffer_bytes(buffer);

	if (buffer->capacity - buffer->end >= room)
		return true;
	struct buffer larger = { .end = bytes, .capacity = 2 * bytes + plx_max(room, READ_BYTES) };
	larger.data = malloc(larger.capacity);
	if (!larger.data)
		return false;
	if (bytes)
		memcpy(larger.data, buffer->data + buffer->start, bytes);
	free(buffer->data);
	*buffer = larger;
	return true;
}

static int buffer_append(const char *text, size_t bytes, void *arg)
{
	struct buffer *buffer = arg;

	if (!buffer_reserve(buffer, bytes))
		return -1;
	memcpy(buffer->data + buffer->end, text, bytes);
	buffer->end += bytes;
	return 0;
}

/* What the client sent before it went is still served. */
static void give_up_replies(struct rpc_connection *connection)
{
	plx_watch_stop(connection->watch);
	connection->watch = NULL;
	buffer_clear(&connection->output);
}

static void flush(struct rpc_connection *connection)
{
	struct buffer *output = &connection->output;

	while (buffer_bytes(output)) {
		ssize_t sent = send(connection->fd, output->data + output->start,
				    buffer_bytes(output), MSG_NOSIGNAL);

		if (sent < 0) {
			if (errno != EAGAIN)
				give_up_replies(connection);
			return;
		}
		output->start += (size_t)sent;
	}
	buffer_clear(output);
}

static bool wants_input(const struct rpc_connection *connection)
{
	return !connection->input_has_ended && !is_paused &&
	       buffer_bytes(&connection->output) < MAX_UNSENT_BYTES;
}

static void start_reader(struct rpc_connection *connection)
{
	if (connection->is_reading || !wants_input(connection))
		return;
	connection->is_reading = true;
	rpc_connection_hold(connection);
	plx_task_start(&connection->reader);
}

static void close_socket(struct rpc_connection *connection)
{
	give_up_replies(connection);
	close(connection->fd);
	connection->fd = -1;
	plx_list_remove(&connection->link);
	open_count--;
	rpc_server_connection_closed();
}

/* Follows every change: sets what to watch for, or ends the connection, which may free it. */
static void settle(struct rpc_connection *connection)
{
	bool has_output = buffer_bytes(&connection->output);
	bool owes_replies = connection->watch && (connection->holders || has_output);

	if (!connection->watch)
		start_reader(connection);
	if (connection->input_has_ended && !owes_replies && connection->fd >= 0)
		close_socket(connection);
	if (connection->watch) {
		bool awaits_input = !connection->is_reading && wants_input(connection);

		plx_watch_set_events(connection->watch,
				     (awaits_input ? EPOLLIN : 0) | (has_output ? EPOLLOUT : 0));
	} else if (connection->fd < 0 && !connection->holders) {
		buffer_clear(&connection->input);
		free(connection);
	}
}

void rpc_connection_hold(struct rpc_connection *connection)
{
	connection->holders++;
	holder_count++;
}

void rpc_connection_release(struct rpc_connection *connection)
{
	connection->holders--;
	holder_count--;
	settle(connection);
}

void rpc_connection_send(struct rpc_connection *connection, json_t *reply)
{
	struct buffer *output = &connection->output;

	if (connection->watch && (json_dump_callback(reply, buffer_append, output, JSON_COMPACT) ||
				  buffer_append("\n", 1, output))) {
		plx_log_error("Closing an RPC connection: there is no memory for its reply");
		connection->input_has_ended = true;
		give_up_replies(connection);
	}
	json_decref(reply);
	flush(connection);
}

/* After bad JSON there is no telling where the next request begins. */
static void end_with_error(struct rpc_connection *connection, const struct plx_error *error)
{
	connection->input_has_ended = true;
	rpc_connection_send(connection, rpc_make_reply(NULL, NULL, error));
}

/* Returns true if it took a request. */
static bool serve_next(struct rpc_connection *connection)
{
	struct buffer *input = &connection->input;
	struct plx_error error;

	while (!connection->scanner.scanned_bytes && buffer_bytes(input) &&
	       memchr(" \t\r\n", input->data[input->start], 4))
		input->start++;
	if (!buffer_bytes(input))
		return false;
	char *text = input->data + input->start;
	int found = rpc_scan(&connection->scanner, text, buffer_bytes(input), &error);
	if (!found)
		return false;
	size_t bytes = connection->scanner.scanned_bytes;
	json_t *request = found > 0 ? rpc_parse(text, bytes, &error) : NULL;
	input->start += bytes;
	connection->scanner = (struct rpc_scanner){ 0 };
	if (request)
		rpc_request_serve(connection, request, &connection->left_in_a_row);
	else
		end_with_error(connection, &error);
	json_decref(request);
	return true;
}

/* Returns false until it is known to speak JSON. It peeks: a hello comes with a descriptor. */
static bool screen(struct rpc_connection *connection)
{
	char start[PLX_HANDOVER_MAGIC_BYTES];
	ssize_t got = recv(connection->fd, start, sizeof(start), MSG_PEEK);

	if (got < 0 && errno == EAGAIN && connection->watch)
		return false;
	connection->has_spoken = true;
	if (got != sizeof(start) || memcmp(start, PLX_HANDOVER_MAGIC, sizeof(start)) != 0)
		return true;
	int fd = fcntl(connection->fd, F_DUPFD_CLOEXEC, 0);
	if (fd >= 0)
		answer_takeover(fd);
	connection->input_has_ended = true;
	return false;
}

/* Returns true if more arrived. */
static bool receive(struct rpc_connection *connection)
{
	struct buffer *input = &connection->input;
	struct plx_error error;

	if (answer_takeover && !connection->has_spoken && !screen(connection))
		return false;
	if (!buffer_reserve(input, READ_BYTES / 2)) {
		plx_fail_no_memory(&error);
		end_with_error(connection, &error);
		return false;
	}
	ssize_t got =
		recv(connection->fd, input->data + input->end, input->capacity - input->end, 0);
	if (got > 0) {
		input->end += (size_t)got;
		plx_task_yield();
		return true;
	}
	if (got < 0 && errno == EAGAIN && connection->watch)
		return false;
	connection->input_has_ended = true;
	if (buffer_bytes(input)) {
		plx_error_set(&error, PLX_RPC_PARSE_ERROR, "bad_json", NULL,
			      "The connection ended in the middle of a request.");
		end_with_error(connection, &error);
	}
	return false;
}

static void read_requests(struct plx_task *task)
{
	struct rpc_connection *connection = plx_container_of(task, struct rpc_connection, reader);

	while (wants_input(connection) && (serve_next(connection) || receive(connection)))
		;
	if (!buffer_bytes(&connection->input))
		buffer_clear(&connection->input);
	connection->is_reading = false;
	rpc_connection_release(connection);
}

static void on_ready(void *arg)
{
	struct rpc_connection *connection = arg;

	flush(connection);
	/* With no events asked for, only a hang-up or an error is reported; a half-close is not. */
	if (poll(&(struct pollfd){ .fd = connection->fd }, 1, 0) > 0)
		give_up_replies(connection);
	start_reader(connection);
	settle(connection);
}

/* Takes `fd`. Returns NULL with errno set. */
static struct rpc_connection *create(int fd)
{
	struct rpc_connection *connection = calloc(1, sizeof(*connection));

	if (connection)
		connection->watch = plx_watch_start_gated(fd, 0, on_ready, connection);
	if (!connection || !connection->watch) {
		free(connection);
		close(fd);
		return NULL;
	}
	connection->fd = fd;
	connection->reader.run = read_requests;
	plx_list_append(&connections, &connection->link);
	open_count++;
	return connection;
}

void rpc_connection_open(int fd)
{
	struct rpc_connection *connection = create(fd);

	if (connection)
		start_reader(connection);
	else
		plx_log_limited(PLX_LOG_ERROR, "Cannot take an RPC connection: %s",
				strerror(errno));
}

unsigned rpc_connections_count(void)
{
	return open_count;
}

bool rpc_connections_are_stopping(void)
{
	return is_stopping;
}

static bool all_have_ended(void *arg)
{
	return !open_count && !holder_count;
}

void rpc_connections_stop(void)
{
	is_stopping = true;
	plx_list_for_each_safe(struct rpc_connection, connection, &connections, link) {
		connection->input_has_ended = true;
		settle(connection);
	}
	if (plx_task_wait_until(all_have_ended, NULL, STOP_GRACE_MS) && holder_count)
		plx_log_warning("Shutting down with an RPC call still running");
	plx_list_for_each_safe(struct rpc_connection, connection, &connections, link) {
		give_up_replies(connection);
		settle(connection);
	}
}

/* ---- A takeover ---- */

void plx_rpc_server_on_takeover(void (*answer)(int fd))
{
	answer_takeover = answer;
}

void rpc_connections_pause(void)
{
	is_paused = true;
}

bool rpc_connections_are_idle(void)
{
	return !holder_count;
}

void plx_rpc_server_resume(void)
{
	is_paused = false;
	plx_list_for_each_safe(struct rpc_connection, connection, &connections, link) {
		start_reader(connection);
		settle(connection);
	}
}

static bool carry_buffer(struct buffer *buffer, struct plx_record *record, const char *key)
{
	size_t bytes = buffer_bytes(buffer);

	if (bytes)
		plx_record_put_bytes(record, key, buffer->data + buffer->start, bytes);
	if (!plx_record_is_incoming(record))
		return true;
	const char *text = plx_record_get_bytes(record, key, &bytes);
	return !bytes || !buffer_append(text, bytes, buffer);
}

static bool carry(struct rpc_connection *connection, struct plx_record *record)
{
	plx_record_carry(record, "has_spoken", connection->has_spoken);
	plx_record_carry(record, "input_has_ended", connection->input_has_ended);
	return carry_buffer(&connection->input, record, "input") &&
	       carry_buffer(&connection->output, record, "output");
}

void rpc_connections_export(struct plx_record *record)
{
	plx_list_for_each(struct rpc_connection, connection, &connections, link) {
		struct plx_record *client = plx_record_add(record, "client");

		plx_record_put_fd(client, "socket", connection->fd);
		carry(connection, client);
	}
}

bool rpc_connection_import(struct plx_record *record)
{
	struct rpc_connection *connection = create(plx_record_take_fd(record, "socket"));

	return connection && carry(connection, record);
}
