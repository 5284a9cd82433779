/* uses: nvme module/nvmf/rdma module/bdev/malloc test/support/rdma_*.c */
/* The driver's RDMA transport on modelled devices, against the target in the same process. */
#include "../support/rdma_rig.h"
#include "unit.h"
#include "unit_reactors.h"

#include <pollux/iobuf.h>
#include <pollux/nvme.h>
#include <pollux/rpc.h>

#include <string.h>

/* The target is on the first, and the initiator on any of the others. */
enum { TARGET = 1, AMPLE, CRAMPED, SPARE };
enum { IOS = 48, IO_BYTES = 32768, MAX_PIECES = 20, PAGE = 4096, PENDING = 0xffff };

static const struct rdma_model_limits cramped = {
	.max_qp_wr = 32, .max_sge = 1, .max_cqe = 128, .read_depth = 1, .is_iwarp = true
};

struct io {
	struct plx_nvme_request request;
	struct iovec iov[MAX_PIECES];
	uint32_t iov_count, bytes;
	bool is_write;
	_Atomic uint16_t status;
};

static struct io ios[IOS];
static struct plx_nvme_ctrlr *ctrlr;
static struct plx_nvme_qpair *qpair;
static struct plx_nvme_ns ns;
/* Each I/O has twice its size in both, so that its pieces can lie apart. */
static char *registered, unregistered[IOS * 2 * IO_BYTES];

static int try_attach(unsigned device, const char *target, struct plx_error *error)
{
	struct plx_nvme_options options;
	struct plx_nvme_trid trid;
	char text[128];

	snprintf(text, sizeof(text), "trtype:RDMA %s subnqn:" RIG_NQN, target);
	rig_require(!plx_nvme_trid_parse(&trid, NULL, text, error), text);
	plx_nvme_options_init(&options);
	snprintf(options.hostaddr, sizeof(options.hostaddr), "127.70.%u.1", device);
	return plx_nvme_attach(&trid, &options, &ctrlr, error);
}

static void attach(unsigned device)
{
	struct plx_error error = { 0 };

	rig_require(!try_attach(device, "traddr:127.70.1.1 trsvcid:4420", &error) &&
			    !plx_nvme_qpair_open(ctrlr, plx_reactor_at(1), &qpair, &error),
		    error.hint);
	ns = *plx_nvme_ns_at(ctrlr, 0);
}

/* One ID stays, to hear of the device's removal. */
static void check_nothing_is_left(unsigned device)
{
	struct rdma_model_census census = rdma_model_census(device);

	CU_ASSERT(census.ids <= 1);
	CU_ASSERT_FALSE(census.domains | census.registrations | census.cqs | census.qps);
}

static void detach(unsigned device)
{
	plx_nvme_qpair_close(qpair);
	plx_nvme_detach(ctrlr);
	check_nothing_is_left(device);
}

static void io_done(struct plx_nvme_request *request, uint16_t status)
{
	struct io *io = plx_container_of(request, struct io, request);

	rig_require(io->status == PENDING, "an I/O ended twice");
	io->status = status;
}

static void submit_here(void *count)
{
	for (struct io *io = ios; io < ios + *(unsigned *)count; io++) {
		uint64_t lba = (uint64_t)(io - ios) * IO_BYTES / RIG_BLOCK_BYTES;

		io->request.done = io_done;
		io->status = PENDING;
		if (!(io->is_write ? plx_nvme_write : plx_nvme_read)(
			    qpair, &ns, &io->request, io->iov, io->iov_count, lba,
			    io->bytes / RIG_BLOCK_BYTES, 0))
			io->status = PLX_NVME_PATH_DOWN;
	}
}

static void submit(unsigned count)
{
	plx_reactor_call(plx_reactor_at(1), submit_here, &count);
}

static void expect(unsigned count, uint16_t status)
{
	for (unsigned i = 0; i < count; i++) {
		AWAIT(ios[i].status != PENDING);
		CU_ASSERT_EQUAL(ios[i].status, status);
	}
}

/* Any number of pieces: some empty, some adjacent, and now and then one that needs a copy. */
static void scatter(struct io *io, uint64_t *seed)
{
	size_t at = (size_t)(io - ios) * 2 * IO_BYTES, left = io->bytes;

	io->iov_count = unit_random(seed) % 2 ? unit_random(seed) % MAX_PIECES + 1
					      : unit_random(seed) % 3 + 1;
	for (unsigned i = 0; i < io->iov_count; i++) {
		size_t bytes = i + 1 == io->iov_count ? left : unit_random(seed) % (left / 4 + 1);
		char *memory = unit_random(seed) % 32 ? registered : unregistered;

		io->iov[i] = (struct iovec){ memory + at, bytes };
		at += bytes + (unit_random(seed) % 8 ? 7 : 0);
		left -= bytes;
	}
}

static void write_and_read_back(uint64_t *seed)
{
	static uint64_t expected[IOS][IO_BYTES / sizeof(uint64_t)];
	static char found[IO_BYTES];

	for (unsigned i = 0; i < IOS; i++) {
		uint32_t most = (i % 2 ? PAGE : IO_BYTES) / RIG_BLOCK_BYTES;

		ios[i].bytes = (unit_random(seed) % most + 1) * RIG_BLOCK_BYTES;
		ios[i].is_write = true;
		for (size_t word = 0; word < ios[i].bytes / sizeof(uint64_t); word++)
			expected[i][word] = unit_random(seed);
		scatter(&ios[i], seed);
		plx_iov_scatter(ios[i].iov, ios[i].iov_count, 0, expected[i], ios[i].bytes);
	}
	submit(IOS);
	expect(IOS, 0);
	for (unsigned i = 0; i < IOS; i++) {
		ios[i].is_write = false;
		scatter(&ios[i], seed);
		plx_iov_zero(ios[i].iov, ios[i].iov_count, 0, ios[i].bytes);
	}
	submit(IOS);
	expect(IOS, 0);
	for (unsigned i = 0; i < IOS; i++) {
		plx_iov_gather(found, ios[i].iov, ios[i].iov_count, 0, ios[i].bytes);
		CU_ASSERT_FALSE(memcmp(found, expected[i], ios[i].bytes));
	}
}

static void set_page(struct io *io, char *memory, bool is_write)
{
	io->iov[0] = (struct iovec){ memory, PAGE };
	io->iov_count = 1;
	io->bytes = PAGE;
	io->is_write = is_write;
}

TEST(data_in_any_memory_and_any_pieces_is_read_back)
{
	uint64_t seed = 1;

	for (unsigned device = AMPLE; device <= CRAMPED; device++) {
		attach(device);
		for (uint64_t round = 0; round < unit_size(10, 300); round++)
			write_and_read_back(&seed);
		detach(device);
		CU_ASSERT_EQUAL(rdma_model_census(device).undrained, 0);
	}
}

TEST(memory_is_registered_as_it_comes_and_goes)
{
	struct plx_mem_region region = { aligned_alloc(PAGE, PAGE), PAGE };

	attach(AMPLE);
	int before = rdma_model_census(AMPLE).registrations;
	for (int refuses = 0; refuses < 2; refuses++) {
		rdma_model.refuses_memory = refuses;
		CU_ASSERT_FALSE(plx_mem_register(&region));
		rdma_model.refuses_memory = false;
		CU_ASSERT_EQUAL(rdma_model_census(AMPLE).registrations, before + !refuses);
		set_page(&ios[0], memset(registered, 'a' + refuses, PAGE), true);
		submit(1);
		expect(1, 0);
		set_page(&ios[0], region.base, false);
		submit(1);
		expect(1, 0);
		CU_ASSERT_FALSE(memcmp(region.base, registered, PAGE));
		plx_mem_unregister(&region);
		CU_ASSERT_EQUAL(rdma_model_census(AMPLE).registrations, before);
	}
	detach(AMPLE);
	free(region.base);
}

/* The read is answered after the write, and went inline, so it needs no acknowledgement. */
TEST(a_write_ends_only_when_the_device_has_finished_with_its_data)
{
	attach(AMPLE);
	set_page(&ios[0], registered, true);
	set_page(&ios[1], registered + PAGE, false);
	rdma_model.withholds_acks = true;
	submit(2);
	AWAIT(ios[1].status != PENDING);
	CU_ASSERT_EQUAL(ios[0].status, PENDING);
	rdma_model.withholds_acks = false;
	expect(2, 0);
	detach(AMPLE);
}

/* A user that holds nothing draws on the reserve, so each buffer has one of its own. */
struct hoarded {
	struct plx_iobuf_user user;
	void *buffer;
	size_t bytes;
	struct hoarded *next;
};

static void hoard_buffers(void *arg)
{
	struct hoarded **first = arg;

	for (size_t bytes = PLX_IOBUF_MAX_BYTES; bytes >= RIG_BLOCK_BYTES;) {
		struct hoarded *each = malloc(sizeof(*each));

		*each = (struct hoarded){ .bytes = bytes, .next = *first };
		plx_iobuf_user_init(&each->user, PLX_IOBUF_NESTED);
		each->buffer = plx_iobuf_get(&each->user, bytes, NULL);
		if (each->buffer) {
			*first = each;
		} else {
			free(each);
			bytes /= 2;
		}
	}
}

static void release_buffers(void *first)
{
	for (struct hoarded *each = first, *next; each; each = next) {
		next = each->next;
		plx_iobuf_put(&each->user, each->buffer, each->bytes);
		free(each);
	}
}

static void submit_fused(void *arg)
{
	struct io *io = arg;

	io->request.done = io_done;
	io->status = PENDING;
	CU_ASSERT(plx_nvme_compare_and_write(qpair, &ns, &io->request, io->iov, ns.num_blocks - 1,
					     1, 0));
}

TEST(a_fused_pair_stays_together_while_a_half_waits_for_a_buffer)
{
	/* The first pair finds zeroes, and the second what the first wrote. */
	char *halves[] = { memset(unregistered, 0, PAGE), memset(registered, 'a', PAGE) };
	struct iovec block = { NULL, RIG_BLOCK_BYTES };

	attach(AMPLE);
	for (unsigned copied = 0; copied < 2; copied++) {
		struct hoarded *hoard = NULL;

		ios[1].iov[0] = ios[1].iov[1] = block;
		ios[1].iov[copied].iov_base = halves[0];
		ios[1].iov[!copied].iov_base = halves[1];
		plx_reactor_call(plx_reactor_at(1), hoard_buffers, &hoard);
		plx_reactor_call(plx_reactor_at(1), submit_fused, &ios[1]);
		set_page(&ios[0], registered, true);
		submit(1);
		expect(1, 0);
		CU_ASSERT_EQUAL(ios[1].status, PENDING);
		plx_reactor_call(plx_reactor_at(1), release_buffers, hoard);
		expect(2, 0);
	}
	detach(AMPLE);
}

TEST(a_failure_to_connect_names_its_cause)
{
	static const struct {
		const char *target, *cause;
		bool refuses_memory;
	} cases[] = {
		{ "traddr:127.70.1.1 trsvcid:4421", "nothing listens" },
		{ "traddr:127.70.7.1 trsvcid:4420", "no RDMA device" },
		{ "traddr:127.70.1.1", "RDMA needs an address and a port" },
		{ "traddr:127.70.1.1 trsvcid:4420", "locked memory", true },
		{ "traddr:127.70.5.1 trsvcid:4420", "out of resources" },
	};
	struct plx_error error;

	rdma_model_plug(5, &(struct rdma_model_limits){ 8, 1, 64, .read_depth = 1 });
	rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, 5);
	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++) {
		rdma_model.refuses_memory = cases[i].refuses_memory;
		CU_ASSERT(try_attach(AMPLE, cases[i].target, &error) < 0);
		CU_ASSERT_PTR_NOT_NULL(strstr(error.hint, cases[i].cause));
		check_nothing_is_left(AMPLE);
	}
}

static void submit_with_the_model_held(void)
{
	rdma_model.is_held = true;
	rdma_model_census(TARGET); /* waits for the turn that is under way */
	for (unsigned i = 0; i < IOS; i++)
		set_page(&ios[i], (i % 3 ? registered : unregistered) + (size_t)i * PAGE, i % 2);
	submit(IOS);
}

TEST(when_the_target_hangs_up_io_ends_once_and_a_reset_recovers)
{
	struct plx_error error;
	uint64_t seed = 2;

	attach(AMPLE);
	submit_with_the_model_held();
	rig_call("nvmf_subsystem_remove_listener", RIG_LISTENER, TARGET);
	rdma_model.is_held = false;
	expect(IOS, PLX_NVME_PATH_DOWN);
	CU_ASSERT(plx_nvme_reset(ctrlr, &error) < 0);
	rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, TARGET);
	CU_ASSERT_FALSE_FATAL(plx_nvme_reset(ctrlr, &error));
	write_and_read_back(&seed);
	detach(AMPLE);
	CU_ASSERT_EQUAL(rdma_model_census(AMPLE).undrained, 0);
}

TEST(its_own_device_may_go_and_come_back)
{
	struct plx_error error;
	uint64_t seed = 3;

	rdma_model_plug(SPARE, &rdma_model_ample);
	attach(SPARE);
	submit_with_the_model_held();
	rdma_model_unplug(SPARE);
	rdma_model.is_held = false;
	expect(IOS, PLX_NVME_PATH_DOWN);
	AWAIT(!rdma_model_is_open(SPARE) && !rdma_model_census(SPARE).ids);
	check_nothing_is_left(SPARE);
	rdma_model_plug(SPARE, &cramped);
	CU_ASSERT_FALSE_FATAL(plx_nvme_reset(ctrlr, &error));
	write_and_read_back(&seed);
	detach(SPARE);
}

int main(void)
{
	struct plx_error error = { 0 };

	unit_start_reactors(2);
	rig_require(!plx_components_init(&error), error.hint);
	registered = plx_dma_alloc(sizeof(unregistered), PAGE, PLX_NUMA_ANY);
	rdma_model_plug(TARGET, &rdma_model_ample);
	rdma_model_plug(AMPLE, &rdma_model_ample);
	rdma_model_plug(CRAMPED, &cramped);
	rig_call("bdev_malloc_create", "{'name': 'ram', 'num_blocks': 4096, 'block_size': 512}");
	rig_call("nvmf_create_transport", "{'trtype': 'RDMA', 'max_srq_depth': 256}");
	rig_call("nvmf_create_subsystem", "{'nqn': '" RIG_NQN "', 'allow_any_host': true}");
	rig_call("nvmf_subsystem_add_ns",
		 "{'nqn': '" RIG_NQN "', 'namespace': {'bdev_name': 'ram'}}");
	rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, TARGET);

	int result = unit_run("rdma_initiator");
	plx_components_fini();
	plx_reactors_stop();
	return result;
}
