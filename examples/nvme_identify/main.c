/*
 * The NVMe driver as a library: describes each controller that a transport ID leads to, and reads
 * the first block of each namespace. It writes nothing.
 *
 *   nvme_identify                    every drive that scripts/setup.sh has bound
 *   nvme_identify 'trtype:TCP traddr:127.0.0.1 trsvcid:4420'
 */
#include <pollux/nvme.h>
#include <pollux/rpc.h>

#include <errno.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>

struct block_read {
	struct plx_nvme_request request;
	struct plx_nvme_qpair *qpair;
	struct plx_nvme_ns ns;
	struct iovec iov;
	uint16_t status;
	struct plx_event finished;
};

static struct plx_nvme_options options;
static unsigned found_count, failed_count;

/* These two run on the queue pair's reactor. */
static void read_done(struct plx_nvme_request *request, uint16_t status)
{
	struct block_read *read = plx_container_of(request, struct block_read, request);

	read->status = status;
	plx_event_set(&read->finished);
}

static void read_start(void *arg)
{
	struct block_read *read = arg;

	read->request.done = read_done;
	if (!plx_nvme_read(read->qpair, &read->ns, &read->request, &read->iov, 1, 0, 1, 0))
		read_done(&read->request, PLX_NVME_PATH_DOWN);
}

/* The rest is a control task, which may wait. */
static int show_namespace(struct plx_nvme_qpair *qpair, const struct plx_nvme_ns *ns,
			  struct plx_error *error)
{
	uint8_t *block = plx_dma_alloc(ns->block_size, PLX_PAGE_BYTES, PLX_NUMA_ANY);
	struct block_read read = { .qpair = qpair, .ns = *ns, .iov = { block, ns->block_size } };

	if (!block)
		return plx_fail_no_memory(error);
	plx_reactor_call(plx_reactor_at(0), read_start, &read);
	plx_event_wait(&read.finished, PLX_WAIT_FOREVER); /* the driver's timeout bounds this */
	printf("  namespace %u: %" PRIu64 " blocks of %u bytes, starting ", read.ns.id,
	       read.ns.num_blocks, read.ns.block_size);
	for (unsigned i = 0; i < 16 && !read.status; i++)
		printf("%02x", block[i]);
	printf("\n");
	plx_dma_free(block);
	if (read.status)
		return plx_fail(error, -EIO, "read_failed", NULL, "A read failed: %s.",
				plx_nvme_status_text(read.status));
	return 0;
}

static int show_controller(struct plx_nvme_ctrlr *ctrlr, struct plx_error *error)
{
	const struct plx_nvme_info *info = plx_nvme_info(ctrlr);
	char name[PLX_NVME_TRID_TEXT_BYTES];
	struct plx_nvme_health_log health;
	struct plx_nvme_qpair *qpair;

	printf("%s\n  model %s, serial %s, firmware %s\n", plx_nvme_trid_format(&info->trid, name),
	       info->model, info->serial, info->firmware);
	if (!plx_nvme_get_health(ctrlr, &health, NULL))
		printf("  %u%% worn, %" PRIu64 " media errors\n", health.percentage_used,
		       health.media_errors[0]);
	int result = plx_nvme_qpair_open(ctrlr, plx_reactor_at(0), &qpair, error);
	if (result)
		return result;
	for (size_t i = 0; !result && plx_nvme_ns_at(ctrlr, i); i++)
		result = show_namespace(qpair, plx_nvme_ns_at(ctrlr, i), error);
	plx_nvme_qpair_close(qpair);
	return result;
}

static void found(void *arg, const struct plx_nvme_trid *trid)
{
	struct plx_nvme_ctrlr *ctrlr;
	struct plx_error error;

	found_count++;
	if (plx_nvme_attach(trid, &options, &ctrlr, &error) || show_controller(ctrlr, &error)) {
		fprintf(stderr, "%s\n", error.hint);
		failed_count++;
	}
	if (ctrlr)
		plx_nvme_detach(ctrlr);
}

static int run(const char *text, struct plx_error *error)
{
	struct plx_reactor_config reactor = { .core = sched_getcpu() };
	struct plx_nvme_trid trid;

	plx_cpuset_add(&reactor.cpus, reactor.core);
	plx_nvme_options_init(&options);
	if (plx_nvme_trid_parse(&trid, NULL, text, error) ||
	    plx_env_init(&(struct plx_env_options){ .memory_mib = 128 }, error) ||
	    plx_reactors_start(&reactor, 1, error))
		return error->code;
	/* The components include the pool from which the driver takes bounce buffers. */
	int result = plx_components_init(error);
	if (!result)
		result = plx_nvme_probe(&trid, &options, found, NULL, error);
	plx_components_fini();
	plx_reactors_stop();
	if (!result && !found_count)
		return plx_fail(error, -ENODEV, "not_found", NULL, "No controller was found.");
	return result;
}

int main(int argc, char **argv)
{
	struct plx_error error;

	plx_control_lock();
	int result = run(argc > 1 ? argv[1] : "trtype:PCIe", &error);
	plx_control_unlock();
	if (result)
		fprintf(stderr, "%s\n", error.hint);
	return result || failed_count;
}
