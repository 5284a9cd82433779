/* Ports in a takeover: they pass as descriptors, or are closed by one daemon and opened by the
 * next. */
#include "handover.h"

int nvmf_ports_export(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct nvmf_port, port, &nvmf_target.ports, link) {
		const struct plx_nvmf_handover_ops *ops = nvmf_handover_ops(&port->base);

		if (!ops)
			return plx_fail(error, -ENOTSUP, "not_supported", NULL,
					"The %s listener at %s cannot be handed over. Remove it "
					"first, or restart instead.",
					port->base.transport->ops->name, port->base.address.traddr);
		if (!port->is_open)
			continue;
		struct plx_record *record = plx_record_add(all, nvmf_port_key(&port->base).text);

		plx_record_put(record, "id", port->id);
		if (ops->export_port)
			ops->export_port(&port->base, plx_record_nest(record, "transport"));
	}
	return 0;
}

static struct plx_record *planned(const char *key)
{
	return plx_record_find(plx_record_nest(plx_handover_inherited("nvmf"), "ports"), key);
}

struct plx_record *plx_nvmf_port_inherited(const struct plx_nvmf_port *port)
{
	return plx_record_nest(planned(nvmf_port_key(port).text), "transport");
}

static bool is_reopened(const struct nvmf_port *port)
{
	const struct plx_nvmf_handover_ops *ops = nvmf_handover_ops(&port->base);

	return ops && !ops->export_port;
}

bool nvmf_port_inherit(struct nvmf_port *port)
{
	struct plx_record *record = planned(nvmf_port_key(&port->base).text);

	if (record)
		plx_record_carry(record, "id", port->id);
	return record && is_reopened(port);
}

/* No call runs during either, so only a port's last queue can take one off the list. */
void nvmf_ports_leave(void)
{
	plx_list_for_each(struct nvmf_port, port, &nvmf_target.ports, link) {
		if (!port->is_open || !is_reopened(port))
			continue;
		port->is_open = false;
		port->base.transport->ops->unlisten(&port->base);
		plx_list_for_each(struct plx_nvmf_queue, queue, &port->queues, port_link)
			nvmf_queue_disconnect(queue);
	}
}

/* The kernel may free the address a little after the old daemon's last connection has gone. */
enum { LISTEN_TIMEOUT_MS = 10000 };

struct attempt {
	struct nvmf_port *port;
	struct plx_error error;
};

static bool try_to_listen(void *arg)
{
	struct attempt *attempt = arg;
	struct nvmf_port *port = attempt->port;

	port->is_open = !port->base.transport->ops->listen(&port->base, &attempt->error);
	return port->is_open || plx_control_is_stopping();
}

void nvmf_ports_finish(void)
{
	plx_list_for_each(struct nvmf_port, port, &nvmf_target.ports, link) {
		struct attempt attempt = { port };

		if (port->listener_count && !port->is_open &&
		    plx_task_wait_until(try_to_listen, &attempt, LISTEN_TIMEOUT_MS))
			plx_log_error("Takeover: %s Remove the listener, and add it again.",
				      attempt.error.hint);
	}
}
