/* Random I/O of every type and shape, on every kind of device, against a copy kept in memory. */
/* uses: bdev module/bdev/malloc module/bdev/aio module/bdev/uring module/bdev/split */
/* uses: module/bdev/delay module/bdev/error test/support/bdev_rig.c */
#include "../support/bdev_rig.h"
#include "unit.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The I/Os of a round are in flight together, each in a zone of its own. */
enum {
	ZONES = 6,
	ZONE_BLOCKS = 2304,
	ZONE_BYTES = ZONE_BLOCKS * RIG_BLOCK,
	DISK_BLOCKS = ZONES * ZONE_BLOCKS,
	DISK_BYTES = DISK_BLOCKS * RIG_BLOCK,
	MAX_SEGMENTS = 1200,
	GAP_BYTES = 4096,
};

static struct zone {
	struct request request;
	enum plx_io_status expected;
	struct iovec iov[MAX_SEGMENTS];
	_Alignas(4096) uint8_t memory[ZONE_BYTES + MAX_SEGMENTS * GAP_BYTES];
} zones[ZONES];
static uint8_t model[DISK_BYTES], noise[2 * ZONE_BYTES], seen[DISK_BYTES];
static uint64_t seed = 1;

static uint64_t below(uint64_t limit)
{
	return unit_random(&seed) % limit;
}

/* Whole pages, whole sectors or any bytes; few segments or many; some of them empty. */
static uint32_t scatter(struct zone *zone, size_t bytes)
{
	static const size_t grains[] = { 4096, 512, 4, 1 };
	size_t grain = grains[below(4)], most = (size_t)1 << below(12), count = 0;
	uint8_t *at = zone->memory;

	for (most = plx_min(most, MAX_SEGMENTS); bytes; count++) {
		size_t length = (below(2 * bytes / (most - count) / grain + 2)) * grain;

		if (count + 1 == most || length > bytes)
			length = bytes;
		at += below(2) * below(GAP_BYTES / grain + 1) * grain;
		zone->iov[count] = (struct iovec){ at, length };
		at += length;
		bytes -= length;
	}
	return count;
}

static void prepare_compare_and_write(struct zone *zone, uint8_t *data, size_t bytes)
{
	zone->iov[0] = (struct iovec){ memcpy(zone->memory, data, bytes), bytes };
	zone->iov[1] = (struct iovec){ noise + below(ZONE_BYTES), bytes };
	zone->request.io.iov_count = 2;
	if (below(2)) {
		memcpy(data, zone->iov[1].iov_base, bytes);
	} else {
		zone->memory[below(bytes)] ^= 1;
		zone->expected = PLX_IO_MISCOMPARE;
	}
}

static void prepare(struct zone *zone, const struct plx_bdev_info *info)
{
	struct plx_bdev_io *io = &zone->request.io;
	uint64_t blocks = 1 + below(below(8) ? 64 : ZONE_BLOCKS);
	size_t bytes = blocks * RIG_BLOCK;

	*io = (struct plx_bdev_io){
		.type = below(2) ? below(2) : below(PLX_IO_TYPE_COUNT),
		.flags = (below(16) ? 0 : PLX_IO_FUA) | (below(2) ? 0 : PLX_IO_MAY_UNMAP),
		.offset_blocks = (zone - zones) * ZONE_BLOCKS + below(ZONE_BLOCKS - blocks + 1),
		.num_blocks = blocks,
		.iov = zone->iov,
		.iov_count = scatter(zone, bytes),
	};
	uint8_t *data = model + io->offset_blocks * RIG_BLOCK;

	zone->expected = PLX_IO_OK;
	if (io->type == PLX_IO_COMPARE_AND_WRITE) {
		prepare_compare_and_write(zone, data, bytes);
		return;
	}
	if (io->type == PLX_IO_UNMAP && !info->can_unmap)
		zone->expected = PLX_IO_UNSUPPORTED;
	else if (io->type == PLX_IO_UNMAP || io->type == PLX_IO_WRITE_ZEROES)
		memset(data, 0, bytes);
	else if (io->type == PLX_IO_WRITE)
		memcpy(data, noise + below(ZONE_BYTES), bytes);
	plx_iov_scatter(io->iov, io->iov_count, 0, io->type == PLX_IO_READ ? noise + 1 : data,
			bytes);
	if (io->type == PLX_IO_COMPARE && below(2)) {
		size_t wrong = below(bytes);

		plx_iov_scatter(io->iov, io->iov_count, wrong, &(uint8_t){ ~data[wrong] }, 1);
		zone->expected = PLX_IO_MISCOMPARE;
	}
}

static void verify(struct zone *zone)
{
	const struct plx_bdev_io *io = &zone->request.io;

	CU_ASSERT_EQUAL(request_wait(&zone->request), zone->expected);
	if (io->type != PLX_IO_READ)
		return;
	size_t bytes = plx_iov_gather(seen, io->iov, io->iov_count, 0, SIZE_MAX);
	CU_ASSERT(!memcmp(seen, model + io->offset_blocks * RIG_BLOCK, bytes));
}

/* The device holds zeroes at first. */
static void exercise(const char *name, unsigned reactors)
{
	struct user users[2] = { 0 };

	memset(model, 0, sizeof(model));
	for (unsigned i = 0; i < reactors; i++)
		user_open(&users[i], name, i);
	for (uint64_t round = unit_size(25, 2000); round; round--) {
		for (int i = 0; i < ZONES; i++)
			prepare(&zones[i], plx_bdev_info(users[0].handle));
		for (int i = 0; i < ZONES; i++)
			user_submit(&users[below(reactors)], &zones[i].request);
		for (int i = 0; i < ZONES; i++)
			verify(&zones[i]);
	}
	CU_ASSERT_EQUAL(user_do(&users[0], PLX_IO_READ, 0, DISK_BLOCKS, seen), PLX_IO_OK);
	CU_ASSERT(!memcmp(seen, model, DISK_BYTES));
	for (unsigned i = 0; i < reactors; i++)
		user_close(&users[i]);
	CU_ASSERT_EQUAL(rig_buffer_bytes(), 0);
}

TEST(drivers_with_limits)
{
	static const struct plx_bdev_limits limits[] = {
		{ PLX_IO_ALL_TYPES },
		{ PLX_IO_READ_WRITE },
		{ PLX_IO_READ_WRITE | PLX_IO_BIT(PLX_IO_FLUSH), .alignment = 512,
		  .max_segments = 3 },
		{ PLX_IO_ALL_TYPES, .alignment = 4, .needs_page_list = true, .max_bytes = 131072,
		  .boundary_blocks = 100, .max_unmap_blocks = 7, .max_zeroes_blocks = 33 },
		{ PLX_IO_READ_WRITE, .max_bytes = 1024, .max_segments = 1 },
	};
	static struct mock mock;

	for (size_t i = 0; i < PLX_COUNT_OF(limits); i++) {
		mock_create(&mock, "mock", DISK_BLOCKS, limits[i]);
		mock.chaos_seed = unit_random(&seed);
		mock.depth = i % 2 ? 2 : 0;
		exercise("mock", 1);
		CU_ASSERT(!memcmp(mock.data, model, DISK_BYTES));
		mock_delete(&mock);
	}
}

TEST(ram_disk)
{
	rig_call("bdev_malloc_create", "{'name':'m','num_blocks':%d,'block_size':512}",
		 DISK_BLOCKS);
	exercise("m", 2);
	rig_call("bdev_malloc_delete", "{'name':'m'}");
}

TEST(a_tall_stack_under_a_limit)
{
	static struct mock mock;

	mock_create(&mock, "b", 2 * (uint64_t)DISK_BLOCKS,
		    (struct plx_bdev_limits){ PLX_IO_READ_WRITE, .alignment = 512 });
	mock.chaos_seed = 7;
	rig_call("bdev_split_create", "{'base_bdev':'b','split_count':2}");
	rig_call("bdev_error_create", "{'base_name':'bp1'}");
	rig_call("bdev_delay_create",
		 "{'base_bdev_name':'EE_bp1','name':'d','avg_read_latency':20,"
		 "'p99_read_latency':500,'avg_write_latency':0,'p99_write_latency':90}");
	rig_call("bdev_error_inject_error",
		 "{'name':'EE_bp1','io_type':'all','error_type':'nomem','num':20}");
	rig_call("bdev_set_qos_limit", "{'name':'bp1','rw_mbytes_per_sec':100}");
	exercise("d", 1);
	CU_ASSERT(!memcmp(mock.data + DISK_BYTES, model, DISK_BYTES));
	CU_ASSERT(!mock.data[0] && !memcmp(mock.data, mock.data + 1, DISK_BYTES - 1));
	mock_delete(&mock);
}

/* Sees the result in the file itself too. */
static void exercise_file(const char *driver, int fd, const char *more)
{
	char method[32];

	CU_ASSERT_FATAL(fd >= 0 && !ftruncate(fd, DISK_BYTES));
	snprintf(method, sizeof(method), "bdev_%s_create", driver);
	int code = rig_try(method, "{'name':'f','filename':'/proc/self/fd/%d','block_size':512%s}",
			   fd, more);
	if (code == -EPERM || code == -ENOSYS || code == PLX_RPC_METHOD_NOT_FOUND) {
		printf("skipped: %s is forbidden here, or was not built\n", driver);
	} else {
		exercise("f", 2);
		snprintf(method, sizeof(method), "bdev_%s_delete", driver);
		rig_call(method, "{'name':'f'}");
		CU_ASSERT(pread(fd, seen, DISK_BYTES, 0) == DISK_BYTES);
		CU_ASSERT(!memcmp(seen, model, DISK_BYTES));
	}
	close(fd);
}

static int disk_file(void)
{
	char path[] = "/var/tmp/pollux-test-XXXXXX";
	int fd = mkstemp(path);

	unlink(path);
	return fd;
}

TEST(aio)
{
	exercise_file("aio", disk_file(), "");
	exercise_file("aio", disk_file(), ",'fallocate':false");
	exercise_file("aio", memfd_create("disk", MFD_CLOEXEC), "");
}

TEST(uring)
{
	exercise_file("uring", disk_file(), "");
	exercise_file("uring", memfd_create("disk", MFD_CLOEXEC), "");
}

int main(void)
{
	for (size_t i = 0; i < sizeof(noise); i++)
		noise[i] = unit_random(&seed);
	rig_start();
	return unit_run("bdev_model");
}
