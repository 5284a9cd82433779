/* What the block layer costs an I/O, and how closely a rate limit holds over two cores. */
/* uses: bdev module/bdev/malloc module/bdev/null module/bdev/split test/support/bdev_rig.c */
#include "../support/bdev_rig.h"

#include <stdio.h>

enum { BLOCKS = 64, BATCH = 100000, ROUNDS = 50, DEPTH = 32, SETTLE_US = 200000, RUN_US = 2000000 };

static _Alignas(4096) char buffer[4096];
static const struct iovec iov = { buffer, sizeof(buffer) };
static const struct plx_bdev_io one_read = { PLX_IO_READ, PLX_IO_OWN_BUFFER, 1, &iov,
					     .num_blocks = 1 };

struct load {
	struct user user;
	uint64_t best_ticks;
	struct slot {
		struct plx_bdev_io io;
		struct load *load;
	} slots[DEPTH];
	unsigned depth;
};

static void time_batch(void *arg)
{
	struct load *load = arg;
	struct plx_bdev_io io = one_read;
	uint64_t began = plx_ticks();

	for (int i = 0; i < BATCH; i++) {
		io.offset_blocks = i % BLOCKS;
		plx_bdev_submit(load->user.channel, &io);
	}
	load->best_ticks = plx_min(load->best_ticks, plx_ticks() - began);
}

static void report_cost(const char *what, const char *name)
{
	struct load load = { .best_ticks = UINT64_MAX };

	user_open(&load.user, name, 0);
	for (int i = 0; i < ROUNDS; i++)
		plx_reactor_call(load.user.reactor, time_batch, &load);
	user_close(&load.user);
	printf("%-44s %6.1f ticks an I/O\n", what, (double)load.best_ticks / BATCH);
}

/* Until the limit holds it back. A reset ends the run. */
static void read_on(struct plx_bdev_io *io, enum plx_io_status status)
{
	while (status == PLX_IO_OK)
		status = plx_bdev_submit(((struct slot *)io)->load->user.channel, io);
}

static void start_load(void *arg)
{
	struct load *load = arg;

	for (unsigned i = 0; i < load->depth; i++) {
		load->slots[i] = (struct slot){ one_read, load };
		load->slots[i].io.done = read_on;
		read_on(&load->slots[i].io, PLX_IO_OK);
	}
}

static void report_limit(const char *limit, double ios_per_second, unsigned depth)
{
	struct load loads[2] = { { .depth = depth }, { .depth = depth } };

	rig_call("bdev_null_create", "{'name':'q','num_blocks':1,'block_size':4096}");
	rig_call("bdev_set_qos_limit", "{'name':'q',%s}", limit);
	for (unsigned i = 0; i < 2; i++) {
		user_open(&loads[i].user, "q", i);
		plx_reactor_call(loads[i].user.reactor, start_load, &loads[i]);
	}
	plx_task_sleep(SETTLE_US);
	uint64_t ios = rig_stat("q", "num_read_ops"), began = plx_ticks();
	plx_task_sleep(RUN_US);
	ios = rig_stat("q", "num_read_ops") - ios;
	double seconds = (double)plx_ticks_to_ns(plx_ticks() - began) / 1e9;

	plx_bdev_reset(loads[0].user.handle, NULL);
	for (unsigned i = 0; i < 2; i++)
		user_close(&loads[i].user);
	rig_call("bdev_null_delete", "{'name':'q'}");
	printf("%-30s depth %2u x 2  %+.2f%%\n", limit, depth,
	       ((double)ios / seconds / ios_per_second - 1) * 100);
}

int main(void)
{
	rig_start();
	rig_call("bdev_null_create", "{'name':'n','num_blocks':%d,'block_size':4096}", BLOCKS);
	rig_call("bdev_malloc_create", "{'name':'m','num_blocks':%d,'block_size':4096}", BLOCKS);
	report_cost("null", "n");
	report_cost("malloc, 4 KiB in the cache", "m");
	rig_call("bdev_split_create", "{'base_bdev':'n','split_count':1}");
	report_cost("a split of null", "np0");
	rig_call("bdev_set_qos_limit", "{'name':'np0','rw_ios_per_sec':1000000000000}");
	report_cost("the same under a limit that is not reached", "np0");

	report_limit("'rw_ios_per_sec':20000", 20000, 1);
	report_limit("'rw_ios_per_sec':20000", 20000, DEPTH);
	report_limit("'rw_ios_per_sec':2000000", 2000000, DEPTH);
	report_limit("'r_mbytes_per_sec':100", 100 * 256, DEPTH);
	return 0;
}
