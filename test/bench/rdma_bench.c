/*
 * What the RDMA target costs: random 4 KiB I/O to a null disk on one core. The device and the host
 * are modelled on another core, and move commands and responses but no data.
 *
 *   rdma_bench [DEPTH [QUEUES [SECONDS]]]       (32 commands on each of 1 queue, for 2 s)
 */
/* uses: module/nvmf/rdma module/bdev/null test/support/rdma_*.c */
#include "../support/rdma_rig.h"

#include <pollux/rpc.h>

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum { SHARED = 1, UNSHARED, MAX_QUEUES = 64, MAX_DEPTH = 128, IO_BYTES = 4096, DISK_IOS = 1 << 28 };
enum { WARM_UP_US = 200000 };

struct sample {
	uint64_t ticks, busy_ticks, ios;
	struct rdma_model_calls calls;
};

static struct host admin, hosts[MAX_QUEUES];
static unsigned depth, queues, seconds;
static uint64_t ios, seed = 1;

static void submit(struct host *host, uint8_t opcode)
{
	struct plx_nvme_sqe *sqe = host_capsule(host);

	seed = seed * UINT64_C(6364136223846793005) + 1;
	*sqe = host_io(host, opcode, 1, (seed >> 32) % DISK_IOS * (IO_BYTES / RIG_BLOCK_BYTES),
		       IO_BYTES);
	/* As Linux does, which sends a small write in its capsule. */
	if (opcode == PLX_NVME_IO_WRITE)
		sqe->sgl = (struct plx_nvme_sgl){ 0, IO_BYTES, .type = PLX_NVME_SGL_DATA_OFFSET };
	host_post(host, sizeof(*sqe) + (opcode == PLX_NVME_IO_WRITE ? IO_BYTES : 0));
}

static void drive(uint8_t opcode, uint64_t us)
{
	for (uint64_t end = plx_ticks() + plx_ticks_from_us(us); plx_ticks() < end;) {
		rdma_model_turn();
		for (struct host *host = hosts; host < hosts + queues; host++) {
			for (; host_poll(host); ios++) {
				rig_require(!host->response.status, "A command failed.");
				submit(host, opcode);
			}
			rig_require(!host->is_lost, "A connection was lost.");
		}
	}
}

static void take_sample(void *arg)
{
	struct plx_reactor_stats stats;

	plx_reactor_get_stats(&stats);
	*(struct sample *)arg = (struct sample){ plx_ticks(), stats.busy_ticks, ios, rdma_model_calls };
}

static void report(const char *name, const struct sample *before, const struct sample *after)
{
	double count = (double)(after->ios - before->ios);
	double busy = (double)(after->busy_ticks - before->busy_ticks) / count;
	double in_verbs = (double)(after->calls.ticks - before->calls.ticks) / count;
	double sends = (double)(after->calls.sends - before->calls.sends) / count;
	double receives = (double)(after->calls.receives - before->calls.receives) / count;
	double polls = (double)(after->calls.polls - before->calls.polls) / count;

	printf("%-14s %7.0f %7.0f %7.3f %7.3f %8.3f %7.3f %9.3f %8.2f\n", name, busy - in_verbs, busy,
	       sends + receives + polls, sends, receives, polls,
	       (double)(after->calls.signalled - before->calls.signalled) / count,
	       count * 1e3 / (double)plx_ticks_to_ns(after->ticks - before->ticks));
}

static void measure(const char *name, unsigned device, uint8_t opcode)
{
	struct sample before, after;

	host_connect(&admin, device, NULL, 0, 32);
	for (unsigned i = 0; i < queues; i++)
		host_connect(&hosts[i], device, &admin, i + 1, MAX_DEPTH);
	rdma_model.is_held = rdma_model.skips_data = true;
	for (unsigned i = 0; i < queues * depth; i++)
		submit(&hosts[i % queues], opcode);
	drive(opcode, WARM_UP_US);
	plx_reactor_call(plx_reactor_at(0), take_sample, &before);
	drive(opcode, seconds * UINT64_C(1000000));
	plx_reactor_call(plx_reactor_at(0), take_sample, &after);
	report(name, &before, &after);
	for (unsigned i = 0; i < queues; i++)
		host_close(&hosts[i]);
	host_close(&admin);
	rdma_model.is_held = rdma_model.skips_data = false;
	AWAIT(!rdma_model_census(device).qps);
}

static unsigned number(int argc, char **argv, int at, unsigned otherwise, unsigned most)
{
	unsigned long value = at < argc ? strtoul(argv[at], NULL, 10) : otherwise;

	if (value && value <= most)
		return value;
	fprintf(stderr, "Usage: rdma_bench [DEPTH (to 128) [QUEUES (to 64) [SECONDS (to 60)]]]\n");
	exit(2);
}

/* The reactor gets the first CPU that is allowed, and this thread the second. */
static void start(void)
{
	struct plx_reactor_config reactor = { 0 };
	struct plx_error error = { 0 };
	cpu_set_t allowed, own;
	int cpus[2], count = 0;

	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (int cpu = 0; cpu < CPU_SETSIZE && count < 2; cpu++) {
		if (CPU_ISSET(cpu, &allowed))
			cpus[count++] = cpu;
	}
	rig_require(count == 2, "This needs two CPUs.");
	plx_cpuset_add(&reactor.cpus, cpus[0]);
	plx_log_set_level(PLX_LOG_ERROR);
	plx_control_lock();
	rig_require(!plx_env_init(&(struct plx_env_options){ .memory_mib = 256 }, &error) &&
			    !plx_reactors_start(&reactor, 1, &error) && !plx_components_init(&error),
		    error.hint);
	CPU_ZERO(&own);
	CPU_SET(cpus[1], &own);
	sched_setaffinity(0, sizeof(own), &own);
}

static void serve(void)
{
	struct rdma_model_limits without_srq = rdma_model_ample;

	without_srq.max_srq_wr = 0;
	rdma_model_plug(HOST_DEVICE, &rdma_model_ample);
	rdma_model_plug(SHARED, &rdma_model_ample);
	rdma_model_plug(UNSHARED, &without_srq);
	rig_call("bdev_null_create", "{'name': 'null', 'num_blocks': %ld, 'block_size': %d}",
		 (long)DISK_IOS * (IO_BYTES / RIG_BLOCK_BYTES), RIG_BLOCK_BYTES);
	rig_call("nvmf_create_transport", "{'trtype': 'RDMA'}");
	rig_call("nvmf_create_subsystem", "{'nqn': '" RIG_NQN "', 'allow_any_host': true}");
	rig_call("nvmf_subsystem_add_ns", "{'nqn': '" RIG_NQN "', 'namespace': {'bdev_name': 'null'}}");
	rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, SHARED);
	rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, UNSHARED);
}

int main(int argc, char **argv)
{
	depth = number(argc, argv, 1, 32, MAX_DEPTH);
	queues = number(argc, argv, 2, 1, MAX_QUEUES);
	seconds = number(argc, argv, 3, 2, 60);
	start();
	serve();
	printf("For each I/O: the target's cycles (a clock of %.2f GHz), alone and with the model's "
	       "verbs; its verbs calls.\nThe rate, in millions a second, is limited by the model.\n",
	       (double)plx_ticks_per_second() / 1e9);
	printf("%-14s %7s %7s %7s %7s %8s %7s %9s %8s\n", "", "cycles", "+verbs", "calls", "sends",
	       "receives", "polls", "signalled", "rate");
	measure("read", SHARED, PLX_NVME_IO_READ);
	measure("write", SHARED, PLX_NVME_IO_WRITE);
	measure("read, no SRQ", UNSHARED, PLX_NVME_IO_READ);
	measure("write, no SRQ", UNSHARED, PLX_NVME_IO_WRITE);
	plx_components_fini();
	plx_reactors_stop();
	return 0;
}
