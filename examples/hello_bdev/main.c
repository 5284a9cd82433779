/*
 * Writes a greeting to the first block of a bdev, and reads it back.
 *
 *     build/examples/hello_bdev -c examples/hello_bdev/bdev.json -b Malloc0
 */
#include <pollux/app.h>
#include <pollux/bdev.h>

#include <errno.h>
#include <stdio.h>
#include <string.h>

struct hello {
	struct plx_bdev_channel *channel;
	struct plx_bdev_io io;
	struct iovec block;
	enum plx_io_status status;
	struct plx_event finished;
};

static const char *bdev_name;

/* ---- On a reactor: nothing here may block ---- */

/* Runs after each I/O, whether that ended inside plx_bdev_submit() or later. */
static void carry_on(struct plx_bdev_io *io, enum plx_io_status status)
{
	struct hello *hello = plx_container_of(io, struct hello, io);

	if (status == PLX_IO_OK && io->type == PLX_IO_WRITE) {
		memset(hello->block.iov_base, 0, hello->block.iov_len);
		io->type = PLX_IO_READ;
		io->flags = 0;
		status = plx_bdev_submit(hello->channel, io);
	}
	if (status != PLX_IO_PENDING) {
		hello->status = status;
		plx_event_set(&hello->finished);
	}
}

static void begin(void *arg)
{
	struct hello *hello = arg;

	snprintf(hello->block.iov_base, hello->block.iov_len, "Hello, %s!", bdev_name);
	hello->io = (struct plx_bdev_io){ .type = PLX_IO_WRITE,
					  .flags = PLX_IO_FUA,
					  .iov = &hello->block,
					  .iov_count = 1,
					  .num_blocks = 1,
					  .done = carry_on };
	carry_on(&hello->io, plx_bdev_submit(hello->channel, &hello->io));
}

/* ---- In a control task: straight-line code that may wait ---- */

static int greet(struct plx_bdev_handle *handle, struct plx_error *error)
{
	size_t bytes = plx_bdev_info(handle)->block_size;
	struct hello hello = { .block = { plx_dma_zalloc(bytes, PLX_PAGE_BYTES, PLX_NUMA_ANY),
					  bytes } };
	struct plx_reactor *reactor = plx_reactor_at(0);

	if (!hello.block.iov_base)
		return plx_fail_no_memory(error);
	int result = plx_bdev_channel_open(handle, reactor, &hello.channel, error);
	if (!result) {
		plx_reactor_call(reactor, begin, &hello);
		plx_event_wait(&hello.finished, PLX_WAIT_FOREVER);
		plx_bdev_channel_close(hello.channel);
		if (hello.status == PLX_IO_OK)
			printf("Read back: %.*s\n", (int)bytes, (const char *)hello.block.iov_base);
		else
			result =
				plx_fail(error, -EIO, "io_failed", NULL, "The I/O ended with '%s'.",
					 plx_io_status_name(hello.status));
	}
	plx_dma_free(hello.block.iov_base);
	return result;
}

static int run(struct plx_error *error)
{
	const struct plx_bdev_user user = { .name = "hello_bdev", .access = PLX_BDEV_EXCLUSIVE };
	struct plx_bdev_handle *handle;

	if (!bdev_name)
		return plx_fail(error, -EINVAL, "missing_parameter", "bdev",
				"Name a bdev with -b.");
	int result = plx_bdev_open(bdev_name, &user, &handle, error);
	if (!result) {
		result = greet(handle, error);
		plx_bdev_close(handle);
	}
	return result;
}

static int set_bdev_name(const char *value, struct plx_error *error)
{
	bdev_name = value;
	return 0;
}

int main(int argc, char **argv)
{
	static const struct plx_app_flag flags[] = {
		{ 'b', "bdev", "NAME", "the bdev whose first block is overwritten", set_bdev_name },
		{ 0 },
	};
	struct plx_app_options options = { .name = "hello_bdev",
					   .summary = "Writes a block and reads it back.",
					   .flags = flags,
					   .no_core_locks = true,
					   .no_rpc_server = true };
	struct plx_error error = { 0 };

	plx_app_parse(&options, argc, argv);
	int result = plx_app_start(&options, &error);
	if (!result) {
		plx_control_lock();
		result = run(&error);
		plx_control_unlock();
		plx_app_stop();
	}
	if (result)
		plx_app_report(&error);
	return result != 0;
}
