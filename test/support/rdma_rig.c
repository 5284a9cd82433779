#include "rdma_rig.h"

#include <pollux/rpc.h>

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PORT = 4420, SEND_DEPTH = 2 * HOST_MAX_DEPTH, SIGNAL_EVERY = 16, HOST_READ_DEPTH = 16 };

struct host_rings {
	struct plx_nvme_cqe responses[HOST_MAX_DEPTH];
	char capsules[HOST_MAX_DEPTH][HOST_CAPSULE_BYTES];
};

void rig_require(bool condition, const char *text)
{
	if (condition)
		return;
	fprintf(stderr, "%s\n", text);
	abort();
}

json_t *rig_try(struct plx_error *error, const char *method, const char *format, ...)
{
	char text[512];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	for (char *quote = text; (quote = strchr(quote, '\''));)
		*quote = '"';
	json_t *params = json_loads(text, 0, NULL);
	rig_require(params, text);
	json_t *result = plx_rpc_call(method, params, error);
	json_decref(params);
	return result;
}

/* ---- Connecting ---- */

struct awaited {
	struct host *host;
	struct rdma_cm_event *event;
};

static bool has_event(void *arg)
{
	struct awaited *awaited = arg;

	return !rdma_get_cm_event(awaited->host->id->channel, &awaited->event);
}

/* An accept and a reject both have their number in the second word. */
static enum rdma_cm_event_type next_event(struct host *host, uint16_t *number)
{
	struct awaited awaited = { host };

	rig_require(!plx_task_wait_until(has_event, &awaited, RIG_TIMEOUT_MS), "no event came");
	const struct rdma_conn_param *reply = &awaited.event->param.conn;
	enum rdma_cm_event_type type = awaited.event->event;

	*number = reply->private_data ? ((const uint16_t *)reply->private_data)[1] : HOST_LOST;
	rdma_ack_cm_event(awaited.event);
	return type;
}

static void post_receive(struct host *host, uint64_t number)
{
	struct ibv_sge sge = { (uintptr_t)&host->rings->responses[number],
			       sizeof(struct plx_nvme_cqe), host->own_mr->lkey };
	struct ibv_recv_wr request = { number, NULL, &sge, 1 }, *refused;

	ibv_post_recv(host->id->qp, &request, &refused);
}

static void make_queue_pair(struct host *host)
{
	host->pd = ibv_alloc_pd(host->id->verbs);
	host->cq = ibv_create_cq(host->id->verbs, SEND_DEPTH + HOST_MAX_DEPTH, NULL, NULL, 0);
	host->rings = malloc(sizeof(*host->rings));
	host->data = calloc(1, HOST_DATA_BYTES);
	host->own_mr =
		ibv_reg_mr(host->pd, host->rings, sizeof(*host->rings), IBV_ACCESS_LOCAL_WRITE);
	host->data_mr = ibv_reg_mr(host->pd, host->data, HOST_DATA_BYTES,
				   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
					   IBV_ACCESS_REMOTE_WRITE);
	struct ibv_qp_init_attr attributes = { .send_cq = host->cq,
					       .recv_cq = host->cq,
					       .cap = { SEND_DEPTH, HOST_MAX_DEPTH, 1, 1 } };

	rig_require(host->rings && host->data && !rdma_create_qp(host->id, host->pd, &attributes),
		    "the host cannot make a queue pair");
	for (unsigned i = 0; i < HOST_MAX_DEPTH; i++)
		post_receive(host, i);
}

static struct sockaddr_in address_of(unsigned device, uint16_t port)
{
	return (struct sockaddr_in){ AF_INET,
				     htons(port),
				     { htonl(127U << 24 | 70 << 16 | device << 8 | 1) } };
}

uint16_t host_dial(struct host *host, unsigned device, const void *request, uint8_t request_bytes,
		   uint8_t read_depth)
{
	struct sockaddr_in from = address_of(HOST_DEVICE, 0), to = address_of(device, PORT);
	uint16_t number;

	*host = (struct host){ 0 };
	rdma_create_id(rdma_create_event_channel(), &host->id, NULL, RDMA_PS_TCP);
	rdma_resolve_addr(host->id, (struct sockaddr *)&from, (struct sockaddr *)&to, 0);
	rig_require(next_event(host, &number) == RDMA_CM_EVENT_ADDR_RESOLVED, "no such device");
	make_queue_pair(host);
	rdma_connect(host->id, &(struct rdma_conn_param){ request, request_bytes, read_depth });
	if (next_event(host, &number) != RDMA_CM_EVENT_ESTABLISHED) {
		host_close(host);
		return number;
	}
	host->crqsize = number;
	return 0;
}

void host_connect(struct host *host, unsigned device, const struct host *admin, uint16_t qid,
		  uint16_t depth)
{
	struct plx_nvme_rdma_request request = { .qid = qid,
						 .hrqsize = depth,
						 .hsqsize = depth - 1 };
	struct plx_nvmf_connect_data data = { .cntlid = admin ? admin->cntlid
							      : PLX_NVMF_CNTLID_DYNAMIC,
					      .subnqn = RIG_NQN,
					      .hostnqn = RIG_NQN };
	struct plx_nvme_sqe connect = { .opcode = PLX_NVME_OPCODE_FABRICS,
					.fctype = PLX_NVMF_CONNECT,
					.connect = { .qid = qid, .sqsize = depth - 1 } };
	const struct plx_nvme_sqe enable = {
		.opcode = PLX_NVME_OPCODE_FABRICS,
		.fctype = PLX_NVMF_PROPERTY_SET,
		.property = { .offset = PLX_NVME_REG_CC,
			      .value = PLX_NVME_CC_ENABLE | PLX_NVME_CC_IOSQES_64 |
				       PLX_NVME_CC_IOCQES_16 },
	};

	rig_require(!host_dial(host, device, &request, sizeof(request), HOST_READ_DEPTH),
		    "the target rejected the connection");
	memcpy(host->data, &data, sizeof(data));
	connect.keyed_sgl = host_key(host, 0, sizeof(data));
	rig_require(!host_run(host, connect, NULL, 0), "Connect failed");
	host->cntlid = (uint16_t)host->response.result;
	rig_require(admin || !host_run(host, enable, NULL, 0), "the controller was not enabled");
}

void host_close(struct host *host)
{
	struct rdma_event_channel *channel = host->id->channel;

	rdma_destroy_qp(host->id);
	rdma_destroy_id(host->id);
	rdma_destroy_event_channel(channel);
	ibv_destroy_cq(host->cq);
	ibv_dereg_mr(host->own_mr);
	ibv_dereg_mr(host->data_mr);
	ibv_dealloc_pd(host->pd);
	free(host->rings);
	free(host->data);
}

/* ---- Commands ---- */

struct plx_nvme_keyed_sgl host_key(const struct host *host, size_t offset, uint32_t bytes)
{
	return (struct plx_nvme_keyed_sgl){ (uintptr_t)host->data + offset, bytes,
					    host->data_mr->rkey, PLX_NVME_SGL_KEYED };
}

struct plx_nvme_sqe host_io(const struct host *host, uint8_t opcode, uint32_t nsid, uint64_t lba,
			    uint32_t bytes)
{
	return (struct plx_nvme_sqe){ .opcode = opcode,
				      .flags = PLX_NVME_SQE_USE_SGL,
				      .cid = (uint16_t)host->sent,
				      .nsid = nsid,
				      .keyed_sgl = host_key(host, 0, bytes),
				      .rw = { lba, bytes / RIG_BLOCK_BYTES - 1 } };
}

struct plx_nvme_sqe *host_capsule(struct host *host)
{
	return (struct plx_nvme_sqe *)host->rings->capsules[host->sent % HOST_MAX_DEPTH];
}

void host_post(struct host *host, uint32_t bytes)
{
	struct ibv_sge sge = { (uintptr_t)host_capsule(host), bytes, host->own_mr->lkey };
	struct ibv_send_wr *refused, request = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = ++host->sent % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED,
	};

	ibv_post_send(host->id->qp, &request, &refused);
}

void host_send(struct host *host, struct plx_nvme_sqe sqe, const void *body, uint32_t body_bytes)
{
	*host_capsule(host) = sqe;
	if (body_bytes)
		memcpy(host_capsule(host) + 1, body, body_bytes);
	host_post(host, sizeof(sqe) + body_bytes);
}

bool host_poll(struct host *host)
{
	struct ibv_wc completion;

	while (ibv_poll_cq(host->cq, 1, &completion)) {
		host->is_lost |= completion.status != IBV_WC_SUCCESS;
		if (completion.status || completion.opcode != IBV_WC_RECV)
			continue;
		rig_require(completion.byte_len == sizeof(host->response), "a response's size");
		host->response = host->rings->responses[completion.wr_id];
		host->invalidated_key =
			completion.wc_flags & IBV_WC_WITH_INV ? completion.invalidated_rkey : 0;
		post_receive(host, completion.wr_id);
		return true;
	}
	return false;
}

static bool has_answered_or_gone(void *arg)
{
	struct awaited awaited = { arg };

	if (has_event(&awaited)) {
		awaited.host->is_lost = true;
		rdma_ack_cm_event(awaited.event);
	}
	if (host_poll(awaited.host))
		return true;
	awaited.host->response.status = UINT16_MAX;
	return awaited.host->is_lost;
}

uint16_t host_wait(struct host *host)
{
	rig_require(!plx_task_wait_until(has_answered_or_gone, host, RIG_TIMEOUT_MS),
		    "no response came");
	return host->response.status == UINT16_MAX ? HOST_LOST : host->response.status >> 1;
}

uint16_t host_run(struct host *host, struct plx_nvme_sqe sqe, const void *body, uint32_t body_bytes)
{
	host_send(host, sqe, body, body_bytes);
	return host_wait(host);
}
