/* Compare-and-write: that its emulation excludes every other write, and what a native one gets. */
/* uses: bdev module/bdev/split test/support/bdev_rig.c */
#include "../support/bdev_rig.h"
#include "unit.h"

#include <string.h>

struct pair {
	struct request request;
	struct iovec iov[2];
	uint8_t data[2][2 * RIG_BLOCK];
};

static enum plx_io_status start_pair(struct user *user, struct pair *pair, uint64_t offset_blocks,
				     uint64_t blocks, uint8_t expected, uint8_t wanted)
{
	for (int i = 0; i < 2; i++)
		pair->iov[i] = (struct iovec){ memset(pair->data[i], i ? wanted : expected,
						      sizeof(pair->data[i])),
					       blocks * RIG_BLOCK };
	pair->request.io = (struct plx_bdev_io){ .type = PLX_IO_COMPARE_AND_WRITE,
						 .iov = pair->iov,
						 .iov_count = 2,
						 .offset_blocks = offset_blocks,
						 .num_blocks = blocks };
	return user_submit(user, &pair->request);
}

static bool has_seen_a_read(void *arg)
{
	return ((volatile struct mock *)arg)->submits[PLX_IO_READ];
}

/* Long enough for many retries. A loaded machine can only make the test see less. */
static void give_it_time(void)
{
	plx_task_sleep(5000);
}

TEST(it_waits_for_a_write_from_before_the_first_one)
{
	static struct mock mock;
	uint8_t ones[RIG_BLOCK];
	struct request write;
	struct pair pair;
	struct user user;

	mock_create(&mock, "mock", 1024, (struct plx_bdev_limits){ PLX_IO_READ_WRITE });
	user_open(&user, "mock", 0);
	mock.holds = true;
	user_start(&user, &write, PLX_IO_WRITE, 5, 1, memset(ones, 1, sizeof(ones)));
	start_pair(&user, &pair, 5, 1, 1, 2);
	give_it_time();
	CU_ASSERT_EQUAL(mock.submits[PLX_IO_READ], 0);
	mock_release(&mock);
	CU_ASSERT_EQUAL(request_wait(&pair.request), PLX_IO_OK);
	CU_ASSERT_EQUAL(mock.data[5 * (size_t)RIG_BLOCK], 2);
	CU_ASSERT(pair.request.io.type == PLX_IO_COMPARE_AND_WRITE &&
		  pair.request.io.iov == pair.iov && pair.request.io.iov_count == 2);
	user_close(&user);
	mock_delete(&mock);
}

TEST(only_writes_to_its_blocks_wait_and_a_removal_ends_them)
{
	static struct mock mock;
	uint8_t block[RIG_BLOCK] = { 0 };
	struct request near, far;
	struct plx_error error;
	struct pair pair, second;
	struct user user;

	mock_create(&mock, "mock", 1024, (struct plx_bdev_limits){ PLX_IO_READ_WRITE });
	user_open(&user, "mock", 0);
	mock.holds = true;
	start_pair(&user, &pair, 127, 2, 0, 2);
	CU_ASSERT(!plx_task_wait_until(has_seen_a_read, &mock, RIG_DEADLINE_MS));
	user_start(&user, &near, PLX_IO_WRITE_ZEROES, 128, 1, NULL);
	user_start(&user, &far, PLX_IO_WRITE, 512, 1, block);
	start_pair(&user, &second, 127, 1, 0, 3);
	give_it_time();
	CU_ASSERT_EQUAL(mock.submits[PLX_IO_WRITE], 1);
	CU_ASSERT_EQUAL(mock.submits[PLX_IO_READ], 1);

	plx_bdev_unregister(&mock.bdev);
	CU_ASSERT_EQUAL(request_wait(&near), PLX_IO_GONE);
	CU_ASSERT_EQUAL(request_wait(&second.request), PLX_IO_GONE);
	mock_release(&mock);
	CU_ASSERT_EQUAL(request_wait(&pair.request), PLX_IO_GONE);
	CU_ASSERT_EQUAL(request_wait(&far), PLX_IO_OK);
	user_close(&user);
	CU_ASSERT(!plx_bdev_wait_removed("mock", &error));
}

static void answer_read(struct plx_timer *timer)
{
	plx_bdev_complete(plx_container_of(timer, struct plx_bdev_io, scratch), PLX_IO_OK);
}

/* A disk of one byte, for any reactor. It answers a read long after it has made it. */
static enum plx_io_status dawdle(void *context, struct plx_bdev_io *io)
{
	static _Atomic uint8_t medium;
	struct plx_timer *timer = (struct plx_timer *)io->scratch;

	if (io->type == PLX_IO_WRITE) {
		medium = *(uint8_t *)io->iov->iov_base;
		return PLX_IO_OK;
	}
	memset(io->iov->iov_base, medium, io->iov->iov_len);
	*timer = (struct plx_timer){ answer_read };
	plx_timer_start(timer, 300);
	return PLX_IO_PENDING;
}

/*
 * One core turns 1 into 2 while another writes 3. In either order the block ends as 3; only a write
 * that came between the compare and its write would leave a 2.
 */
TEST(another_users_write_on_another_core_never_comes_between)
{
	static const struct plx_bdev_ops ops = { .submit = dawdle };
	static struct plx_bdev bdev = { { "m", "", .num_blocks = 64, .block_size = RIG_BLOCK },
					{ PLX_IO_READ_WRITE },
					&ops,
					.skips_examine = true };
	uint8_t block[RIG_BLOCK];
	struct plx_error error;
	struct user users[2];
	struct request write;
	struct pair pair;
	unsigned wins = 0;
	uint64_t seed = 1;

	CU_ASSERT_FATAL(!plx_bdev_register(&bdev, &error));
	rig_call("bdev_split_create", "{'base_bdev':'m','split_count':2}");
	for (unsigned i = 0; i < 2; i++)
		user_open(&users[i], "mp1", i);
	for (uint64_t round = unit_size(50, 5000); round; round--) {
		user_do(&users[0], PLX_IO_WRITE, 0, 1, memset(block, 1, sizeof(block)));
		start_pair(&users[0], &pair, 0, 1, 1, 2);
		if (unit_random(&seed) % 2)
			plx_task_sleep(1);
		user_start(&users[1], &write, PLX_IO_WRITE, 0, 1, memset(block, 3, sizeof(block)));
		wins += request_wait(&pair.request) == PLX_IO_OK;
		CU_ASSERT_EQUAL(request_wait(&write), PLX_IO_OK);
		user_do(&users[0], PLX_IO_READ, 0, 1, block);
		CU_ASSERT_EQUAL(block[0], 3);
	}
	CU_ASSERT(wins > 0);
	for (unsigned i = 0; i < 2; i++)
		user_close(&users[i]);
	CU_ASSERT(!plx_bdev_delete("m", &ops, &error));
}

static unsigned native_submits[PLX_IO_TYPE_COUNT];

static enum plx_io_status native_submit(void *context, struct plx_bdev_io *io)
{
	native_submits[io->type]++;
	return io->type == PLX_IO_FLUSH || io->iov_count == 2 ? PLX_IO_OK : PLX_IO_FAILED;
}

TEST(a_driver_that_has_it_gets_it_whole_or_not_at_all)
{
	static const struct plx_bdev_ops ops = { .submit = native_submit };
	static struct plx_bdev bdev = {
		.info = { "native", "", .num_blocks = 64, .block_size = RIG_BLOCK,
			  .has_write_cache = true },
		.limits = { PLX_IO_ALL_TYPES | PLX_IO_BIT(PLX_IO_COMPARE_AND_WRITE),
			    .max_bytes = RIG_BLOCK, .boundary_blocks = 8,
			    .max_compare_and_write_blocks = 2 },
		.ops = &ops,
		.skips_examine = true,
	};
	struct plx_error error;
	struct pair pair;
	struct user user;

	CU_ASSERT_FATAL(!plx_bdev_register(&bdev, &error));
	user_open(&user, "native", 0);
	CU_ASSERT_EQUAL(start_pair(&user, &pair, 7, 2, 0, 1), PLX_IO_UNSUPPORTED);
	CU_ASSERT_EQUAL(start_pair(&user, &pair, 0, 3, 0, 1), PLX_IO_UNSUPPORTED);
	CU_ASSERT_EQUAL(start_pair(&user, &pair, 0, 2, 0, 1), PLX_IO_OK);
	pair.request.io.flags = PLX_IO_FUA;
	user_submit(&user, &pair.request);
	CU_ASSERT_EQUAL(request_wait(&pair.request), PLX_IO_OK);
	CU_ASSERT_EQUAL(native_submits[PLX_IO_COMPARE_AND_WRITE], 2);
	CU_ASSERT_EQUAL(native_submits[PLX_IO_FLUSH], 1);
	user_close(&user);
	CU_ASSERT(!plx_bdev_delete("native", &ops, &error));
}

int main(void)
{
	rig_start();
	return unit_run("bdev_guard");
}
