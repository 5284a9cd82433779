/* The NVMe/TCP transport: making and ending its connections. */
#include "tcp.h"

#include "ip.h"

#include <pollux/sock_tls.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { PEER_CLOSE_TIMEOUT_MS = 1000 };

struct connecting {
	struct plx_sock *sock;
	int status;
};

static bool has_connected_or_failed(void *arg)
{
	struct connecting *connecting = arg;

	connecting->status = plx_sock_connect_status(connecting->sock);
	return connecting->status != -EINPROGRESS;
}

static int open_socket(struct tcp_qpair *queue, struct plx_error *error)
{
	struct plx_nvme_ctrlr *ctrlr = queue->base.ctrlr;
	const struct plx_nvme_trid *trid = &ctrlr->info.trid;
	const struct plx_nvme_options *options = &ctrlr->info.options;
	struct connecting connecting = { &queue->stream.sock };
	union plx_sock_address from;
	bool binds = nvme_ip_source(&queue->base, &from);

	int result = plx_sock_connect(connecting.sock, &nvme_ip_ctrlr_of(ctrlr)->to,
				      binds ? &from : NULL, error);
	result = result
			 ?: nvme_wait(ctrlr, has_connected_or_failed, &connecting,
				      options->connect_timeout_us, "a TCP connection", error);
	if (result)
		return result;
	if (connecting.status)
		return plx_fail(error, -EIO, "cannot_connect", "traddr",
				"Cannot connect to %s port %s: %s.", trid->traddr, trid->trsvcid,
				strerror(-connecting.status));
	/* In this order, since the type of service sets a priority too. */
	result = plx_sock_set_tos(connecting.sock, options->tos);
	if (!result && trid->priority)
		result = plx_sock_set_priority(connecting.sock, trid->priority);
	result = result ?: plx_sock_set_ack_timeout(connecting.sock, options->ack_timeout_ms);
	if (result)
		return plx_fail(
			error, result, "socket_option", "priority",
			"Cannot set the priority, type of service or timeout of a socket: %s.",
			strerror(-result));
	return 0;
}

static int open_tls_socket(struct tcp_qpair *queue, struct plx_error *error)
{
	struct nvme_fabrics_ctrlr *ctrlr =
		plx_container_of(queue->base.ctrlr, struct nvme_fabrics_ctrlr, base);
	int result = -EKEYREJECTED;

	for (unsigned i = 0; i < TCP_PSK_FORMS && result == -EKEYREJECTED; i++) {
		unsigned form = (ctrlr->psk_form + i) % TCP_PSK_FORMS;
		struct plx_error attempt = { 0 };

		plx_sock_abort(&queue->stream.sock);
		result = open_socket(queue, &attempt) ?: nvme_tcp_start_tls(queue, form, &attempt);
		if (!result)
			ctrlr->psk_form = form;
		else if (error && (!i || result != -EKEYREJECTED))
			*error = attempt;
	}
	return result;
}

static int open_channel(struct tcp_qpair *queue, struct plx_error *error)
{
	if (queue->base.ctrlr->info.options.keys.psk)
		return open_tls_socket(queue, error);
	if (plx_tls_is_default())
		return plx_fail(error, -EINVAL, "missing_key", "psk",
				"The default socket implementation is ssl, which needs a psk.");
	return open_socket(queue, error);
}

static void send_ic_request(void *arg)
{
	struct tcp_qpair *queue = arg;

	plx_pdu_stream_start(&queue->stream, &nvme_tcp_stream_ops);
	queue->ic_out = (struct plx_pdu_out){ .header = &queue->ic_request.common };
	plx_pdu_send(&queue->stream, &queue->ic_out);
}

static bool has_ic_response(void *queue)
{
	return ((struct tcp_qpair *)queue)->has_ic_response;
}

static void apply_ic_response(void *arg)
{
	struct tcp_qpair *queue = arg;
	uint32_t in_capsule_bytes = queue->base.id
					    ? nvme_fabrics_in_capsule_bytes(queue->base.ctrlr)
					    : PLX_TCP_ADMIN_IN_CAPSULE_BYTES;

	queue->stream.digests = queue->ic_request.digests;
	queue->stream.peer_pda = queue->ic_response.pda;
	queue->in_capsule_bytes = (uint32_t)plx_min(in_capsule_bytes, TCP_MAX_PDU_DATA_BYTES);
	queue->max_h2c_bytes = (uint32_t)plx_min(queue->ic_response.max_h2c_data_bytes & ~3U,
						 TCP_MAX_PDU_DATA_BYTES);
}

static int negotiate(struct tcp_qpair *queue, struct plx_error *error)
{
	const struct plx_nvme_info *info = &queue->base.ctrlr->info;
	const struct plx_tcp_ic *response = &queue->ic_response;

	queue->ic_request = (struct plx_tcp_ic){
		.common.type = PLX_TCP_IC_REQUEST,
		.digests = (info->options.header_digest ? PLX_TCP_HEADER_DIGEST : 0) |
			   (info->options.data_digest ? PLX_TCP_DATA_DIGEST : 0),
	};
	plx_reactor_call(queue->base.reactor, send_ic_request, queue);
	int result = nvme_wait(queue->base.ctrlr, has_ic_response, queue,
			       info->options.connect_timeout_us, "an NVMe/TCP greeting", error);
	if (result)
		return result;
	if (response->version || response->pda > PLX_TCP_MAX_PDA ||
	    response->max_h2c_data_bytes < PLX_TCP_MIN_H2C_DATA_BYTES)
		return plx_fail(
			error, -EPROTO, "bad_greeting", NULL,
			"%s answered with PDU version %u, alignment %u and a data limit of %u "
			"bytes, which NVMe/TCP does not allow.",
			info->trid.traddr, response->version, response->pda,
			response->max_h2c_data_bytes);
	if ((response->digests & PLX_TCP_BOTH_DIGESTS) != queue->ic_request.digests)
		return plx_fail(
			error, -EPROTO, "digests_differ", NULL,
			"%s does not agree to the digests that were asked for (hdgst, ddgst).",
			info->trid.traddr);
	plx_reactor_call(queue->base.reactor, apply_ic_response, queue);
	return 0;
}

static int tcp_connect(struct plx_nvme_qpair *qpair, struct plx_error *error)
{
	struct tcp_qpair *queue = tcp_qpair_of(qpair);

	queue->stream = (struct plx_pdu_stream){ .sock.fd = -1 };
	queue->has_ic_response = false;
	queue->commands = calloc(qpair->entries, sizeof(*queue->commands));
	if (!queue->commands)
		return plx_fail_no_memory(error);
	for (unsigned i = 0; i < qpair->entries; i++)
		nvme_tcp_command_init(&queue->commands[i], queue);
	int result = qpair->id ? 0 : nvme_ip_resolve(qpair->ctrlr, error);
	result = result ?: open_channel(queue, error);
	result = result ?: negotiate(queue, error);
	return result ?: nvme_fabrics_connect(qpair, error);
}

static void stop_stream(void *stream)
{
	plx_pdu_stream_stop(stream);
}

static bool peer_has_closed(void *sock)
{
	char discarded[256];

	return plx_sock_receive(sock, &(struct iovec){ discarded, sizeof(discarded) }, 1) < 0;
}

static int tcp_disconnect(struct plx_nvme_qpair *qpair)
{
	struct tcp_qpair *queue = tcp_qpair_of(qpair);
	struct plx_sock *sock = &queue->stream.sock;

	plx_reactor_call(qpair->reactor, stop_stream, &queue->stream);
	/* A write that lingered in the kernel could arrive after it was retried and overwritten. */
	if (qpair->outstanding) {
		plx_sock_abort(sock);
	} else if (qpair->ctrlr->info.state == PLX_NVME_UP && sock->fd >= 0) {
		/* The queue's id may be used again, which the target must be ready for. */
		plx_sock_shut_down(sock);
		plx_task_wait_until(peer_has_closed, sock, PEER_CLOSE_TIMEOUT_MS);
	}
	plx_sock_close(sock);
	free(queue->commands);
	queue->commands = NULL;
	return 0;
}

static struct nvme_transport tcp_transport = {
	.trtype = PLX_NVME_TCP,
	.is_fabrics = true,
	.ctrlr_bytes = sizeof(struct nvme_ip_ctrlr),
	.qpair_bytes = sizeof(struct tcp_qpair),
	.probe = nvme_fabrics_probe,
	.get_register = nvme_fabrics_get_register,
	.set_register = nvme_fabrics_set_register,
	.configure = nvme_fabrics_configure,
	.stop = nvme_fabrics_stop,
	.connect = tcp_connect,
	.disconnect = tcp_disconnect,
	.submit = nvme_tcp_submit,
};

__attribute__((constructor)) static void register_tcp(void)
{
	nvme_transport_register(&tcp_transport);
}
