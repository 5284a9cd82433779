/* The model's connection manager. */
#include "rdma_model_parts.h"

#include <unistd.h>

enum { NETWORK = 127 << 8 | 70, FIRST_FREE_PORT = 32768, NO_LISTENER = 8, CONSUMER_REFUSED = 28 };

struct channel {
	struct rdma_event_channel verbs;
	struct mailbox events;
};

struct end {
	struct rdma_cm_id id;
	struct end *peer;
	struct plx_list link;
	bool is_listening, is_connected, has_heard_disconnect;
	uint8_t reads_accepted; /* that its own side will answer at once */
	int unacknowledged;
};

static struct plx_list ends = PLX_LIST_INIT(ends);

static struct end *end_of(struct rdma_cm_id *id)
{
	return plx_container_of(id, struct end, id);
}

static struct mailbox *mailbox_of(const struct end *end)
{
	return &((struct channel *)end->id.channel)->events;
}

static int refuse(int cause)
{
	errno = cause;
	return -1;
}

static struct rdma_cm_event *tell(struct end *end, enum rdma_cm_event_type type, const void *data,
				  uint8_t bytes)
{
	struct letter *letter = mailbox_post(mailbox_of(end), end);

	letter->cm = (struct rdma_cm_event){ &end->id, .event = type };
	if (bytes)
		letter->cm.param.conn.private_data = memcpy(letter->data, data, bytes);
	letter->cm.param.conn.private_data_len = bytes;
	return &letter->cm;
}

void model_report_removal(const struct device *device)
{
	plx_list_for_each(struct end, end, &ends, link) {
		if (end->id.verbs == &device->context)
			tell(end, RDMA_CM_EVENT_DEVICE_REMOVAL, NULL, 0);
	}
}

/* ---- Channels and IDs ---- */

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct channel *channel = model_allocate(sizeof(*channel));

	mailbox_open(&channel->events);
	channel->verbs.fd = channel->events.fd;
	return &channel->verbs;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	close(channel->fd);
	free(channel);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	LOCKED;
	struct letter *letter = mailbox_take(&((struct channel *)channel)->events);

	if (!letter)
		return -1;
	*event = &letter->cm;
	end_of(letter->cm.listen_id ?: letter->cm.id)->unacknowledged++;
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	LOCKED;

	end_of(event->listen_id ?: event->id)->unacknowledged--;
	free(plx_container_of(event, struct letter, cm));
	return 0;
}

static struct end *make_end(struct rdma_event_channel *channel, void *context)
{
	struct end *end = model_allocate(sizeof(*end));

	end->id = (struct rdma_cm_id){ .channel = channel, .context = context };
	plx_list_append(&ends, &end->link);
	return end;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		   enum rdma_port_space ps)
{
	LOCKED;

	*id = &make_end(channel, context)->id;
	return 0;
}

static void tell_of_disconnect(struct end *end)
{
	if (!end->has_heard_disconnect)
		tell(end, end->is_connected ? RDMA_CM_EVENT_DISCONNECTED : RDMA_CM_EVENT_REJECTED,
		     NULL, 0);
	end->has_heard_disconnect = true;
}

static void free_end(struct end *end)
{
	if (end->peer) {
		tell_of_disconnect(end->peer);
		end->peer->peer = NULL;
	}
	if (end->id.verbs)
		device_of(end->id.verbs)->census.ids--;
	mailbox_forget(mailbox_of(end), end);
	plx_list_remove(&end->link);
	free(end);
}

static struct end *find_unseen_request(const struct end *listener)
{
	plx_list_for_each(struct letter, letter, &mailbox_of(listener)->letters, link) {
		if (letter->cm.listen_id == &listener->id)
			return end_of(letter->cm.id);
	}
	return NULL;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	LOCKED;

	RULE(!id->qp, "an ID was freed before its queue pair");
	RULE(!end_of(id)->unacknowledged, "an ID was freed with an event unacknowledged");
	for (struct end *request; (request = find_unseen_request(end_of(id)));)
		free_end(request);
	free_end(end_of(id));
	return 0;
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
	return optlen == (optname == RDMA_OPTION_ID_AFONLY ? sizeof(int) : 1) ? 0 : refuse(EINVAL);
}

/* ---- Addresses ---- */

static struct device *device_at(const struct sockaddr_in *address)
{
	uint32_t number = ntohl(address->sin_addr.s_addr);

	return address->sin_family == AF_INET && number >> 16 == NETWORK
		       ? model_device(number >> 8 & 0xff)
		       : NULL;
}

static struct end *listener_at(const struct sockaddr_in *address)
{
	plx_list_for_each(struct end, end, &ends, link) {
		const struct sockaddr_in *own = &end->id.route.addr.src_sin;

		if (end->is_listening && own->sin_port == address->sin_port &&
		    (!own->sin_addr.s_addr || own->sin_addr.s_addr == address->sin_addr.s_addr))
			return end;
	}
	return NULL;
}

static int bind_end(struct end *end, struct sockaddr_in address)
{
	static uint16_t ports;
	struct device *device = device_at(&address);

	if (address.sin_family != AF_INET || (!device && address.sin_addr.s_addr))
		return refuse(ENODEV);
	if (!address.sin_port)
		address.sin_port = htons(FIRST_FREE_PORT | ports++);
	end->id.route.addr.src_sin = address;
	if (device) {
		end->id.verbs = &device->context;
		device->census.ids++;
	}
	return 0;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	const struct sockaddr_in *address = (const struct sockaddr_in *)addr;
	LOCKED;

	return listener_at(address) ? refuse(EADDRINUSE) : bind_end(end_of(id), *address);
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	LOCKED;

	end_of(id)->is_listening = true;
	return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
		      int timeout_ms)
{
	struct sockaddr_in from = *(const struct sockaddr_in *)(src_addr ?: dst_addr);
	LOCKED;

	from.sin_port = src_addr ? from.sin_port : 0;
	id->route.addr.dst_sin = *(const struct sockaddr_in *)dst_addr;
	bool is_found = device_at(&id->route.addr.dst_sin) && !bind_end(end_of(id), from);
	tell(end_of(id), is_found ? RDMA_CM_EVENT_ADDR_RESOLVED : RDMA_CM_EVENT_ADDR_ERROR, NULL,
	     0);
	return 0;
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	LOCKED;

	tell(end_of(id), RDMA_CM_EVENT_ROUTE_RESOLVED, NULL, 0);
	return 0;
}

/* ---- Connections ---- */

static void check_depths(struct rdma_cm_id *id, const struct rdma_conn_param *parameters)
{
	int most = device_of(id->verbs)->limits.read_depth;

	RULE(parameters->responder_resources <= most && parameters->initiator_depth <= most,
	     "a read depth is past the device's limit");
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	struct end *end = end_of(id);
	LOCKED;
	struct end *listener = listener_at(&id->route.addr.dst_sin);

	check_depths(id, conn_param);
	if (!listener || !device_at(&id->route.addr.dst_sin)) {
		tell(end, RDMA_CM_EVENT_REJECTED, NULL, 0)->status = NO_LISTENER;
		return 0;
	}
	end->reads_accepted = conn_param->responder_resources;
	end->peer = make_end(listener->id.channel, listener->id.context);
	end->peer->peer = end;
	bind_end(end->peer, id->route.addr.dst_sin);
	end->peer->id.route.addr.dst_sin = id->route.addr.src_sin;

	struct rdma_cm_event *request =
		tell(end->peer, RDMA_CM_EVENT_CONNECT_REQUEST, conn_param->private_data,
		     conn_param->private_data_len);
	request->listen_id = &listener->id;
	request->param.conn.initiator_depth = conn_param->responder_resources;
	request->param.conn.responder_resources = conn_param->initiator_depth;
	return 0;
}

static void join(struct end *end, const void *data, uint8_t bytes)
{
	pair_of(end->id.qp)->peer = pair_of(end->peer->id.qp);
	pair_of(end->id.qp)->has_connected = end->is_connected = true;
	tell(end, RDMA_CM_EVENT_ESTABLISHED, data, bytes);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	struct end *end = end_of(id);
	LOCKED;

	check_depths(id, conn_param);
	if (!end->peer || !end->peer->id.qp)
		return refuse(EINVAL);
	RULE(conn_param->initiator_depth <= end->peer->reads_accepted,
	     "it means to make more reads than the peer will answer");
	pair_of(id->qp)->read_depth = conn_param->initiator_depth;
	join(end, NULL, 0);
	join(end->peer, conn_param->private_data, conn_param->private_data_len);
	return 0;
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	struct end *end = end_of(id);
	LOCKED;

	if (!end->peer)
		return refuse(EINVAL);
	tell(end->peer, RDMA_CM_EVENT_REJECTED, private_data, private_data_len)->status =
		CONSUMER_REFUSED;
	end->peer->peer = NULL;
	end->peer = NULL;
	return 0;
}

int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	return 0;
}

/* The one who begins hears of it when the other has answered. */
int rdma_disconnect(struct rdma_cm_id *id)
{
	struct end *end = end_of(id);
	LOCKED;

	if (!end->is_connected || device_of(id->verbs)->is_unplugged)
		return refuse(EINVAL);
	if (id->qp && !device_of(id->verbs)->limits.is_iwarp)
		pair_of(id->qp)->has_failed = true;
	tell_of_disconnect(end->peer ?: end);
	model_ring_doorbell();
	return 0;
}
