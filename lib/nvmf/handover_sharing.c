/*
 * Reservations and their notices in a takeover. ANA states, masks and referrals come with the
 * configuration. This part goes before the controllers, which then compute their access from it.
 */
#include "handover.h"
#include "sharing.h"

static void carry_registrant(struct nvmf_registrant *registrant, struct plx_record *record)
{
	plx_record_carry_bytes(record, "host", &registrant->host, sizeof(registrant->host));
	plx_record_carry(record, "key", registrant->key);
}

static void carry_reservation(struct nvmf_reservation_state *state, struct plx_record *record)
{
	plx_record_carry(record, "generation", state->generation);
	plx_record_carry(record, "type", state->type);
	plx_record_carry(record, "persists", state->persists);
	plx_record_carry_bytes(record, "holder", &state->holder, sizeof(state->holder));
}

static struct plx_record *add_entry(struct plx_record *record, const char *key,
				    const struct nvmf_subsystem *subsystem)
{
	struct plx_record *entry = plx_record_add(record, key);

	plx_record_put_text(entry, "nqn", subsystem->nqn);
	return entry;
}

static void export_namespace(const struct nvmf_namespace *ns, struct plx_record *record)
{
	struct nvmf_reservation_state *state = &ns->reservations->state;

	plx_record_put(record, "nsid", ns->ids.nsid);
	carry_reservation(state, record);
	for (unsigned i = 0; i < state->count; i++)
		carry_registrant(&state->registrants[i], plx_record_add(record, "registrant"));
}

static int export_state(struct plx_record *record, struct plx_error *error)
{
	plx_list_for_each(struct nvmf_subsystem, subsystem, &nvmf_target.subsystems, link) {
		if (subsystem->ana_change_count)
			plx_record_put(add_entry(record, "ana", subsystem), "change_count",
				       subsystem->ana_change_count);
		for (uint32_t nsid = 1; nsid <= subsystem->highest_nsid; nsid++) {
			const struct nvmf_namespace *ns = nvmf_namespace_find(subsystem, nsid);

			if (ns && ns->reservations)
				export_namespace(ns, add_entry(record, "namespace", subsystem));
		}
	}
	return 0;
}

/* This replaces what was read from the file, which hosts may have changed since. */
static bool import_namespace(const struct nvmf_subsystem *subsystem, struct plx_record *record)
{
	struct nvmf_namespace *ns =
		nvmf_namespace_find(subsystem, plx_record_get(record, "nsid", UINT32_MAX));
	struct nvmf_reservations *reservations = ns ? nvmf_reservations_of(ns) : NULL;

	if (!reservations)
		return false;
	struct nvmf_reservation_state *state = &reservations->state;

	carry_reservation(state, record);
	state->count = 0;
	plx_record_for_each(entry, record, "registrant") {
		if (state->count == NVMF_MAX_REGISTRANTS)
			return false;
		carry_registrant(&state->registrants[state->count++], entry);
	}
	return nvmf_reservation_is_sound(state);
}

static int import_state(struct plx_record *record, struct plx_error *error)
{
	struct nvmf_subsystem *subsystem;

	plx_record_for_each(entry, record, "ana") {
		if ((subsystem = nvmf_subsystem_find(plx_record_get_text(entry, "nqn"))))
			plx_record_carry(entry, "change_count", subsystem->ana_change_count);
	}
	plx_record_for_each(entry, record, "namespace") {
		subsystem = nvmf_subsystem_find(plx_record_get_text(entry, "nqn"));
		if (!subsystem || !import_namespace(subsystem, entry))
			plx_record_reject(entry, "nsid");
	}
	return 0;
}

PLX_HANDOVER(nvmf_sharing, .version = 1, .layer = PLX_HANDOVER_TRANSPORT,
	     .state = { .export_to = export_state, .import_from = import_state });

static void carry_notice(struct nvmf_notice *notice, struct plx_record *record)
{
	plx_record_carry(record, "number", notice->number);
	plx_record_carry(record, "nsid", notice->nsid);
	plx_record_carry(record, "type", notice->type);
}

void nvmf_notices_carry(struct nvmf_controller *controller, struct plx_record *parent)
{
	bool is_incoming = plx_record_is_incoming(parent);
	struct plx_record *record = NULL;

	if (is_incoming)
		record = plx_record_first(parent, "reservation_notices");
	else if (controller->notices)
		record = plx_record_add(parent, "reservation_notices");
	/* Without memory it stays unread, which fails the takeover. */
	struct nvmf_notices *notices = record ? nvmf_notices_of(controller) : NULL;
	if (!notices)
		return;
	plx_record_carry(record, "last_number", notices->last_number);
	plx_record_carry_bytes(record, "masks", notices->masks,
			       controller->subsystem->options.max_namespaces);
	if (!is_incoming) {
		for (unsigned i = 0; i < notices->count; i++)
			carry_notice(&notices->unread[i], plx_record_add(record, "unread"));
		return;
	}
	plx_record_for_each(entry, record, "unread") {
		if (notices->count < NVMF_MAX_NOTICES)
			carry_notice(&notices->unread[notices->count++], entry);
	}
}
