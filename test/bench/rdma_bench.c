/*
 * What the RDMA target costs: random 4 KiB I/O to a null disk on one core. The modelled device and
 * host move commands and responses, but no data. They run in two ways:
 *
 * - Between the target's passes, on its core. Every command has then arrived by the next pass, as
 *   it has when the target is the bottleneck. Nothing crosses from another core's cache.
 * - On another core. The host is then the bottleneck, and the target takes commands as they come.
 *
 * Each figure is that of the median slice of time, so that other processes disturb it little.
 *
 *   rdma_bench [DEPTH [QUEUES [SECONDS]]]       (32 commands on each of 1 queue, for 1 s)
 */
/* uses: module/nvmf/rdma module/bdev/null test/support/rdma_*.c */
#include "../support/rdma_rig.h"

#include <pollux/rpc.h>

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	SHARED = 1,
	UNSHARED,
	MAX_QUEUES = 64,
	MAX_DEPTH = 128,
	IO_BYTES = 4096,
	DISK_IOS = 1 << 28
};
enum { SLICE_IOS = 2048, MAX_SLICES = 1 << 16 };

/* The target's side of some I/O. */
struct cost {
	uint64_t ticks, ios;
	struct rdma_model_calls calls;
};

static struct host admin, hosts[MAX_QUEUES];
static unsigned depth, queues, seconds;
static uint64_t ios, seed = 1;
static uint8_t opcode;
static struct cost slices[MAX_SLICES], previous;
static size_t slice_count;

static void submit(struct host *host)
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

static void take_turn(void)
{
	for (struct host *host = hosts; host < hosts + queues; host++) {
		for (; host_poll(host); ios++) {
			rig_require(!host->response.status, "A command failed.");
			submit(host);
		}
		rig_require(!host->is_lost, "A connection was lost.");
	}
	rdma_model_turn();
}

/* On the reactor. Adds what has happened since `previous` to the last slice. */
static void account(uint64_t ticks, uint64_t new_ios)
{
	struct cost *slice = &slices[slice_count];

	slice->ticks += ticks - previous.ticks;
	slice->ios += new_ios;
	slice->calls.sends += rdma_model_calls.sends - previous.calls.sends;
	slice->calls.receives += rdma_model_calls.receives - previous.calls.receives;
	slice->calls.polls += rdma_model_calls.polls - previous.calls.polls;
	slice->calls.signalled += rdma_model_calls.signalled - previous.calls.signalled;
	slice->calls.ticks += rdma_model_calls.ticks - previous.calls.ticks;
	if (slice->ios >= SLICE_IOS && slice_count < MAX_SLICES - 1)
		slices[++slice_count] = (struct cost){ 0 };
}

/* ---- Between the target's passes, which get the blame for all other time ---- */

static bool poll_host(struct plx_poller *poller)
{
	account(plx_ticks(), ios - previous.ios);
	previous.ios = ios;
	rdma_model_turn();
	take_turn();
	previous.calls = rdma_model_calls;
	previous.ticks = plx_ticks();
	return true;
}

static void start_host(void *poller)
{
	static const struct plx_poller_ops ops = { "host", poll_host };

	plx_poller_start(poller, &ops, -1);
}

static void stop_host(void *poller)
{
	plx_poller_stop(poller);
}

static void drive_between_passes(void)
{
	struct plx_poller poller;

	plx_reactor_call(plx_reactor_at(0), start_host, &poller);
	plx_task_sleep(seconds * UINT64_C(1000000));
	plx_reactor_call(plx_reactor_at(0), stop_host, &poller);
}

/* ---- On another core. Only the target's busy passes count. ---- */

static void end_slice(void *arg)
{
	struct plx_reactor_stats stats;

	plx_reactor_get_stats(&stats);
	account(stats.busy_ticks, ios - previous.ios);
	previous = (struct cost){ stats.busy_ticks, ios, rdma_model_calls };
}

static void drive_from_here(void)
{
	uint64_t end = plx_ticks() + seconds * plx_ticks_per_second();

	while (plx_ticks() < end || slice_count < 3) {
		take_turn();
		if (ios - previous.ios >= SLICE_IOS)
			plx_reactor_call(plx_reactor_at(0), end_slice, NULL);
	}
}

/* ---- Measuring ---- */

static double own_cycles(const struct cost *cost)
{
	return (double)(cost->ticks - cost->calls.ticks) / (double)cost->ios;
}

static int compare_costs(const void *a, const void *b)
{
	return (own_cycles(a) > own_cycles(b)) - (own_cycles(a) < own_cycles(b));
}

/* The first slice begins at no known point. */
static void report(const char *name)
{
	rig_require(slice_count > 1, "Too little I/O was done.");
	qsort(slices + 1, slice_count - 1, sizeof(*slices), compare_costs);
	const struct cost *median = &slices[(slice_count + 1) / 2];
	const struct rdma_model_calls *calls = &median->calls;
	double count = (double)median->ios;

	printf("  %-14s %7.0f %7.0f %7.3f %7.3f %8.3f %7.3f %9.3f\n", name, own_cycles(median),
	       (double)median->ticks / count,
	       (double)(calls->sends + calls->receives + calls->polls) / count,
	       (double)calls->sends / count, (double)calls->receives / count,
	       (double)calls->polls / count, (double)calls->signalled / count);
}

static void measure(const char *name, unsigned device, uint8_t wanted, void (*drive)(void))
{
	host_connect(&admin, device, NULL, 0, 32);
	for (unsigned i = 0; i < queues; i++)
		host_connect(&hosts[i], device, &admin, i + 1, MAX_DEPTH);
	rdma_model.is_held = rdma_model.skips_data = true;
	opcode = wanted;
	for (unsigned i = 0; i < queues * depth; i++)
		submit(&hosts[i % queues]);
	slices[slice_count = 0] = (struct cost){ 0 };
	drive();
	report(name);
	for (unsigned i = 0; i < queues; i++)
		host_close(&hosts[i]);
	host_close(&admin);
	rdma_model.is_held = rdma_model.skips_data = false;
	AWAIT(!rdma_model_census(device).qps);
}

static void measure_all(const char *title, void (*drive)(void))
{
	printf("%-16s %7s %7s %7s %7s %8s %7s %9s\n", title, "cycles", "+verbs", "calls", "sends",
	       "receives", "polls", "signalled");
	measure("read", SHARED, PLX_NVME_IO_READ, drive);
	measure("write", SHARED, PLX_NVME_IO_WRITE, drive);
	measure("read, no SRQ", UNSHARED, PLX_NVME_IO_READ, drive);
	measure("write, no SRQ", UNSHARED, PLX_NVME_IO_WRITE, drive);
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
			    !plx_reactors_start(&reactor, 1, &error) &&
			    !plx_components_init(&error),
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
	rig_call("nvmf_subsystem_add_ns",
		 "{'nqn': '" RIG_NQN "', 'namespace': {'bdev_name': 'null'}}");
	rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, SHARED);
	rig_call("nvmf_subsystem_add_listener", RIG_LISTENER, UNSHARED);
}

int main(int argc, char **argv)
{
	depth = number(argc, argv, 1, 32, MAX_DEPTH);
	queues = number(argc, argv, 2, 1, MAX_QUEUES);
	seconds = number(argc, argv, 3, 1, 60);
	start();
	serve();
	printf("For each I/O: the target's cycles (a clock of %.2f GHz), alone and with the "
	       "model's "
	       "verbs; its verbs calls.\n",
	       (double)plx_ticks_per_second() / 1e9);
	measure_all("Target saturated", drive_between_passes);
	measure_all("Host on a core", drive_from_here);
	plx_components_fini();
	plx_reactors_stop();
	return 0;
}
