/*
 * What the PCIe driver costs: random 4 KiB reads on one core, from a controller that is modelled on
 * another and moves no data.
 *
 *   nvme_pcie_bench [DEPTH [QUEUES [SECONDS]]]       (128 reads on each of 1 queue, for 2 s)
 */
/* uses: nvme test/support/nvme_model.c */
#include "../support/nvme_model.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	MAX_QUEUES = 4,
	MAX_DEPTH = 1023,
	READ_BLOCKS = 4096 / MODEL_BLOCK_BYTES,
	DISK_READS = 1 << 28
};

struct reader {
	struct plx_nvme_request request;
	struct plx_nvme_qpair *qpair;
	struct iovec iov;
};

struct sample {
	uint64_t reads, ticks, busy_ticks;
};

static struct reader readers[MAX_QUEUES * MAX_DEPTH];
static size_t reader_count;
static struct plx_nvme_ns ns;
static uint64_t reads, seed = 1;
static bool is_stopping;

static void give_up(const char *why)
{
	fprintf(stderr, "%s\n", why);
	exit(1);
}

static void start_read(struct reader *reader)
{
	seed = seed * UINT64_C(6364136223846793005) + 1;
	uint64_t lba = (seed >> 32) % DISK_READS * READ_BLOCKS;

	if (!plx_nvme_read(reader->qpair, &ns, &reader->request, &reader->iov, 1, lba, READ_BLOCKS,
			   0))
		give_up("The controller went down.");
}

static void read_done(struct plx_nvme_request *request, uint16_t status)
{
	if (is_stopping)
		return;
	if (status)
		give_up(plx_nvme_status_text(status));
	reads++;
	start_read(plx_container_of(request, struct reader, request));
}

static void start_all(void *arg)
{
	for (size_t i = 0; i < reader_count; i++)
		start_read(&readers[i]);
}

static void stop_all(void *arg)
{
	is_stopping = true;
}

static void take_sample(void *arg)
{
	struct plx_reactor_stats stats;

	plx_reactor_get_stats(&stats);
	*(struct sample *)arg = (struct sample){ reads, plx_ticks(), stats.busy_ticks };
}

static void measure(unsigned seconds)
{
	struct plx_reactor *reactor = plx_reactor_at(0);
	struct sample before, after;

	plx_reactor_call(reactor, start_all, NULL);
	plx_task_sleep(200000);
	plx_reactor_call(reactor, take_sample, &before);
	plx_task_sleep(seconds * UINT64_C(1000000));
	plx_reactor_call(reactor, take_sample, &after);
	plx_reactor_call(reactor, stop_all, NULL);
	double count = (double)(after.reads - before.reads);
	printf("%.1f million reads a second; %.0f cycles each, %.0f without waits for the model "
	       "(a clock of %.2f GHz)\n",
	       count * 1e3 / (double)plx_ticks_to_ns(after.ticks - before.ticks),
	       (double)(after.ticks - before.ticks) / count,
	       (double)(after.busy_ticks - before.busy_ticks) / count,
	       (double)plx_ticks_per_second() / 1e9);
}

static unsigned number(int argc, char **argv, int at, unsigned otherwise, unsigned most)
{
	unsigned long value = at < argc ? strtoul(argv[at], NULL, 10) : otherwise;

	if (!value || value > most)
		give_up("Usage: nvme_pcie_bench [DEPTH (to 1023) [QUEUES (to 4) [SECONDS]]]");
	return value;
}

static void choose_cpus(struct plx_reactor_config *reactor, struct model *model)
{
	cpu_set_t allowed;
	int cpus[2], count = 0;

	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (int cpu = 0; cpu < CPU_SETSIZE && count < 2; cpu++) {
		if (CPU_ISSET(cpu, &allowed))
			cpus[count++] = cpu;
	}
	if (count < 2)
		give_up("This needs two CPUs.");
	plx_cpuset_add(&reactor->cpus, cpus[0]);
	model->cpu = cpus[1];
}

int main(int argc, char **argv)
{
	unsigned depth = number(argc, argv, 1, 128, MAX_DEPTH);
	unsigned queues = number(argc, argv, 2, 1, MAX_QUEUES),
		 seconds = number(argc, argv, 3, 2, 3600);
	struct model model = { .max_queue_entries = 4096,
			       .num_blocks = (uint64_t)DISK_READS * READ_BLOCKS,
			       .ns_count = 1 };
	struct plx_reactor_config reactor = { 0 };
	struct plx_nvme_qpair *qpairs[MAX_QUEUES];
	struct plx_nvme_options options;
	struct plx_nvme_ctrlr *ctrlr;
	struct plx_error error;

	choose_cpus(&reactor, &model);
	plx_nvme_options_init(&options);
	options.io_queue_size = plx_max(options.io_queue_size, depth + 1);
	plx_control_lock();
	if (plx_env_init(&(struct plx_env_options){ .memory_mib = 64 }, &error) ||
	    plx_reactors_start(&reactor, 1, &error))
		give_up(error.hint);
	model_start(&model);
	if (plx_nvme_attach(&model.trid, &options, &ctrlr, &error))
		give_up(error.hint);
	ns = *plx_nvme_ns_at(ctrlr, 0);
	for (unsigned queue = 0; queue < queues; queue++) {
		char *buffers = plx_dma_alloc(depth * PLX_PAGE_BYTES, PLX_PAGE_BYTES, PLX_NUMA_ANY);

		if (!buffers ||
		    plx_nvme_qpair_open(ctrlr, plx_reactor_at(0), &qpairs[queue], &error))
			give_up(buffers ? error.hint : "There is no memory for the buffers.");
		for (unsigned i = 0; i < depth; i++)
			readers[reader_count++] =
				(struct reader){ { read_done },
						 qpairs[queue],
						 { buffers + i * PLX_PAGE_BYTES, PLX_PAGE_BYTES } };
	}
	measure(seconds);
	for (unsigned queue = 0; queue < queues; queue++)
		plx_nvme_qpair_close(qpairs[queue]);
	plx_nvme_detach(ctrlr);
	model_stop(&model);
	plx_reactors_stop();
	return 0;
}
