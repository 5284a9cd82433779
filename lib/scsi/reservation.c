/* RESERVE and RELEASE, and persistent reservations. Everything here runs in a control task. */
#include "internal.h"

static bool is_held_by_all(enum scsi_reservation_type type)
{
	return type == SCSI_PR_WRITE_EXCLUSIVE_ALL || type == SCSI_PR_EXCLUSIVE_ACCESS_ALL;
}

static bool admits_registrants(enum scsi_reservation_type type)
{
	return type >= SCSI_PR_WRITE_EXCLUSIVE_REGISTRANTS;
}

static bool excludes_readers(enum scsi_reservation_type type)
{
	return type == SCSI_PR_EXCLUSIVE_ACCESS || type == SCSI_PR_EXCLUSIVE_ACCESS_REGISTRANTS ||
	       type == SCSI_PR_EXCLUSIVE_ACCESS_ALL;
}

/* The byte also holds the scope, which must be 0: the whole unit. */
static bool is_valid_type(unsigned type)
{
	return type == SCSI_PR_WRITE_EXCLUSIVE || type == SCSI_PR_EXCLUSIVE_ACCESS ||
	       (admits_registrants(type) && type <= SCSI_PR_EXCLUSIVE_ACCESS_ALL);
}

static struct scsi_registrant *find_registrant(struct scsi_reservations *state, uint64_t initiator)
{
	for (unsigned i = 0; i < state->registrant_count; i++) {
		if (state->registrants[i].initiator == initiator)
			return &state->registrants[i];
	}
	return NULL;
}

static bool holds(struct scsi_reservations *state, uint64_t initiator)
{
	if (is_held_by_all(state->type))
		return find_registrant(state, initiator);
	return state->holder == initiator;
}

static bool is_admitted(struct scsi_reservations *state, uint64_t initiator)
{
	if (admits_registrants(state->type))
		return find_registrant(state, initiator);
	return state->holder == initiator;
}

bool scsi_reservations_are_sound(struct scsi_reservations *state)
{
	for (unsigned i = 0; i < state->registrant_count; i++) {
		const struct scsi_registrant *each = &state->registrants[i];

		if (!each->initiator || !each->key ||
		    find_registrant(state, each->initiator) != each)
			return false;
	}
	if (!state->type)
		return !state->holder;
	if (is_held_by_all(state->type))
		return !state->holder && state->registrant_count;
	return is_valid_type(state->type) && find_registrant(state, state->holder);
}

static uint32_t denials_of(struct scsi_unit *unit, uint64_t initiator)
{
	if (unit->reserved_by)
		return unit->reserved_by == initiator ? 0 : GATE_DENIALS;
	if (!unit->persistent.type || is_admitted(&unit->persistent, initiator))
		return 0;
	return GATE_NO_WRITE | (excludes_readers(unit->persistent.type) ? GATE_NO_READ : 0);
}

void scsi_publish_access(struct scsi_unit *unit)
{
	plx_list_for_each(struct plx_scsi_nexus, nexus, &unit->nexuses, link) {
		uint32_t denials = denials_of(unit, nexus->initiator);

		/* In this order, what stays denied is never allowed in between. */
		atomic_fetch_or(&nexus->gate, denials);
		atomic_fetch_and(&nexus->gate, denials | GATE_ATTENTIONS);
	}
}

/* ---- RESERVE and RELEASE ---- */

static enum plx_scsi_result reserve_or_release(struct plx_scsi_command *command, bool reserves)
{
	enum { THIRD_PARTY_OR_EXTENT = 0x13 };
	struct scsi_unit *unit = command->path->nexus->unit;
	uint64_t initiator = command->path->nexus->initiator;

	if (command->cdb[1] & THIRD_PARTY_OR_EXTENT)
		return PLX_SCSI_BAD_CDB_FIELD;
	/* Beside persistent reservations these do nothing, and only those with access may try. */
	if (unit->persistent.registrant_count)
		return is_admitted(&unit->persistent, initiator) ? PLX_SCSI_GOOD
								 : PLX_SCSI_CONFLICT;
	if (unit->reserved_by && unit->reserved_by != initiator)
		return reserves ? PLX_SCSI_CONFLICT : PLX_SCSI_GOOD;
	unit->reserved_by = reserves ? initiator : 0;
	scsi_publish_access(unit);
	return PLX_SCSI_GOOD;
}

enum plx_scsi_result scsi_reserve(struct plx_scsi_command *command)
{
	return reserve_or_release(command, true);
}

enum plx_scsi_result scsi_release(struct plx_scsi_command *command)
{
	return reserve_or_release(command, false);
}

/* ---- PERSISTENT RESERVE IN ---- */

enum { HEADER_BYTES = 8, STATUS_BYTES = 24, TRANSPORT_ID_BYTES = 24 };

/* These three write what follows the header, and return its length. */

static uint32_t put_keys(struct scsi_reservations *state, uint8_t *at)
{
	for (unsigned i = 0; i < state->registrant_count; i++)
		scsi_put(at + 8 * i, 8, state->registrants[i].key);
	return 8 * state->registrant_count;
}

static uint32_t put_reservation(struct scsi_reservations *state, uint8_t *at)
{
	if (!state->type)
		return 0;
	if (state->holder)
		scsi_put(at, 8, find_registrant(state, state->holder)->key);
	at[13] = state->type;
	return 16;
}

static uint32_t put_full_status(struct scsi_reservations *state, uint8_t *at)
{
	enum { IS_HOLDER = 0x01, TARGET_PORT = 1, PROTOCOL_SAS = 6 };

	for (unsigned i = 0; i < state->registrant_count; i++) {
		const struct scsi_registrant *registrant = &state->registrants[i];
		uint8_t *status = at + i * (STATUS_BYTES + TRANSPORT_ID_BYTES);

		scsi_put(status, 8, registrant->key);
		if (holds(state, registrant->initiator)) {
			status[12] = IS_HOLDER;
			status[13] = state->type;
		}
		scsi_put(status + 18, 2, TARGET_PORT);
		scsi_put(status + 20, 4, TRANSPORT_ID_BYTES);
		status[STATUS_BYTES] = PROTOCOL_SAS;
		scsi_put(status + STATUS_BYTES + 4, 8, registrant->initiator);
	}
	return state->registrant_count * (STATUS_BYTES + TRANSPORT_ID_BYTES);
}

static enum plx_scsi_result report_capabilities(struct plx_scsi_command *command)
{
	enum { BESIDE_RESERVE = 0x10, ALL_PORTS = 0x04, HAS_TYPES = 0x80, READS_ALLOWED = 0x30 };
	enum { ALL_SIX_TYPES = 0xea01 };
	const struct scsi_unit *unit = command->path->nexus->unit;
	uint8_t data[8] = { 0, sizeof(data) };

	data[2] = BESIDE_RESERVE | ALL_PORTS | (unit->file != NULL);
	data[3] = HAS_TYPES | READS_ALLOWED | unit->persistent.is_kept;
	scsi_put(data + 4, 2, ALL_SIX_TYPES);
	return scsi_reply(command, data, sizeof(data), scsi_parse_length(command->cdb));
}

enum plx_scsi_result scsi_reserve_in(struct plx_scsi_command *command)
{
	uint8_t data[HEADER_BYTES + SCSI_MAX_REGISTRANTS * (STATUS_BYTES + TRANSPORT_ID_BYTES)] = {
		0
	};
	struct scsi_unit *unit = command->path->nexus->unit;
	uint32_t bytes;

	if (unit->reserved_by)
		return PLX_SCSI_CONFLICT;
	switch (command->cdb[1] & SCSI_ACTION_MASK) {
	case SCSI_PR_READ_KEYS:
		bytes = put_keys(&unit->persistent, data + HEADER_BYTES);
		break;
	case SCSI_PR_READ_RESERVATION:
		bytes = put_reservation(&unit->persistent, data + HEADER_BYTES);
		break;
	case SCSI_PR_READ_FULL_STATUS:
		bytes = put_full_status(&unit->persistent, data + HEADER_BYTES);
		break;
	default:
		return report_capabilities(command);
	}
	scsi_put(data, 4, unit->generation);
	scsi_put(data + 4, 4, bytes);
	return scsi_reply(command, data, HEADER_BYTES + bytes, scsi_parse_length(command->cdb));
}

/* ---- PERSISTENT RESERVE OUT ---- */

struct change {
	struct scsi_unit *unit;
	struct scsi_reservations *state;
	uint64_t initiator;
	enum scsi_reserve_out_action action;
	enum scsi_reservation_type type;
	uint64_t key, action_key;
	bool asks_to_keep;
};

static void tell_other_registrants(const struct change *change, enum scsi_gate attention)
{
	plx_list_for_each(struct plx_scsi_nexus, nexus, &change->unit->nexuses, link) {
		if (nexus->initiator != change->initiator &&
		    find_registrant(change->state, nexus->initiator))
			scsi_raise(nexus, attention);
	}
}

static void set_reservation(const struct change *change, enum scsi_reservation_type type)
{
	change->state->type = type;
	change->state->holder = type && !is_held_by_all(type) ? change->initiator : 0;
}

static void end_reservation(const struct change *change)
{
	if (admits_registrants(change->state->type))
		tell_other_registrants(change, GATE_RESERVATIONS_RELEASED);
	set_reservation(change, SCSI_PR_NONE);
}

static void remove_registrant(const struct change *change, struct scsi_registrant *registrant)
{
	struct scsi_reservations *state = change->state;
	bool was_holder = state->holder == registrant->initiator;

	state->registrant_count--;
	memmove(registrant, registrant + 1,
		(state->registrants + state->registrant_count - registrant) * sizeof(*registrant));
	if (was_holder || !state->registrant_count)
		end_reservation(change);
}

static enum plx_scsi_result change_key(const struct change *change, struct scsi_registrant *own)
{
	struct scsi_reservations *state = change->state;

	if (change->action == SCSI_PR_REGISTER && change->key != (own ? own->key : 0))
		return PLX_SCSI_CONFLICT;
	if (own && change->action_key) {
		own->key = change->action_key;
	} else if (own) {
		remove_registrant(change, own);
	} else if (change->action_key) {
		if (state->registrant_count == SCSI_MAX_REGISTRANTS)
			return PLX_SCSI_TOO_MANY_REGISTRANTS;
		state->registrants[state->registrant_count++] =
			(struct scsi_registrant){ change->initiator, change->action_key };
	}
	if (own || change->action_key)
		state->is_kept = change->asks_to_keep;
	change->unit->generation++;
	return PLX_SCSI_GOOD;
}

static enum plx_scsi_result reserve(const struct change *change)
{
	struct scsi_reservations *state = change->state;

	if (state->type && (state->type != change->type || !holds(state, change->initiator)))
		return PLX_SCSI_CONFLICT;
	set_reservation(change, change->type);
	return PLX_SCSI_GOOD;
}

static enum plx_scsi_result release(const struct change *change)
{
	if (!holds(change->state, change->initiator))
		return PLX_SCSI_GOOD;
	if (change->state->type != change->type)
		return PLX_SCSI_BAD_RELEASE;
	end_reservation(change);
	return PLX_SCSI_GOOD;
}

static enum plx_scsi_result clear(const struct change *change)
{
	tell_other_registrants(change, GATE_RESERVATIONS_PREEMPTED);
	set_reservation(change, SCSI_PR_NONE);
	change->state->registrant_count = 0;
	change->unit->generation++;
	return PLX_SCSI_GOOD;
}

/* Removes those with the action key (with 0, all) and lists them. Returns how many. */
static unsigned evict(const struct change *change, bool spares_own, uint64_t *evicted)
{
	struct scsi_reservations *state = change->state;
	unsigned count = 0;

	for (unsigned i = state->registrant_count; i-- > 0;) {
		struct scsi_registrant *registrant = &state->registrants[i];

		if ((change->action_key && registrant->key != change->action_key) ||
		    (spares_own && registrant->initiator == change->initiator))
			continue;
		evicted[count++] = registrant->initiator;
		remove_registrant(change, registrant);
	}
	return count;
}

/* Tells an evicted initiator, and returns how many of its commands there are to wait for. */
static unsigned fence(const struct change *change, uint64_t initiator)
{
	unsigned interrupted = 0;

	plx_list_for_each(struct plx_scsi_nexus, nexus, &change->unit->nexuses, link) {
		if (nexus->initiator != initiator)
			continue;
		if (initiator != change->initiator)
			scsi_raise(nexus, GATE_REGISTRATIONS_PREEMPTED);
		if (change->action == SCSI_PR_PREEMPT_AND_ABORT)
			interrupted += scsi_interrupt(nexus, PLX_SCSI_ABORTED);
	}
	return interrupted;
}

static enum plx_scsi_result preempt(const struct change *change)
{
	struct scsi_reservations *state = change->state;
	enum scsi_reservation_type old_type = state->type;
	uint64_t holder_key = state->holder ? find_registrant(state, state->holder)->key : 0;
	bool takes_over = old_type && change->action_key == holder_key;
	uint64_t evicted[SCSI_MAX_REGISTRANTS];
	unsigned interrupted = 0;

	if (!takes_over && !change->action_key)
		return PLX_SCSI_BAD_LIST_FIELD;
	if (takes_over && !is_valid_type(change->type))
		return PLX_SCSI_BAD_CDB_FIELD;
	if (takes_over)
		set_reservation(change, change->type);
	unsigned count = evict(change, takes_over, evicted);
	if (!takes_over && !count)
		return PLX_SCSI_CONFLICT;
	if (takes_over && old_type != change->type)
		tell_other_registrants(change, GATE_RESERVATIONS_RELEASED);
	change->unit->generation++;

	/* Close the gates first: then every command that got through is found. */
	scsi_publish_access(change->unit);
	for (unsigned i = 0; i < count; i++)
		interrupted += fence(change, evicted[i]);
	/* Success promises that none of their writes can still land. */
	if (interrupted && scsi_await_interrupted(change->unit) != PLX_SCSI_GOOD)
		return PLX_SCSI_TASKS_STUCK;
	return PLX_SCSI_GOOD;
}

static bool is_registering(enum scsi_reserve_out_action action)
{
	return action == SCSI_PR_REGISTER || action == SCSI_PR_REGISTER_IGNORING_KEY;
}

static enum plx_scsi_result apply(const struct change *change)
{
	struct scsi_registrant *own = find_registrant(change->state, change->initiator);

	if (is_registering(change->action))
		return change_key(change, own);
	if (!own || own->key != change->key)
		return PLX_SCSI_CONFLICT;
	switch (change->action) {
	case SCSI_PR_RESERVE:
		return is_valid_type(change->type) ? reserve(change) : PLX_SCSI_BAD_CDB_FIELD;
	case SCSI_PR_RELEASE:
		return release(change);
	case SCSI_PR_CLEAR:
		return clear(change);
	default:
		return preempt(change);
	}
}

enum plx_scsi_result scsi_reserve_out(struct plx_scsi_command *command)
{
	enum { LIST_BYTES = 24, THROUGH_POWER_LOSS = 0x01, OTHER_INITIATORS = 0x08 };
	struct plx_scsi_nexus *nexus = command->path->nexus;
	uint64_t sent_bytes = scsi_get(command->cdb + 5, 4);
	uint8_t list[LIST_BYTES];

	if (nexus->unit->reserved_by)
		return PLX_SCSI_CONFLICT;
	if (sent_bytes < sizeof(list))
		return PLX_SCSI_BAD_LIST_LENGTH;
	if (!scsi_fetch(command, list, sizeof(list)))
		return PLX_SCSI_OVERRUN;
	struct change change = {
		.unit = nexus->unit,
		.state = &nexus->unit->persistent,
		.initiator = nexus->initiator,
		.action = command->cdb[1] & SCSI_ACTION_MASK,
		.type = command->cdb[2],
		.key = scsi_get(list, 8),
		.action_key = scsi_get(list + 8, 8),
		.asks_to_keep = list[20] & THROUGH_POWER_LOSS,
	};
	if (list[20] & OTHER_INITIATORS ||
	    (is_registering(change.action) && change.asks_to_keep && !nexus->unit->file))
		return PLX_SCSI_BAD_LIST_FIELD;
	if (sent_bytes != sizeof(list))
		return PLX_SCSI_BAD_LIST_LENGTH;

	bool was_kept = change.state->is_kept;
	enum plx_scsi_result result = apply(&change);
	bool was_applied = result == PLX_SCSI_GOOD || result == PLX_SCSI_TASKS_STUCK;
	scsi_publish_access(nexus->unit);
	if (was_applied && (was_kept || change.state->is_kept) &&
	    !scsi_store_reservations(nexus->unit))
		return PLX_SCSI_TARGET_FAILURE;
	return result;
}
