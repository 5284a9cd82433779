/* A target on the RDMA model, and a host that can send it anything. Use both in a control task. */
#pragma once

#include "rdma_model.h"

#include <pollux/reactor_task.h>
#include <pollux/spec/nvme_rdma.h>
#include <pollux/spec/nvmf.h>

#include <jansson.h>

#define RIG_NQN "nqn.2016-06.io.spdk:rdma"

enum {
	RIG_TIMEOUT_MS = 60000,
	RIG_BLOCK_BYTES = 512,
	HOST_DEVICE = 0, /* the test plugs it in */
	HOST_MAX_DEPTH = 256,
	HOST_CAPSULE_BYTES = 8192,
	HOST_DATA_BYTES = 1 << 20,
	HOST_LOST = 0xffff, /* in place of a status: the connection has ended */
};

/* ---- The target. Parameters are JSON in which ' stands for ", after printf has done its work. */

/* The result, or NULL with `error` filled in. */
json_t *rig_try(struct plx_error *error, const char *method, const char *format, ...)
	PLX_PRINTF(3, 4);
void rig_require(bool condition, const char *text);
#define rig_call(...)                                                  \
	do {                                                           \
		struct plx_error rig_error;                            \
		json_t *rig_result = rig_try(&rig_error, __VA_ARGS__); \
		rig_require(rig_result, rig_error.hint);               \
		json_decref(rig_result);                               \
	} while (0)
#define AWAIT(condition)                                                     \
	do {                                                                 \
		for (int waited_ms = 0; !(condition); waited_ms++) {         \
			rig_require(waited_ms < RIG_TIMEOUT_MS, #condition); \
			plx_task_sleep(1000);                                \
		}                                                            \
	} while (0)
/* For nvmf_subsystem_add_listener; takes the device's number. */
#define RIG_LISTENER        \
	"{'nqn': '" RIG_NQN \
	"', 'listen_address': {'trtype': 'RDMA', 'traddr': '127.70.%u.1', 'trsvcid': '4420'}}"

/* ---- The host: one queue ---- */

struct host {
	struct rdma_cm_id *id;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *own_mr, *data_mr;
	struct host_rings *rings;
	char *data; /* HOST_DATA_BYTES that the target may reach */
	uint32_t sent;
	uint16_t crqsize, cntlid;
	bool is_lost;

	/* Of the last response. */
	struct plx_nvme_cqe response;
	uint32_t invalidated_key;
};

/* Makes the connection alone. Returns 0, the target's reason for rejecting it, or HOST_LOST. */
uint16_t host_dial(struct host *host, unsigned device, const void *request, uint8_t request_bytes,
		   uint8_t read_depth);
/* Also sends Connect, and enables a new controller. `admin` is NULL for an admin queue. */
void host_connect(struct host *host, unsigned device, const struct host *admin, uint16_t qid,
		  uint16_t depth);
/* Abruptly, whatever is in flight. */
void host_close(struct host *host);

/* A Read or Write of the start of `data`, by key. */
struct plx_nvme_sqe host_io(const struct host *host, uint8_t opcode, uint32_t nsid, uint64_t lba,
			    uint32_t bytes);
struct plx_nvme_keyed_sgl host_key(const struct host *host, size_t offset, uint32_t bytes);

/* The room for the next capsule, and the call that sends that much of it. */
struct plx_nvme_sqe *host_capsule(struct host *host);
void host_post(struct host *host, uint32_t bytes);
void host_send(struct host *host, struct plx_nvme_sqe sqe, const void *body, uint32_t body_bytes);
/* Takes a response if one has come. */
bool host_poll(struct host *host);
/* These wait for the next response, and return its status. */
uint16_t host_wait(struct host *host);
uint16_t host_run(struct host *host, struct plx_nvme_sqe sqe, const void *body,
		  uint32_t body_bytes);
