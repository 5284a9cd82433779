/* uses: nvmf */
/* The controller between a transport and a disk that are both the test's own. */
#include "unit.h"
#include "unit_reactors.h"

#include <pollux/bdev_module.h>
#include <pollux/nvmf_transport.h>

#include <string.h>

#define NQN "nqn.2016-06.io.spdk:unit"

enum { BLOCK = 512, BLOCKS = 64, DISKS = 2, TIMEOUT_MS = 20000 };

/* ---- Disks that record what reaches them ---- */

static struct disk {
	struct plx_bdev bdev;
	struct plx_bdev_io last; /* a copy */
	unsigned counts[PLX_IO_TYPE_COUNT];
	enum plx_io_status answer;
	uint16_t nvme_status;
	struct plx_bdev_io *held;
} disks[DISKS];

static enum plx_io_status disk_submit(void *context, struct plx_bdev_io *io)
{
	struct disk *disk = context;

	disk->last = *io;
	disk->counts[io->type]++;
	disk->held = io;
	io->nvme_status = disk->nvme_status;
	return disk->answer;
}

static void disk_destroy(struct plx_bdev *bdev)
{
}

static void finish_held(void *disk)
{
	plx_bdev_complete(((struct disk *)disk)->held, PLX_IO_OK);
}

/* ---- A transport that runs one command at a time on each queue ---- */

struct link {
	struct plx_nvmf_queue queue;
	struct plx_nvmf_request request;
	struct iovec iov[3];
	_Atomic uint16_t status;
	bool is_disconnected, is_destroyed;
};

static struct plx_nvmf_port *port;
static struct link admin, io;

static struct link *link_of(struct plx_nvmf_queue *queue)
{
	return plx_container_of(queue, struct link, queue);
}

static int link_listen(struct plx_nvmf_port *opened, struct plx_error *error)
{
	port = opened;
	return 0;
}

static void link_unlisten(struct plx_nvmf_port *closed)
{
	port = NULL;
}

static void link_start(struct plx_nvmf_queue *queue)
{
}

static void link_complete(struct plx_nvmf_request *request, uint16_t status)
{
	link_of(request->queue)->status = status;
}

static void link_disconnect(struct plx_nvmf_queue *queue)
{
	link_of(queue)->is_disconnected = true;
}

static void link_destroy(struct plx_nvmf_queue *queue)
{
	link_of(queue)->is_destroyed = true;
}

static void link_describe(struct plx_nvmf_queue *queue, struct plx_nvmf_address *local,
			  struct plx_nvmf_address *peer)
{
	*local = (struct plx_nvmf_address){ PLX_NVMF_ADRFAM_IPV4, "127.0.0.9", "1" };
}

PLX_NVMF_TRANSPORT(unit, .name = "UNIT", .listen = link_listen, .unlisten = link_unlisten,
		   .start = link_start, .complete = link_complete, .disconnect = link_disconnect,
		   .destroy = link_destroy, .describe_queue = link_describe);

static void issue_here(void *arg)
{
	struct link *link = arg;
	uint16_t status = plx_nvmf_request_prepare(&link->request);

	link->status = status ? status : plx_nvmf_request_execute(&link->request, link->iov, 3);
}

/* The data is cut at odd places, and the request is full of rubbish: neither may matter. */
static void issue(struct link *link, struct plx_nvme_sqe sqe, void *data, size_t bytes)
{
	memset(&link->request, 0xa5, sizeof(link->request));
	link->request.sqe = sqe;
	link->request.queue = &link->queue;
	for (size_t i = 0, at = 0; i < 3; at += link->iov[i++].iov_len)
		link->iov[i] = (struct iovec){ data ? (char *)data + at : NULL,
					       i < 2 ? bytes / 5 : bytes - at };
	plx_reactor_call(link->queue.reactor, issue_here, link);
}

static bool is_answered(void *link)
{
	return ((struct link *)link)->status != PLX_NVMF_PENDING;
}

static uint16_t run(struct link *link, struct plx_nvme_sqe sqe, void *data, size_t bytes)
{
	issue(link, sqe, data, bytes);
	CU_ASSERT_FALSE(plx_task_wait_until(is_answered, link, TIMEOUT_MS));
	return link->status;
}

static bool is_destroyed(void *link)
{
	return ((struct link *)link)->is_destroyed;
}

static void close_here(void *link)
{
	plx_nvmf_queue_close(&((struct link *)link)->queue);
}

/* ---- A host ---- */

static uint16_t connect_link(struct link *link, const char *nqn, uint16_t qid, uint16_t cntlid)
{
	struct plx_nvmf_connect_data data = { .cntlid = cntlid, .hostnqn = NQN };
	struct plx_nvme_sqe sqe = { PLX_NVME_OPCODE_FABRICS, .fctype = PLX_NVMF_CONNECT,
				    .connect = { .qid = qid, .sqsize = 31 } };

	snprintf(data.subnqn, sizeof(data.subnqn), "%s", nqn);
	memset(link, 0, sizeof(*link));
	plx_nvmf_queue_add(&link->queue, port);
	CU_ASSERT_EQUAL(run(link, sqe, &data, sizeof(data)), 0);
	return link->request.result;
}

static uint64_t property(uint8_t fctype, uint32_t offset, uint64_t value)
{
	struct plx_nvme_sqe sqe = { PLX_NVME_OPCODE_FABRICS, .fctype = fctype,
				    .property = { .offset = offset, .value = value } };

	CU_ASSERT_EQUAL(run(&admin, sqe, NULL, 0), 0);
	return admin.request.result;
}

static void configure(uint32_t more_bits)
{
	property(PLX_NVMF_PROPERTY_SET, PLX_NVME_REG_CC,
		 PLX_NVME_CC_ENABLE | PLX_NVME_CC_IOSQES_64 | PLX_NVME_CC_IOCQES_16 | more_bits);
}

static void begin(void)
{
	uint16_t cntlid = connect_link(&admin, NQN, 0, PLX_NVMF_CNTLID_DYNAMIC);

	configure(0);
	connect_link(&io, NQN, 1, cntlid);
	for (size_t i = 0; i < DISKS; i++)
		disks[i] = (struct disk){ .bdev = disks[i].bdev };
}

static void close_admin_queue(void)
{
	if (!admin.is_disconnected)
		plx_reactor_call(admin.queue.reactor, close_here, &admin);
	CU_ASSERT_FALSE(plx_task_wait_until(is_destroyed, &admin, TIMEOUT_MS));
}

static void end(void)
{
	close_admin_queue();
	CU_ASSERT_FALSE(plx_task_wait_until(is_destroyed, &io, TIMEOUT_MS));
}

static uint16_t run_on_block(uint8_t opcode, uint16_t control)
{
	static char block[BLOCK];
	struct plx_nvme_sqe sqe = { opcode, .nsid = 1, .rw.control = control };

	return run(&io, sqe, block, sizeof(block));
}

/* ---- The tests ---- */

TEST(durability_reaches_the_disk)
{
	struct plx_nvme_sqe cache_off = { PLX_NVME_ADMIN_SET_FEATURES,
					  .cdw10 = PLX_NVME_FEATURE_WRITE_CACHE };

	begin();
	CU_ASSERT(!run_on_block(PLX_NVME_IO_WRITE, 0) && disks[0].last.flags == 0);
	CU_ASSERT(!run_on_block(PLX_NVME_IO_WRITE, PLX_NVME_RW_FUA) &&
		  disks[0].last.flags == PLX_IO_FUA);
	CU_ASSERT(!run_on_block(PLX_NVME_IO_WRITE_ZEROES, PLX_NVME_RW_DEALLOCATE) &&
		  disks[0].last.flags == PLX_IO_MAY_UNMAP);
	CU_ASSERT(!run_on_block(PLX_NVME_IO_FLUSH, 0) && disks[0].last.type == PLX_IO_FLUSH);
	CU_ASSERT_EQUAL(disks[1].counts[PLX_IO_FLUSH], 0);

	CU_ASSERT_EQUAL(run(&admin, cache_off, NULL, 0), 0);
	CU_ASSERT(!run_on_block(PLX_NVME_IO_WRITE, 0) && disks[0].last.flags == PLX_IO_FUA);
	CU_ASSERT(!run_on_block(PLX_NVME_IO_WRITE_ZEROES, 0) && disks[0].last.flags == PLX_IO_FUA);
	CU_ASSERT(!run_on_block(PLX_NVME_IO_READ, 0) && disks[0].last.flags == 0);
	end();
}

TEST(flushing_all_namespaces_waits_for_each)
{
	struct plx_nvme_sqe flush = { PLX_NVME_IO_FLUSH, .nsid = PLX_NVME_NSID_ALL };

	begin();
	disks[0].answer = disks[1].answer = PLX_IO_PENDING;
	issue(&io, flush, NULL, 0);
	for (size_t i = 0; i < DISKS; i++) {
		CU_ASSERT_FALSE(is_answered(&io));
		CU_ASSERT_EQUAL_FATAL(disks[i].counts[PLX_IO_FLUSH], 1);
		plx_reactor_call(io.queue.reactor, finish_held, &disks[i]);
	}
	CU_ASSERT_EQUAL(io.status, 0);
	end();
}

static uint32_t shut_down(void)
{
	uint32_t csts = PLX_NVME_CSTS_SHUTDOWN_BEGUN;

	configure(PLX_NVME_CC_SHUTDOWN_NORMAL);
	for (int ms = 0; ms < TIMEOUT_MS && csts & PLX_NVME_CSTS_SHUTDOWN_BEGUN; ms++) {
		plx_task_sleep(1000);
		csts = property(PLX_NVMF_PROPERTY_GET, PLX_NVME_REG_CSTS, 0);
	}
	return csts & ~PLX_NVME_CSTS_READY;
}

TEST(shutdown_flushes_and_does_not_hide_a_failure)
{
	begin();
	CU_ASSERT_EQUAL(shut_down(), PLX_NVME_CSTS_SHUTDOWN_DONE);
	CU_ASSERT(disks[0].counts[PLX_IO_FLUSH] == 1 && disks[1].counts[PLX_IO_FLUSH] == 1);
	end();

	begin();
	disks[0].answer = PLX_IO_FAILED;
	CU_ASSERT_EQUAL(shut_down(), PLX_NVME_CSTS_FATAL);
	CU_ASSERT_EQUAL(disks[1].counts[PLX_IO_FLUSH], 1);
	end();
}

TEST(the_errors_of_a_disk)
{
	static const struct {
		enum plx_io_status answer;
		uint16_t nvme_status, expected;
	} cases[] = {
		{ PLX_IO_FAILED, 0, PLX_NVME_INTERNAL_ERROR },
		{ PLX_IO_NO_SPACE, 0, PLX_NVME_CAPACITY_EXCEEDED | PLX_NVME_DNR },
		{ PLX_IO_ABORTED, 0, PLX_NVME_ABORTED_BY_REQUEST },
		{ PLX_IO_NVME_ERROR, PLX_NVME_WRITE_FAULT, PLX_NVME_WRITE_FAULT },
		{ PLX_IO_NVME_ERROR, PLX_NVME_ANA_INACCESSIBLE, PLX_NVME_INTERNAL_PATH_ERROR },
		{ PLX_IO_NVME_ERROR, 0, PLX_NVME_INTERNAL_ERROR },
	};

	begin();
	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++) {
		disks[0].answer = cases[i].answer;
		disks[0].nvme_status = cases[i].nvme_status;
		CU_ASSERT_EQUAL(run_on_block(PLX_NVME_IO_WRITE, 0), cases[i].expected);
	}
	end();
}

TEST(a_queue_outlives_its_last_command_which_starts_no_further_step)
{
	struct plx_nvme_dsm_range ranges[] = { { .slba = 3, .num_blocks = 2 },
					       { .num_blocks = 1 } };
	struct plx_nvme_sqe dsm = { PLX_NVME_IO_DSM, .nsid = 1, .cdw10 = 1,
				    .cdw11 = PLX_NVME_DSM_DEALLOCATE };

	begin();
	disks[0].answer = PLX_IO_PENDING;
	issue(&io, dsm, ranges, sizeof(ranges));
	CU_ASSERT(disks[0].last.offset_blocks == 3 && disks[0].last.num_blocks == 2);
	close_admin_queue();
	CU_ASSERT(io.is_disconnected && !io.is_destroyed);

	plx_reactor_call(io.queue.reactor, finish_held, &disks[0]);
	CU_ASSERT_EQUAL(io.status, PLX_NVME_ABORTED_SQ_DELETION);
	CU_ASSERT_EQUAL(disks[0].counts[PLX_IO_UNMAP], 1);
	end();
}

TEST(no_stale_byte_reaches_the_host)
{
	static uint8_t first[PLX_NVME_IDENTIFY_BYTES], second[sizeof(first)];
	unsigned answered = 0;

	begin();
	for (unsigned id = 0; id < 512; id++) {
		uint8_t opcode = id < 256 ? PLX_NVME_ADMIN_IDENTIFY : PLX_NVME_ADMIN_GET_LOG_PAGE;
		struct plx_nvme_sqe sqe = { opcode, .nsid = id % 2 ? 1 : 3,
					    .cdw10 = id % 256 | (sizeof(first) / 4 - 1) << 16 };

		memset(first, 0x11, sizeof(first));
		memset(second, 0x22, sizeof(second));
		if (run(&admin, sqe, first, sizeof(first)))
			continue;
		run(&admin, sqe, second, sizeof(second));
		CU_ASSERT_FALSE(memcmp(first, second, sizeof(first)));
		answered++;
	}
	CU_ASSERT(answered >= 20);
	end();
}

TEST(discovery_replaces_a_wildcard_with_the_address_that_was_reached)
{
	struct plx_nvmf_discovery_entry entry;
	struct plx_nvme_sqe get = { PLX_NVME_ADMIN_GET_LOG_PAGE,
				    .log = { PLX_NVME_LOG_DISCOVERY, .numdl = sizeof(entry) / 4 - 1,
					     .offset = sizeof(struct plx_nvmf_discovery_header) } };

	connect_link(&admin, PLX_NVMF_DISCOVERY_NQN, 0, PLX_NVMF_CNTLID_DYNAMIC);
	configure(0);
	CU_ASSERT_EQUAL(run(&admin, get, &entry, sizeof(entry)), 0);
	CU_ASSERT_NSTRING_EQUAL(entry.traddr, "127.0.0.9 ", 10);
	close_admin_queue();
}

/* ---- Set-up ---- */

static void must(bool has_failed, const struct plx_error *error)
{
	if (has_failed) {
		fprintf(stderr, "%s\n", error->hint);
		abort();
	}
}

static void call(const char *method, json_t *params)
{
	struct plx_error error = { 0 };
	json_t *result = plx_rpc_call(method, params, &error);

	must(!result, &error);
	json_decref(result);
	json_decref(params);
}

static void add_disk(struct disk *disk, const char *name)
{
	static const struct plx_bdev_ops ops = { .submit = disk_submit, .destroy = disk_destroy };
	struct plx_error error = { 0 };

	disk->bdev = (struct plx_bdev){
		.info = { name, "Test disk", .num_blocks = BLOCKS, .block_size = BLOCK,
			  .has_write_cache = true },
		.limits = { .types = PLX_IO_ALL_TYPES, .fua_types = PLX_IO_ALL_TYPES },
		.ops = &ops,
		.skips_examine = true,
	};
	must(plx_bdev_register(&disk->bdev, &error), &error);
	call("nvmf_subsystem_add_ns",
	     json_pack("{ss s{ss}}", "nqn", NQN, "namespace", "bdev_name", name));
}

int main(void)
{
	struct plx_error error = { 0 };

	unit_start_reactors(2);
	must(plx_components_init(&error), &error);
	call("nvmf_create_transport", json_pack("{ss}", "trtype", "UNIT"));
	call("nvmf_create_subsystem", json_pack("{ss sb}", "nqn", NQN, "allow_any_host", true));
	call("nvmf_subsystem_add_listener",
	     json_pack("{ss s{ss ss ss}}", "nqn", NQN, "listen_address", "trtype", "UNIT", "traddr",
		       "0.0.0.0", "trsvcid", "1"));
	add_disk(&disks[0], "first");
	add_disk(&disks[1], "second");

	int result = unit_run("nvmf");
	plx_components_fini();
	plx_reactors_stop();
	return result;
}
