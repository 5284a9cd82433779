#include "bdev_rig.h"

#include "../unit/unit_reactors.h"

#include <stdarg.h>
#include <string.h>

static void require(bool is_so, const char *what)
{
	if (is_so)
		return;
	fprintf(stderr, "%s\n", what);
	abort();
}

void rig_start(void)
{
	struct plx_error error = { 0 };

	unit_start_reactors(2);
	require(!plx_components_init(&error), error.hint);
}

static PLX_PRINTF(3, 0) json_t *call(const char *method, struct plx_error *error,
				     const char *format, va_list args)
{
	char text[1024];

	vsnprintf(text, sizeof(text), format, args);
	for (char *quote; (quote = strchr(text, '\''));)
		*quote = '"';
	json_t *params = json_loads(text, 0, NULL);
	require(params, text);
	json_t *result = plx_rpc_call(method, params, error);
	json_decref(params);
	return result;
}

json_t *rig_call(const char *method, const char *format, ...)
{
	static json_t *result;
	struct plx_error error = { 0 };
	va_list args;

	json_decref(result);
	va_start(args, format);
	result = call(method, &error, format, args);
	va_end(args);
	require(result, error.hint);
	return result;
}

int rig_try(const char *method, const char *format, ...)
{
	struct plx_error error = { 0 };
	va_list args;

	va_start(args, format);
	json_decref(call(method, &error, format, args));
	va_end(args);
	return error.code;
}

static uint64_t number_in_first(json_t *list, const char *key)
{
	json_t *number = json_object_get(json_array_get(list, 0), key);

	require(json_is_integer(number), key);
	return json_integer_value(number);
}

uint64_t rig_stat(const char *name, const char *key)
{
	return number_in_first(
		json_object_get(rig_call("bdev_get_iostat", "{'name':'%s'}", name), "bdevs"), key);
}

uint64_t rig_buffer_bytes(void)
{
	return number_in_first(rig_call("iobuf_get_stats", "{}"), "in_use_bytes");
}

/* ---- The driver ---- */

static bool segments_are_allowed(const struct plx_bdev_limits *limits, const struct plx_bdev_io *io)
{
	for (uint32_t i = 0; i < io->iov_count; i++) {
		uintptr_t begin = (uintptr_t)io->iov[i].iov_base, end = begin + io->iov[i].iov_len;

		if (limits->alignment && (begin == end || (begin | end) % limits->alignment))
			return false;
		if (limits->needs_page_list && ((i && begin % PLX_PAGE_BYTES) ||
						(i + 1 < io->iov_count && end % PLX_PAGE_BYTES)))
			return false;
	}
	return !limits->max_segments || io->iov_count <= limits->max_segments;
}

static bool is_allowed(const struct plx_bdev *bdev, const struct plx_bdev_io *io)
{
	const struct plx_bdev_limits *limits = &bdev->limits;
	uint64_t last = io->offset_blocks + io->num_blocks - 1, bytes = io->num_blocks * RIG_BLOCK;

	if (!(limits->types & PLX_IO_BIT(io->type)))
		return false;
	if (io->type == PLX_IO_FLUSH)
		return true;
	if (!io->num_blocks || last >= bdev->info.num_blocks)
		return false;
	if (io->type == PLX_IO_UNMAP)
		return !limits->max_unmap_blocks || io->num_blocks <= limits->max_unmap_blocks;
	if (io->type == PLX_IO_WRITE_ZEROES)
		return !limits->max_zeroes_blocks || io->num_blocks <= limits->max_zeroes_blocks;
	if (limits->boundary_blocks &&
	    io->offset_blocks / limits->boundary_blocks != last / limits->boundary_blocks)
		return false;
	return (!limits->max_bytes || bytes <= limits->max_bytes) &&
	       plx_iov_bytes(io->iov, io->iov_count) == bytes && segments_are_allowed(limits, io);
}

static enum plx_io_status compare(const struct plx_bdev_io *io, const uint8_t *data, size_t bytes)
{
	uint8_t *given = malloc(bytes);

	plx_iov_gather(given, io->iov, io->iov_count, 0, bytes);
	bool differs = memcmp(given, data, bytes) != 0;
	free(given);
	return differs ? PLX_IO_MISCOMPARE : PLX_IO_OK;
}

static enum plx_io_status perform(struct mock *mock, struct plx_bdev_io *io)
{
	if (io->type == PLX_IO_FLUSH) {
		mock->has_unflushed_data = false;
		return PLX_IO_OK;
	}
	uint8_t *data = mock->data + io->offset_blocks * RIG_BLOCK;
	size_t bytes = io->num_blocks * RIG_BLOCK;

	if (mock->bad_block && mock->bad_block - io->offset_blocks < io->num_blocks) {
		io->nvme_status = 0x281;
		return PLX_IO_NVME_ERROR;
	}
	if (io->type == PLX_IO_COMPARE)
		return compare(io, data, bytes);
	if (io->type == PLX_IO_READ) {
		plx_iov_scatter(io->iov, io->iov_count, 0, data, bytes);
		return PLX_IO_OK;
	}
	if (io->type == PLX_IO_WRITE)
		plx_iov_gather(data, io->iov, io->iov_count, 0, bytes);
	else
		memset(data, 0, bytes);
	if (!(io->flags & PLX_IO_FUA && mock->bdev.limits.fua_types & PLX_IO_BIT(io->type)))
		mock->has_unflushed_data = true;
	return PLX_IO_OK;
}

/* The newest first, so that pieces end out of order. */
static void complete_held(struct plx_timer *timer)
{
	struct mock *mock = plx_container_of(timer, struct mock, timer);

	while (mock->held_count) {
		struct plx_bdev_io *io = mock->held[--mock->held_count];

		plx_bdev_complete(io, perform(mock, io));
	}
}

/* The layer's buffers begin on a page, so whatever does not is surely not one of them. */
static bool may_bounce(const struct plx_bdev_io *io)
{
	return PLX_IO_READ_WRITE & PLX_IO_BIT(io->type) &&
	       (uintptr_t)io->iov[0].iov_base % PLX_PAGE_BYTES;
}

static enum plx_io_status mock_submit(void *context, struct plx_bdev_io *io)
{
	struct mock *mock = plx_container_of(context, struct mock, bdev);
	unsigned dice = 0;

	if (!is_allowed(&mock->bdev, io)) {
		mock->violations++;
		return PLX_IO_FAILED;
	}
	if (mock->held_count == (mock->depth ? mock->depth : PLX_COUNT_OF(mock->held)))
		return PLX_IO_FULL;
	memset(io->scratch, 0xa5, sizeof(io->scratch));
	if (mock->chaos_seed) {
		mock->chaos_seed = mock->chaos_seed * 6364136223846793005 | 1;
		dice = mock->chaos_seed >> 61;
	}
	if (dice == 1 && may_bounce(io))
		return PLX_IO_BOUNCE;
	mock->submits[io->type]++;
	if (!mock->holds && dice < 4)
		return perform(mock, io);
	mock->held[mock->held_count++] = io;
	if (!mock->holds)
		plx_timer_start(&mock->timer, 0);
	return PLX_IO_PENDING;
}

static void release(void *arg)
{
	struct mock *mock = arg;

	mock->holds = false;
	plx_timer_stop(&mock->timer);
	complete_held(&mock->timer);
}

void mock_release(struct mock *mock)
{
	plx_reactor_call(plx_reactor_at(0), release, mock);
}

static int mock_reset(struct plx_bdev *bdev, struct plx_error *error)
{
	plx_container_of(bdev, struct mock, bdev)->resets++;
	return 0;
}

static void mock_destroy(struct plx_bdev *bdev)
{
	struct mock *mock = plx_container_of(bdev, struct mock, bdev);

	mock_release(mock);
	free(mock->data);
	mock->is_destroyed = true;
}

static const struct plx_bdev_ops mock_ops = { .submit = mock_submit,
					      .reset = mock_reset,
					      .destroy = mock_destroy };

void mock_create(struct mock *mock, const char *name, uint64_t num_blocks,
		 struct plx_bdev_limits limits)
{
	struct plx_error error = { 0 };

	*mock = (struct mock){
		.bdev = { .info = { .name = name,
				    .product_name = "Mock",
				    .num_blocks = num_blocks,
				    .block_size = RIG_BLOCK,
				    .has_write_cache = true },
			  .limits = limits,
			  .ops = &mock_ops,
			  .skips_examine = true },
		.data = calloc(num_blocks, RIG_BLOCK),
		.timer.fire = complete_held,
	};
	require(!plx_bdev_register(&mock->bdev, &error), error.hint);
}

void mock_delete(struct mock *mock)
{
	require(!plx_bdev_delete(mock->bdev.info.name, &mock_ops, NULL), "the mock did not go");
	require(!mock->violations, "the driver was given what its limits exclude");
}

/* ---- The user ---- */

static void count_event(void *arg, enum plx_bdev_event event)
{
	((struct user *)arg)->events[event]++;
}

void user_open(struct user *user, const char *name, unsigned reactor_index)
{
	struct plx_bdev_user who = { "a test", PLX_BDEV_WRITE, count_event, user };
	struct plx_error error = { 0 };

	*user = (struct user){ .reactor = plx_reactor_at(reactor_index) };
	require(!plx_bdev_open(name, &who, &user->handle, &error) &&
			!plx_bdev_channel_open(user->handle, user->reactor, &user->channel, &error),
		error.hint);
}

void user_close(struct user *user)
{
	plx_bdev_channel_close(user->channel);
	plx_bdev_close(user->handle);
}

struct submission {
	struct user *user;
	struct request *request;
	enum plx_io_status answer;
};

static __thread bool is_in_submit;

static void request_done(struct plx_bdev_io *io, enum plx_io_status status)
{
	struct request *request = plx_container_of(io, struct request, io);

	require(!is_in_submit, "done was called from inside submit");
	require(!request->done_count++, "an I/O completed twice");
	request->status = status;
}

static void submit_on_reactor(void *arg)
{
	struct submission *submission = arg;

	is_in_submit = true;
	submission->answer = plx_bdev_submit(submission->user->channel, &submission->request->io);
	submission->request->status = submission->answer;
	is_in_submit = false;
}

enum plx_io_status user_submit(struct user *user, struct request *request)
{
	struct submission submission = { user, request };

	request->io.done = request_done;
	request->done_count = 0;
	plx_reactor_call(user->reactor, submit_on_reactor, &submission);
	return submission.answer;
}

enum plx_io_status user_start(struct user *user, struct request *request, enum plx_io_type type,
			      uint64_t offset_blocks, uint64_t num_blocks, void *buffer)
{
	request->iov =
		(struct iovec){ buffer, num_blocks * plx_bdev_info(user->handle)->block_size };
	request->io = (struct plx_bdev_io){ .type = type,
					    .iov = &request->iov,
					    .iov_count = 1,
					    .offset_blocks = offset_blocks,
					    .num_blocks = num_blocks };
	return user_submit(user, request);
}

static bool has_ended(void *request)
{
	return ((struct request *)request)->status != PLX_IO_PENDING;
}

enum plx_io_status request_wait(struct request *request)
{
	require(!plx_task_wait_until(has_ended, request, RIG_DEADLINE_MS), "an I/O never ended");
	return request->status;
}

enum plx_io_status user_do(struct user *user, enum plx_io_type type, uint64_t offset_blocks,
			   uint64_t num_blocks, void *buffer)
{
	struct request request;

	user_start(user, &request, type, offset_blocks, num_blocks, buffer);
	return request_wait(&request);
}
