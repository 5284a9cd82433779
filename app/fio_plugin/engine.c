/* fio's engine. A job's thread borrows a reactor, so that its I/O never changes core. */
#include <config-host.h>

#include <fio.h>
#include <optgroup.h>
#include <verify.h>

#include "plugin.h"

#include <pollux/bdev.h>
#include <pollux/reactor_borrow.h>

/* Absent from the programs that fio starts, which inherit a preloaded plugin. */
#pragma weak register_ioengine
#pragma weak thread_number

enum { LONGEST_TURN_US = 200 };

struct disk {
	struct plx_bdev_handle *handle;
	struct plx_bdev_channel *channel;
	uint32_t block_size;
};

struct job {
	struct plx_reactor *reactor;

	/* The reactor's, whichever thread runs it. */
	struct plx_list finished;
	unsigned in_flight;
	struct plx_timer timeout;
	uint64_t next_turn_ticks;

	struct io_u **events;
	unsigned disk_count;
	struct disk disks[];
};

struct request {
	struct plx_bdev_io io;
	struct iovec iov;
	struct job *job;
	struct io_u *unit;
	struct plx_list link;
};

static int report(struct thread_data *td, const struct plx_error *error)
{
	log_err("spdk_bdev: %s\n", error->hint);
	td_verror(td, error->code < -1 && error->code > -4096 ? -error->code : EINVAL, "spdk_bdev");
	return 1;
}

/* ---- I/O ---- */

static int errno_of(enum plx_io_status status)
{
	switch (status) {
	case PLX_IO_OK:
		return 0;
	case PLX_IO_OUT_OF_RANGE:
		return ERANGE;
	case PLX_IO_UNSUPPORTED:
		return EOPNOTSUPP;
	case PLX_IO_READ_ONLY:
		return EROFS;
	case PLX_IO_NO_SPACE:
		return ENOSPC;
	case PLX_IO_GONE:
		return ENODEV;
	default:
		return EIO;
	}
}

static void request_done(struct plx_bdev_io *io, enum plx_io_status status)
{
	struct request *request = plx_container_of(io, struct request, io);

	request->unit->error = errno_of(status);
	request->job->in_flight--;
	plx_list_append(&request->job->finished, &request->link);
}

/* Returns 0 or an errno. */
static int describe(struct thread_data *td, struct request *request, const struct disk *disk)
{
	const struct io_u *unit = request->unit;
	struct plx_bdev_io *io = &request->io;

	io->flags = 0;
	if (ddir_sync(unit->ddir)) {
		io->type = PLX_IO_FLUSH;
		io->offset_blocks = io->num_blocks = 0;
		return 0;
	}
	if (!ddir_rw(unit->ddir) || unit->offset % disk->block_size ||
	    unit->xfer_buflen % disk->block_size)
		return EINVAL;
	io->offset_blocks = unit->offset / disk->block_size;
	io->num_blocks = unit->xfer_buflen / disk->block_size;
	request->iov = (struct iovec){ unit->xfer_buf, unit->xfer_buflen };
	if (unit->ddir == DDIR_READ) {
		io->type = PLX_IO_READ;
		/* A null disk must not seem to return what was written from the same buffer. */
		io->flags = td->o.verify == VERIFY_NONE ? PLX_IO_OWN_BUFFER : 0;
	} else if (unit->ddir == DDIR_WRITE) {
		io->type = PLX_IO_WRITE;
		io->flags = td->o.sync_io ? PLX_IO_FUA : 0;
	} else {
		io->type = PLX_IO_UNMAP;
	}
	return 0;
}

/* Doorbells and sends wait for the next pass, which fio causes when it has no more to queue. */
static enum fio_q_status queue(struct thread_data *td, struct io_u *unit)
{
	struct request *request = unit->engine_data;
	const struct disk *disk = FILE_ENG_DATA(unit->file);

	fio_ro_check(td, unit);
	unit->error = describe(td, request, disk);
	if (unit->error)
		return FIO_Q_COMPLETED;
	plx_reactor_enter(request->job->reactor);
	enum plx_io_status status = plx_bdev_submit(disk->channel, &request->io);
	/* Even one that has ended is reaped like the others, so that fio's depth means the same. */
	request->job->in_flight++;
	if (status != PLX_IO_PENDING)
		request_done(&request->io, status);
	plx_reactor_leave();
	return FIO_Q_QUEUED;
}

static unsigned collect(struct job *job, unsigned count, unsigned most)
{
	for (struct request *request;
	     count < most && (request = plx_list_pop(&job->finished, struct request, link));)
		job->events[count++] = request->unit;
	return count;
}

static int get_events(struct thread_data *td, unsigned least, unsigned most,
		      const struct timespec *patience)
{
	struct job *job = td->io_ops_data;

	plx_reactor_enter(job->reactor);
	unsigned count = collect(job, 0, most);
	/* A job that never has to wait still owes its reactor a pass now and then. */
	if (!count || plx_now() > job->next_turn_ticks) {
		plx_reactor_turn(false);
		job->next_turn_ticks = plx_now() + plx_ticks_from_us(LONGEST_TURN_US);
		count = collect(job, count, most);
	}
	if (count < least && patience)
		plx_timer_start(&job->timeout,
				(uint64_t)patience->tv_sec * 1000000 + patience->tv_nsec / 1000);
	while (count < least && job->in_flight && (!patience || job->timeout.is_pending)) {
		plx_reactor_turn(true);
		count = collect(job, count, most);
	}
	plx_timer_stop(&job->timeout);
	plx_reactor_leave();
	return (int)count;
}

static struct io_u *get_event(struct thread_data *td, int index)
{
	return ((struct job *)td->io_ops_data)->events[index];
}

static void time_out(struct plx_timer *timer)
{
}

/* A job that fails may leave I/O behind, which still owns its request and buffer. */
static void drain(struct job *job)
{
	plx_reactor_enter(job->reactor);
	while (job->in_flight)
		plx_reactor_turn(true);
	plx_list_init(&job->finished);
	plx_reactor_leave();
}

/* ---- Memory ---- */

static int allocate_buffers(struct thread_data *td, size_t bytes)
{
	td->orig_buffer = plx_dma_alloc(plx_max(bytes, 1), PLX_PAGE_BYTES, PLX_NUMA_ANY);
	if (!td->orig_buffer)
		log_err("spdk_bdev: There is no room for %zu bytes of buffers. Raise spdk_mem.\n",
			bytes);
	return !td->orig_buffer;
}

static void free_buffers(struct thread_data *td)
{
	if (td->io_ops_data)
		drain(td->io_ops_data);
	if (td->orig_buffer)
		plx_dma_free(td->orig_buffer);
}

static int make_request(struct thread_data *td, struct io_u *unit)
{
	struct request *request = malloc(sizeof(*request));

	if (!request)
		return 1;
	*request = (struct request){
		.io = { .iov = &request->iov, .iov_count = 1, .done = request_done },
		.job = td->io_ops_data,
		.unit = unit,
	};
	unit->engine_data = request;
	return 0;
}

static void free_request(struct thread_data *td, struct io_u *unit)
{
	drain(td->io_ops_data);
	free(unit->engine_data);
	unit->engine_data = NULL;
}

/* ---- Jobs and their files ---- */

static int start(struct thread_data *td, struct plx_error *error)
{
	if (!td->o.use_thread)
		return plx_fail(error, -EINVAL, "bad_value", NULL, "The job needs thread=1.");
	return plugin_start(td->eo, thread_number, error);
}

/* With the control lock. Sets the file's size too. */
static int open_bdev(struct thread_data *td, struct fio_file *file, struct plx_bdev_handle **handle,
		     struct plx_error *error)
{
	bool writes = (td_write(td) || td_trim(td) || td->o.read_iolog_file) && !td->o.verify_only;
	const struct plx_bdev_user user = { "fio", writes ? PLX_BDEV_WRITE : PLX_BDEV_READ };
	int result = plx_bdev_open(file->file_name, &user, handle, error);

	if (result)
		return result;
	const struct plx_bdev_info *info = plx_bdev_info(*handle);
	file->real_file_size = info->num_blocks * info->block_size;
	file->filetype = FIO_TYPE_BLOCK;
	fio_file_set_size_known(file);
	for (int direction = 0; direction < DDIR_RWDIR_CNT; direction++) {
		if (td->o.td_ddir & 1 << direction && td->o.min_bs[direction] % info->block_size)
			return plx_fail(error, -EINVAL, "bad_value", NULL,
					"bs is not a multiple of the block size of %s, %u.",
					info->name, info->block_size);
	}
	return 0;
}

/* On fio's main thread, before any job runs; or, without create_serialize, after begin_job(). */
static int find_sizes(struct thread_data *td)
{
	struct plx_error error;
	int result = start(td, &error);

	if (result)
		return report(td, &error);
	plx_control_lock();
	for (unsigned i = 0; i < td->files_index && !result; i++) {
		struct plx_bdev_handle *handle = NULL;

		result = open_bdev(td, td->files[i], &handle, &error);
		if (handle)
			plx_bdev_close(handle);
	}
	plx_control_unlock();
	return result ? report(td, &error) : 0;
}

static int open_disks(struct thread_data *td, struct job *job, struct plx_error *error)
{
	for (unsigned i = 0; i < job->disk_count; i++) {
		struct disk *disk = &job->disks[i];

		if (open_bdev(td, td->files[i], &disk->handle, error) ||
		    plx_bdev_channel_open(disk->handle, job->reactor, &disk->channel, error))
			return error->code;
		disk->block_size = plx_bdev_info(disk->handle)->block_size;
		FILE_SET_ENG_DATA(td->files[i], disk);
	}
	return 0;
}

static int begin_job(struct thread_data *td)
{
	struct plx_error error;

	if (start(td, &error))
		return report(td, &error);
	struct job *job = calloc(1, sizeof(*job) + td->files_index * sizeof(struct disk));
	struct io_u **events = calloc(td->o.iodepth, sizeof(struct io_u *));
	if (!job || !events) {
		free(job);
		free(events);
		plx_fail_no_memory(&error);
		return report(td, &error);
	}
	*job = (struct job){ .reactor = plugin_add_job(),
			     .finished = PLX_LIST_INIT(job->finished),
			     .timeout.fire = time_out,
			     .events = events,
			     .disk_count = td->files_index };
	td->io_ops_data = job;
	plx_control_lock();
	int result = open_disks(td, job, &error);
	plx_control_unlock();
	return result ? report(td, &error) : 0;
}

static void end_job(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	if (!job)
		return;
	plx_control_lock();
	for (struct disk *disk = job->disks; disk < job->disks + job->disk_count; disk++) {
		if (disk->channel)
			plx_bdev_channel_close(disk->channel);
		if (disk->handle)
			plx_bdev_close(disk->handle);
	}
	plx_control_unlock();
	plugin_remove_job(job->reactor);
	free(job->events);
	free(job);
}

static int open_file(struct thread_data *td, struct fio_file *file)
{
	if (FILE_ENG_DATA(file))
		return 0;
	log_err("spdk_bdev: %s was not among the job's files when it began.\n", file->file_name);
	td_verror(td, ENODEV, "spdk_bdev");
	return 1;
}

/* A disk stays open for the whole job, and nothing is cached. */
static int leave_file_alone(struct thread_data *td, struct fio_file *file)
{
	return 0;
}

#define OPTION(option, kind, member, text)                                                     \
	{                                                                                      \
		.name = (option), .lname = (option), .type = (kind), .help = (text),           \
		.off1 = offsetof(struct plugin_options, member), .category = FIO_OPT_C_ENGINE, \
		.group = FIO_OPT_G_INVALID                                                     \
	}

static struct fio_option options[] = {
	OPTION("spdk_json_conf", FIO_OPT_STR_STORE, json_conf, "A saved configuration"),
	OPTION("spdk_conf", FIO_OPT_STR_STORE, conf, "A configuration, as INI or JSON"),
	OPTION("spdk_mem", FIO_OPT_INT, memory_mib, "MiB of memory for buffers"),
	OPTION("spdk_rpc_listen_addr", FIO_OPT_STR_STORE, rpc_socket, "Serve RPC on this socket"),
	OPTION("log_flags", FIO_OPT_STR_STORE, log_flags, "Debug logs to turn on, with commas"),
	OPTION("env_context", FIO_OPT_STR_STORE, env_context, "Has no effect"),
	OPTION("spdk_single_seg", FIO_OPT_BOOL, single_segment, "Has no effect"),
	OPTION("initial_zone_reset", FIO_OPT_INT, resets_zones, "Must be 0"),
	OPTION("zone_append", FIO_OPT_INT, appends_to_zones, "Must be 0"),
	{ 0 },
};

/* fio looks for this name in a library that ioengine= names. */
extern struct ioengine_ops ioengine;
struct ioengine_ops ioengine = {
	.name = "spdk_bdev",
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_RAWIO | FIO_NOEXTEND | FIO_NODISKUTIL | FIO_MEMALIGN | FIO_DISKLESSIO |
		 FIO_NO_OFFLOAD,
	.setup = find_sizes,
	.init = begin_job,
	.cleanup = end_job,
	.queue = queue,
	.getevents = get_events,
	.event = get_event,
	.open_file = open_file,
	.close_file = leave_file_alone,
	.invalidate = leave_file_alone,
	.unlink_file = leave_file_alone,
	.iomem_alloc = allocate_buffers,
	.iomem_free = free_buffers,
	.io_u_init = make_request,
	.io_u_free = free_request,
	.options = options,
	.option_struct_size = sizeof(struct plugin_options),
};

/* For LD_PRELOAD with ioengine=spdk_bdev. */
__attribute__((constructor)) static void offer_by_name(void)
{
	if (register_ioengine)
		register_ioengine(&ioengine);
}
