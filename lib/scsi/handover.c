/* Reservations and unit attentions in a takeover. Commands have ended, with their transport's. */
#include "internal.h"

#include <errno.h>
#include <pollux/handover.h>

static void carry_unit(struct scsi_unit *unit, struct plx_record *record)
{
	plx_record_carry(record, "reserved_by", unit->reserved_by);
	plx_record_carry(record, "generation", unit->generation);
	plx_record_carry(record, "type", unit->persistent.type);
	plx_record_carry(record, "holder", unit->persistent.holder);
	plx_record_carry(record, "is_kept", unit->persistent.is_kept);
}

static void carry_registrant(struct scsi_registrant *registrant, struct plx_record *record)
{
	plx_record_carry(record, "initiator", registrant->initiator);
	plx_record_carry(record, "key", registrant->key);
}

static int export_state(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct scsi_unit, unit, &scsi_units, link) {
		struct plx_record *record = plx_record_add(all, unit->disk->name);

		carry_unit(unit, record);
		for (unsigned i = 0; i < unit->persistent.registrant_count; i++)
			carry_registrant(&unit->persistent.registrants[i],
					 plx_record_add(record, "registrant"));
		plx_list_for_each(struct plx_scsi_nexus, nexus, &unit->nexuses, link) {
			struct plx_record *entry = plx_record_add(record, "nexus");

			plx_record_put(entry, "initiator", nexus->initiator);
			plx_record_put(entry, "attentions", nexus->gate & GATE_ATTENTIONS);
		}
	}
	return 0;
}

static void import_nexus(struct scsi_unit *unit, struct plx_record *record)
{
	uint64_t initiator = plx_record_get(record, "initiator", UINT64_MAX);
	uint32_t attentions = plx_record_get(record, "attentions", GATE_ATTENTIONS);

	plx_list_for_each(struct plx_scsi_nexus, nexus, &unit->nexuses, link) {
		if (nexus->initiator == initiator)
			nexus->gate = attentions;
	}
}

static int import_state(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct scsi_unit, unit, &scsi_units, link) {
		struct plx_record *record = plx_record_find(all, unit->disk->name);
		struct scsi_reservations *state = &unit->persistent;

		if (!record)
			continue;
		carry_unit(unit, record);
		state->registrant_count = 0;
		plx_record_for_each(entry, record, "registrant") {
			if (state->registrant_count < SCSI_MAX_REGISTRANTS)
				carry_registrant(&state->registrants[state->registrant_count++],
						 entry);
		}
		if (!scsi_reservations_are_sound(state))
			plx_record_reject(record, "holder");
		plx_record_for_each(entry, record, "nexus")
			import_nexus(unit, entry);
		scsi_publish_access(unit);
	}
	return 0;
}

PLX_HANDOVER(scsi, .version = 1, .layer = PLX_HANDOVER_TRANSPORT,
	     .state = { .export_to = export_state, .import_from = import_state });
