/* uses: module/nvmf/rdma module/bdev/malloc test/support/rdma_*.c */
/* The RDMA target on modelled devices, with a host that can send it anything. */
#include "../support/rdma_rig.h"
#include "unit.h"
#include "unit_reactors.h"

#include <pollux/bdev_module.h>
#include <pollux/rpc.h>

#include <string.h>

enum { AMPLE = 1, CRAMPED, TINY, SPARE, DEVICE_COUNT };
enum { RAM = 1, STUCK };
enum { DEPTH = 32, SLOT_BYTES = HOST_DATA_BYTES / DEPTH, PAGE = 4096, MAX_LIST = 16 };
enum { READ = PLX_NVME_IO_READ, WRITE = PLX_NVME_IO_WRITE };

/* An iWARP device with nothing optional, and one with the smallest queues that can work. */
static const struct rdma_model_limits cramped = {
	.max_qp_wr = DEPTH, .max_sge = 1, .max_cqe = 128, .read_depth = 1, .is_iwarp = true
};
static const struct rdma_model_limits tiny = { .max_qp_wr = 4,
					       .max_sge = 2,
					       .max_cqe = 64,
					       .max_srq_wr = 16,
					       .read_depth = 2,
					       .inline_bytes = 16,
					       .can_invalidate = true };

/* ---- A disk that ends its I/O when told to ---- */

static struct plx_bdev_io *stuck_ios[HOST_MAX_DEPTH];
static _Atomic unsigned stuck_count;

static enum plx_io_status stuck_submit(void *context, struct plx_bdev_io *io)
{
	stuck_ios[stuck_count] = io;
	stuck_count++;
	return PLX_IO_PENDING;
}

static void stuck_destroy(struct plx_bdev *bdev)
{
}

static void release_here(void *arg)
{
	while (stuck_count)
		plx_bdev_complete(stuck_ios[--stuck_count], PLX_IO_OK);
}

static void release_stuck(void)
{
	plx_reactor_call(plx_reactor_at(0), release_here, NULL);
}

/* ---- Hosts, and what they must not leave behind ---- */

static json_int_t buffer_bytes(void)
{
	struct plx_error error;
	json_t *stats = rig_try(&error, "iobuf_get_stats", "{}");
	json_int_t bytes =
		json_integer_value(json_object_get(json_array_get(stats, 0), "in_use_bytes"));

	json_decref(stats);
	return bytes;
}

struct session {
	unsigned device;
	struct rdma_model_census before;
	struct host admin, io;
};

static void begin(struct session *session, unsigned device)
{
	session->device = device;
	session->before = rdma_model_census(device);
	host_connect(&session->admin, device, NULL, 0, DEPTH);
	host_connect(&session->io, device, &session->admin, 1, DEPTH);
}

static bool is_clean(unsigned device, struct rdma_model_census before)
{
	struct rdma_model_census now = rdma_model_census(device);

	/* A device that cannot resize may have gained a completion queue, with its two keys. */
	return now.ids == before.ids && now.qps == before.qps && now.srqs == before.srqs &&
	       now.registrations <= before.registrations + 2 * (now.cqs - before.cqs) &&
	       !buffer_bytes();
}

static void end(struct session *session)
{
	host_close(&session->io);
	host_close(&session->admin);
	AWAIT(is_clean(session->device, session->before));
	CU_ASSERT_EQUAL(rdma_model_census(session->device).undrained, 0);
}

static void check_serves(struct host *host)
{
	static char fill;

	memset(host->data, ++fill, PAGE);
	CU_ASSERT_FALSE(host_run(host, host_io(host, WRITE, RAM, 0, PAGE), NULL, 0));
	memset(host->data, ~fill, PAGE);
	CU_ASSERT_FALSE(host_run(host, host_io(host, READ, RAM, 0, PAGE), NULL, 0));
	CU_ASSERT(host->data[0] == fill && host->data[PAGE - 1] == fill);
}

static struct plx_nvme_sqe with_sgl(struct plx_nvme_sqe sqe, uint8_t type, uint64_t offset,
				    uint32_t bytes)
{
	sqe.sgl = (struct plx_nvme_sgl){ offset, bytes, .type = type };
	return sqe;
}

static void send_in_capsule(struct host *host, uint32_t nsid, uint64_t lba, const void *data,
			    uint32_t bytes)
{
	host_send(host,
		  with_sgl(host_io(host, WRITE, nsid, lba, bytes), PLX_NVME_SGL_DATA_OFFSET, 0,
			   bytes),
		  data, bytes);
}

static void expect_successes(struct host *host, unsigned count)
{
	while (count--)
		CU_ASSERT_FALSE(host_wait(host));
}

/* ---- Connecting ---- */

TEST(a_bad_connection_request_is_rejected_with_its_reason)
{
	static const struct {
		struct plx_nvme_rdma_request request;
		uint8_t missing_bytes, read_depth, device;
		uint16_t status;
	} cases[] = {
		{ { 0, 0, 32, 31 }, 1, 1, AMPLE, PLX_NVME_RDMA_INVALID_LENGTH },
		{ { 0, 0, 32, 31 }, 32, 1, AMPLE, PLX_NVME_RDMA_INVALID_LENGTH },
		{ { 1, 0, 32, 31 }, 0, 1, AMPLE, PLX_NVME_RDMA_INVALID_RECFMT },
		{ { 0, 128, 32, 31 }, 0, 1, AMPLE, PLX_NVME_RDMA_INVALID_QID },
		{ { 0, 1, 32, 0 }, 0, 1, AMPLE, PLX_NVME_RDMA_INVALID_HSQSIZE },
		{ { 0, 1, 129, 128 }, 0, 1, AMPLE, PLX_NVME_RDMA_INVALID_HSQSIZE },
		{ { 0, 0, 65535, 65535 }, 0, 1, AMPLE, PLX_NVME_RDMA_INVALID_HSQSIZE },
		{ { 0, 1, 30, 31 }, 0, 1, AMPLE, PLX_NVME_RDMA_INVALID_HRQSIZE },
		{ { 0, 0, 32, 31 }, 0, 0, AMPLE, PLX_NVME_RDMA_INVALID_IRD },
		{ { 0, 1, 64, 63 }, 0, 1, CRAMPED, PLX_NVME_RDMA_NO_RESOURCES },
		{ { 0, 127, 128, 127 }, 0, 1, AMPLE, 0 },
	};
	struct host host;

	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++) {
		struct rdma_model_census before = rdma_model_census(cases[i].device);
		uint16_t status = host_dial(&host, cases[i].device, &cases[i].request,
					    sizeof(cases[i].request) - cases[i].missing_bytes,
					    cases[i].read_depth);

		CU_ASSERT_EQUAL(status, cases[i].status);
		if (!status) {
			CU_ASSERT_EQUAL(host.crqsize, 128);
			host_close(&host);
		}
		AWAIT(is_clean(cases[i].device, before));
	}
}

TEST(more_queues_than_the_first_completion_queue_holds)
{
	enum { QUEUES = 24 };
	static struct host hosts[QUEUES];
	struct session session;

	for (unsigned device = AMPLE; device <= TINY; device++) {
		begin(&session, device);
		for (unsigned i = 0; i < QUEUES; i++)
			host_connect(&hosts[i], device, &session.admin, i + 2, DEPTH);
		for (unsigned i = 0; i < QUEUES; i++) {
			check_serves(&hosts[i]);
			host_close(&hosts[i]);
		}
		CU_ASSERT_EQUAL(rdma_model_census(device).cqs > 1, device != AMPLE);
		end(&session);
	}
}

/* ---- Data ---- */

/* Sends a slot's data by key, as a list of pieces, or if it fits in the capsule. */
static void send_somehow(struct host *host, uint8_t opcode, unsigned slot, uint32_t bytes,
			 uint64_t *seed)
{
	size_t at = (size_t)slot * SLOT_BYTES;
	struct plx_nvme_sqe sqe = host_io(host, opcode, RAM, at / RIG_BLOCK_BYTES, bytes);
	struct plx_nvme_keyed_sgl list[MAX_LIST];
	unsigned count = unit_random(seed) % (MAX_LIST + 4);

	if (opcode == WRITE && bytes <= PAGE && count % 2) {
		send_in_capsule(host, RAM, sqe.rw.slba, host->data + at, bytes);
	} else if (!count || count > MAX_LIST) {
		sqe.keyed_sgl = host_key(host, at, bytes);
		host_send(host, sqe, NULL, 0);
	} else {
		for (unsigned i = 0; i < count; i++) {
			uint32_t piece =
				i + 1 == count ? bytes : unit_random(seed) % (bytes / 2 + 1);

			list[i] = host_key(host, at, piece);
			at += piece;
			bytes -= piece;
		}
		host_send(host,
			  with_sgl(sqe, PLX_NVME_SGL_LAST_SEGMENT_OFFSET, 0, count * sizeof(*list)),
			  list, count * sizeof(*list));
	}
}

static void write_and_read_back(struct host *host, uint64_t *seed)
{
	static char expected[HOST_DATA_BYTES];
	uint32_t sizes[DEPTH];

	memset(expected, 0, sizeof(expected));
	for (unsigned slot = 0; slot < DEPTH; slot++) {
		uint32_t most = (slot % 2 ? PAGE : SLOT_BYTES) / RIG_BLOCK_BYTES;

		sizes[slot] = (unit_random(seed) % most + 1) * RIG_BLOCK_BYTES;
		for (size_t at = 0; at < sizes[slot]; at += sizeof(*seed))
			memcpy(expected + (size_t)slot * SLOT_BYTES + at,
			       &(uint64_t){ unit_random(seed) }, sizeof(*seed));
	}
	memcpy(host->data, expected, sizeof(expected));
	for (unsigned slot = 0; slot < DEPTH; slot++)
		send_somehow(host, WRITE, slot, sizes[slot], seed);
	expect_successes(host, DEPTH);
	memset(host->data, 0, HOST_DATA_BYTES);
	for (unsigned slot = 0; slot < DEPTH; slot++)
		send_somehow(host, READ, slot, sizes[slot], seed);
	expect_successes(host, DEPTH);
	CU_ASSERT_FALSE(memcmp(host->data, expected, sizeof(expected)));
}

TEST(full_queues_of_any_sgl_stay_within_each_devices_limits)
{
	struct session session;
	uint64_t seed = 1;

	for (unsigned device = AMPLE; device <= TINY; device++) {
		begin(&session, device);
		for (uint64_t round = 0; round < unit_size(8, 300); round++)
			write_and_read_back(&session.io, &seed);
		end(&session);
	}
}

TEST(data_may_lie_at_an_offset_in_the_capsule)
{
	char body[PAGE] = { [PAGE - RIG_BLOCK_BYTES] = 'a', [PAGE - 1] = 'z' };
	struct session session;
	struct host *io = &session.io;

	begin(&session, AMPLE);
	CU_ASSERT_FALSE(host_run(io,
				 with_sgl(host_io(io, WRITE, RAM, 0, RIG_BLOCK_BYTES),
					  PLX_NVME_SGL_DATA_OFFSET, PAGE - RIG_BLOCK_BYTES,
					  RIG_BLOCK_BYTES),
				 body, PAGE));
	CU_ASSERT_FALSE(host_run(io, host_io(io, READ, RAM, 0, RIG_BLOCK_BYTES), NULL, 0));
	CU_ASSERT(io->data[0] == 'a' && io->data[RIG_BLOCK_BYTES - 1] == 'z');
	end(&session);
}

TEST(a_key_is_invalidated_on_request_where_the_device_can)
{
	struct session session;
	struct host *io = &session.io;

	for (unsigned device = AMPLE; device <= CRAMPED; device++) {
		begin(&session, device);
		check_serves(io);
		CU_ASSERT_FALSE(io->invalidated_key);
		struct plx_nvme_sqe sqe = host_io(io, READ, RAM, 0, PAGE);
		sqe.keyed_sgl.type = PLX_NVME_SGL_KEYED_INVALIDATE;
		CU_ASSERT_FALSE(host_run(io, sqe, NULL, 0));
		CU_ASSERT_EQUAL(io->invalidated_key, device == AMPLE ? io->data_mr->rkey : 0);
		/* The next command has the same request, and no key at all. */
		sqe = (struct plx_nvme_sqe){ .opcode = PLX_NVME_IO_FLUSH, .nsid = RAM };
		CU_ASSERT_FALSE(host_run(io, sqe, NULL, 0) || io->invalidated_key);
		end(&session);
	}
}

/* ---- Faults ---- */

TEST(a_bad_sgl_fails_its_command_alone)
{
	enum {
		INSIDE = PLX_NVME_SGL_DATA_OFFSET,
		LIST = PLX_NVME_SGL_LAST_SEGMENT_OFFSET,
		KEYED = PLX_NVME_SGL_KEYED,
	};
	static const struct {
		uint8_t opcode, type;
		uint64_t offset;
		uint32_t bytes, body_bytes;
		uint16_t status;
	} cases[] = {
		{ READ, PLX_NVME_SGL_DATA, 0, 512, 0, PLX_NVME_INVALID_SGL_TYPE },
		{ READ, PLX_NVME_SGL_TRANSPORT, 0, 512, 0, PLX_NVME_INVALID_SGL_TYPE },
		{ READ, KEYED | 1, 0, 512, 0, PLX_NVME_INVALID_SGL_TYPE },
		{ READ, INSIDE, 0, 512, 512, PLX_NVME_INVALID_SGL_TYPE },
		{ READ, KEYED, 0, 511, 0, PLX_NVME_INVALID_SGL_LENGTH },
		{ WRITE, KEYED, 0, 1024, 0, PLX_NVME_INVALID_SGL_LENGTH },
		{ WRITE, KEYED, 0, 0, 0, PLX_NVME_INVALID_SGL_LENGTH },
		{ WRITE, INSIDE, 0, 512, 511, PLX_NVME_INVALID_SGL_LENGTH },
		{ WRITE, INSIDE, 1, 512, 512, PLX_NVME_INVALID_SGL_LENGTH },
		{ WRITE, INSIDE, 513, 512, 512, PLX_NVME_INVALID_SGL_OFFSET },
		{ WRITE, INSIDE, UINT64_C(1) << 32, 512, 512, PLX_NVME_INVALID_SGL_OFFSET },
		{ READ, LIST, 0, 0, 512, PLX_NVME_INVALID_SGL_SEGMENT },
		{ READ, LIST, 0, 24, 512, PLX_NVME_INVALID_SGL_SEGMENT },
		{ READ, LIST, 0, 17 * 16, 512, PLX_NVME_INVALID_SGL_COUNT },
		{ READ, LIST, 0, 32, 16, PLX_NVME_INVALID_SGL_LENGTH },
		{ READ, LIST, UINT64_MAX - 15, 32, 512, PLX_NVME_INVALID_SGL_OFFSET },
		/* The body holds three keyed descriptors of 256 bytes, and then zeroes. */
		{ READ, LIST, 0, 16, 512, PLX_NVME_INVALID_SGL_LENGTH },
		{ READ, LIST, 0, 48, 512, PLX_NVME_INVALID_SGL_LENGTH },
		{ READ, LIST, 32, 32, 512, PLX_NVME_INVALID_SGL_TYPE },
	};
	struct plx_nvme_keyed_sgl body[32] = { 0 };
	struct session session;
	struct host *io = &session.io;

	begin(&session, AMPLE);
	body[0] = body[1] = body[2] = host_key(io, 0, 256);
	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++) {
		struct plx_nvme_sqe sqe = with_sgl(host_io(io, cases[i].opcode, RAM, 0, 512),
						   cases[i].type, cases[i].offset, cases[i].bytes);

		CU_ASSERT_EQUAL(host_run(io, sqe, body, cases[i].body_bytes),
				cases[i].status | PLX_NVME_DNR);
		CU_ASSERT_EQUAL(io->response.cid, sqe.cid);
	}
	check_serves(io);
	end(&session);
}

enum fault { WRONG_KEY, PAST_THE_END, OTHERS_KEY, SHORT_CAPSULE, LONG_CAPSULE, FAULT_COUNT };

static void commit_fault(struct host *host, const struct host *other, uint8_t opcode,
			 enum fault fault)
{
	struct plx_nvme_sqe *sqe = host_capsule(host);

	*sqe = host_io(host, opcode, RAM, 0, PAGE);
	if (fault == WRONG_KEY)
		sqe->keyed_sgl.key ^= 0x10000;
	else if (fault == PAST_THE_END)
		sqe->keyed_sgl.address += HOST_DATA_BYTES - PAGE + 1;
	else if (fault == OTHERS_KEY)
		sqe->keyed_sgl = host_key(other, 0, PAGE);
	host_post(host, fault == SHORT_CAPSULE	? sizeof(*sqe) - 1
			: fault == LONG_CAPSULE ? sizeof(*sqe) + PAGE + 1
						: sizeof(*sqe));
}

TEST(a_bad_key_or_capsule_ends_its_connection_alone_and_writes_nothing)
{
	struct session session;
	struct host *io = &session.io, culprit;

	for (unsigned device = AMPLE; device <= TINY; device++) {
		begin(&session, device);
		check_serves(io);
		char fill = io->data[0];
		for (unsigned i = 0; i < 2 * FAULT_COUNT; i++) {
			host_connect(&culprit, device, &session.admin, 2 + i, DEPTH);
			commit_fault(&culprit, io, i % 2 ? READ : WRITE, i / 2);
			CU_ASSERT_EQUAL(host_wait(&culprit), HOST_LOST);
			host_close(&culprit);
			CU_ASSERT_FALSE(host_run(io, host_io(io, READ, RAM, 0, PAGE), NULL, 0));
			CU_ASSERT(io->data[0] == fill && io->data[PAGE - 1] == fill);
		}
		end(&session);
	}
}

TEST(more_commands_than_the_queue_holds_end_it)
{
	struct session session;
	struct host *io = &session.io;

	begin(&session, AMPLE);
	for (unsigned i = 0; i <= DEPTH; i++)
		host_send(io, host_io(io, READ, STUCK, 0, PAGE), NULL, 0);
	CU_ASSERT_EQUAL(host_wait(io), HOST_LOST);
	CU_ASSERT_EQUAL(stuck_count, DEPTH);
	release_stuck();
	end(&session);
}

TEST(writes_to_a_slow_disk_leave_shared_buffers_for_others)
{
	const struct plx_nvme_sqe keep_alive = { .opcode = PLX_NVME_ADMIN_KEEP_ALIVE };
	struct session session;
	char data[PAGE];

	begin(&session, TINY);
	for (unsigned i = 0; i < DEPTH; i++)
		send_in_capsule(&session.io, STUCK, i, memset(data, (int)i, PAGE), PAGE);
	AWAIT(stuck_count == DEPTH);
	for (int i = 0; i < tiny.max_srq_wr; i++)
		CU_ASSERT_FALSE(host_run(&session.admin, keep_alive, NULL, 0));
	for (unsigned i = 0; i < DEPTH; i++)
		CU_ASSERT_FALSE(
			memcmp(stuck_ios[i]->iov->iov_base, memset(data, (int)i, PAGE), PAGE));
	/* The first went to the disk as they had arrived. */
	CU_ASSERT(buffer_bytes() < (json_int_t)DEPTH * PAGE);
	release_stuck();
	expect_successes(&session.io, DEPTH);
	end(&session);
}

/* So many commands of the largest size are more than one queue's share of the buffers. */
TEST(a_command_that_waits_for_a_buffer_runs_later_or_is_aborted)
{
	enum { COMMANDS = DEPTH - 1 };
	struct session session;
	struct host *io = &session.io;
	unsigned answers = 0;

	begin(&session, AMPLE);
	for (unsigned i = 0; i < COMMANDS; i++)
		host_send(io, host_io(io, READ, STUCK, 0, HOST_DATA_BYTES), NULL, 0);
	uint16_t last = (uint16_t)(io->sent - 1);
	CU_ASSERT_EQUAL(host_run(io, host_io(io, READ, 99, 0, PAGE), NULL, 0) &
				PLX_NVME_STATUS_MASK,
			PLX_NVME_INVALID_NAMESPACE);
	CU_ASSERT(stuck_count < COMMANDS - 1);

	struct plx_nvme_sqe abort = { .opcode = PLX_NVME_ADMIN_ABORT, .abort = { 1, last } };
	CU_ASSERT_FALSE(host_run(&session.admin, abort, NULL, 0) || session.admin.response.cdw0);
	CU_ASSERT_EQUAL(host_wait(io), PLX_NVME_ABORTED_BY_REQUEST);
	CU_ASSERT_EQUAL(io->response.cid, last);
	AWAIT((release_stuck(), (answers += host_poll(io)) == COMMANDS - 1));
	end(&session);
}

/* ---- Teardown ---- */

static bool is_disconnected(struct host *host)
{
	struct rdma_cm_event *event;

	return !rdma_get_cm_event(host->id->channel, &event) && !rdma_ack_cm_event(event);
}

TEST(nothing_is_freed_until_the_queue_pair_has_drained)
{
	struct session session;
	struct host *io = &session.io;

	begin(&session, AMPLE);
	rdma_model.withholds_acks = true;
	for (unsigned i = 0; i < 4; i++)
		CU_ASSERT_FALSE(host_run(io, host_io(io, READ, RAM, 0, PAGE), NULL, 0));
	rdma_model.is_held = true;
	rdma_model_census(AMPLE); /* waits for the turn that is under way */
	rdma_disconnect(io->id);
	AWAIT(is_disconnected(io));
	CU_ASSERT_EQUAL(buffer_bytes(), 4 * PAGE);
	CU_ASSERT_EQUAL(rdma_model_census(AMPLE).qps, 2);
	rdma_model.is_held = rdma_model.withholds_acks = false;
	AWAIT(!buffer_bytes());
	end(&session);
}

TEST(a_host_may_go_while_the_disk_has_its_capsules)
{
	struct session session;
	char data[PAGE];

	for (unsigned device = AMPLE; device <= CRAMPED; device++) {
		begin(&session, device);
		send_in_capsule(&session.io, STUCK, 0, memset(data, 'x', PAGE), PAGE);
		AWAIT(stuck_count);
		struct rdma_model_census during = rdma_model_census(device);
		rdma_disconnect(session.io.id);
		AWAIT(rdma_model_census(device).qps == 1);
		CU_ASSERT_EQUAL(rdma_model_census(device).registrations, during.registrations);
		CU_ASSERT_FALSE(memcmp(stuck_ios[0]->iov->iov_base, data, PAGE));
		release_stuck();
		end(&session);
	}
}

/* A queue stays throughout, so the shared buffers are never made anew. */
TEST(hosts_that_vanish_under_load_leave_nothing)
{
	struct session session;
	struct host guest;
	uint64_t seed = 2;

	for (unsigned device = AMPLE; device <= TINY; device++) {
		begin(&session, device);
		for (unsigned cycle = 0; cycle < unit_size(30, 200); cycle++) {
			host_connect(&guest, device, &session.admin, 2 + cycle % 100, DEPTH);
			for (unsigned slot = 0; slot < DEPTH; slot++)
				send_somehow(&guest, slot % 2 ? READ : WRITE, slot, PAGE, &seed);
			expect_successes(&guest, unit_random(&seed) % DEPTH / 4);
			host_close(&guest);
		}
		AWAIT(rdma_model_census(device).qps == 2);
		/* All are posted, but for less than a batch. */
		int shared = rdma_model_census(device).shared_buffers;
		CU_ASSERT(device != AMPLE || shared > 512 - 32);
		CU_ASSERT(device != TINY || shared > tiny.max_srq_wr - 2);
		write_and_read_back(&session.io, &seed);
		end(&session);
	}
}

/* ---- Devices ---- */

static bool is_listening(unsigned device)
{
	struct host host;

	return host_dial(&host, device, NULL, 0, 1) == PLX_NVME_RDMA_INVALID_LENGTH;
}

static bool holds_nothing(unsigned device)
{
	struct rdma_model_census census = rdma_model_census(device);

	return !(census.ids | census.domains | census.registrations | census.cqs | census.srqs |
		 census.qps) &&
	       !rdma_model_is_open(device);
}

TEST(a_listener_says_why_it_cannot_start)
{
	struct plx_error error;

	CU_ASSERT_PTR_NULL(rig_try(&error, "nvmf_subsystem_add_listener", RIG_LISTENER, SPARE));
	CU_ASSERT_STRING_EQUAL(error.reason, "no_rdma_device");
	rdma_model_plug(SPARE, &rdma_model_ample);
	rdma_model.refuses_memory = true;
	CU_ASSERT_PTR_NULL(rig_try(&error, "nvmf_subsystem_add_listener", RIG_LISTENER, SPARE));
	CU_ASSERT_PTR_NOT_NULL(strstr(error.hint, "Cannot register"));
	rdma_model.refuses_memory = false;
	/* It has been opened, and must be let go although nothing uses it. */
	rdma_model_unplug(SPARE);
	AWAIT(holds_nothing(SPARE));
}

TEST(a_device_that_goes_under_load_harms_no_other_and_is_served_again)
{
	struct session bystander, session;
	struct host *io = &session.io;

	rdma_model_plug(SPARE, &rdma_model_ample);
	rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, SPARE);
	begin(&bystander, AMPLE);
	begin(&session, SPARE);
	rdma_model.withholds_acks = true;
	host_send(io, host_io(io, READ, STUCK, 0, PAGE), NULL, 0);
	CU_ASSERT_FALSE(host_run(io, host_io(io, READ, RAM, 0, PAGE), NULL, 0));
	rdma_model_unplug(SPARE);
	rdma_model.withholds_acks = false;
	CU_ASSERT_EQUAL(host_wait(&session.admin), HOST_LOST);
	check_serves(&bystander.io);
	release_stuck();
	AWAIT(holds_nothing(SPARE));
	host_close(io);
	host_close(&session.admin);

	rdma_model_plug(SPARE, &tiny);
	AWAIT(is_listening(SPARE));
	begin(&session, SPARE);
	check_serves(io);
	end(&session);
	end(&bystander);
}

TEST(after_a_device_fails_hosts_can_connect_again)
{
	struct session session;

	begin(&session, AMPLE);
	rdma_model_break(AMPLE);
	CU_ASSERT_EQUAL(host_wait(&session.io), HOST_LOST);
	host_close(&session.io);
	host_close(&session.admin);
	AWAIT(!rdma_model_census(AMPLE).cqs);
	host_connect(&session.admin, AMPLE, NULL, 0, DEPTH);
	host_connect(&session.io, AMPLE, &session.admin, 1, DEPTH);
	check_serves(&session.io);
	host_close(&session.io);
	host_close(&session.admin);
}

static void serve(void)
{
	static const struct plx_bdev_ops ops = { .submit = stuck_submit, .destroy = stuck_destroy };
	static struct plx_bdev stuck = {
		.info = { "stuck", "Test disk", .num_blocks = 4096, .block_size = RIG_BLOCK_BYTES },
		.limits.types = PLX_IO_READ_WRITE,
		.ops = &ops,
		.skips_examine = true,
	};
	struct plx_error error = { 0 };

	rig_require(!plx_bdev_register(&stuck, &error), error.hint);
	rig_call("bdev_malloc_create", "{'name': 'ram', 'num_blocks': 4096, 'block_size': 512}");
	rig_call("nvmf_create_transport",
		 "{'trtype': 'RDMA', 'max_io_size': %d, 'max_srq_depth': 512, 'num_cqe': 1}",
		 HOST_DATA_BYTES);
	rig_call("nvmf_create_subsystem", "{'nqn': '" RIG_NQN "', 'allow_any_host': true}");
	rig_call("nvmf_subsystem_add_ns",
		 "{'nqn': '" RIG_NQN "', 'namespace': {'bdev_name': 'ram'}}");
	rig_call("nvmf_subsystem_add_ns",
		 "{'nqn': '" RIG_NQN "', 'namespace': {'bdev_name': 'stuck'}}");
	for (unsigned device = AMPLE; device <= TINY; device++)
		rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, device);
}

int main(void)
{
	struct plx_error error = { 0 };

	unit_start_reactors(1);
	rig_call("iobuf_set_options", "{'small_pool_count': 64, 'large_pool_count': 8}");
	rig_require(!plx_components_init(&error), error.hint);
	rdma_model_plug(HOST_DEVICE, &rdma_model_ample);
	rdma_model_plug(AMPLE, &rdma_model_ample);
	rdma_model_plug(CRAMPED, &cramped);
	rdma_model_plug(TINY, &tiny);
	serve();

	int result = unit_run("rdma_target");
	plx_components_fini();
	plx_reactors_stop();
	for (unsigned device = AMPLE; device < DEVICE_COUNT; device++)
		rig_require(!rdma_model_census(device).domains, "a domain outlived the transport");
	return result;
}
