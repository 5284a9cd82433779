/* Several initiators on one SCSI disk: reservations and task management. */
/* uses: scsi */
#include "scsi_rig.h"

enum { ALICE_KEY = 0xa, BOB_KEY = 0xb };

#define WRITE_ONE CDB(SCSI_WRITE_10, [8] = 1)

static enum plx_scsi_result try_read(struct initiator *from)
{
	return ask(from, CDB(SCSI_READ_10, [8] = 1), BLOCK);
}

static enum plx_scsi_result try_write(struct initiator *from)
{
	return send_out(from, WRITE_ONE, BLOCK);
}

static void start_change(struct call *call, struct initiator *from, unsigned action, unsigned type,
			 uint64_t key, uint64_t action_key)
{
	memset(data, 0, 24);
	scsi_put(data, 8, key);
	scsi_put(data + 8, 8, action_key);
	call_start(call, from, CDB(SCSI_PERSISTENT_RESERVE_OUT, action, type, [8] = 24), 24, true);
}

static enum plx_scsi_result change(struct initiator *from, unsigned action, unsigned type,
				   uint64_t key, uint64_t action_key)
{
	struct call call;

	start_change(&call, from, action, type, key, action_key);
	return call_wait(&call);
}

/* Returns the length of what follows the header. */
static unsigned report(unsigned action)
{
	CU_ASSERT_EQUAL(ask(&carol, CDB(SCSI_PERSISTENT_RESERVE_IN, action, [7] = 16), 4096),
			PLX_SCSI_GOOD);
	return scsi_get(data + 4, 4);
}

static bool is_reserved(unsigned type, uint64_t key)
{
	return report(SCSI_PR_READ_RESERVATION) == 16 && scsi_get(data + 8, 8) == key &&
	       data[21] == type;
}

/* Alice and Bob register, and Alice reserves. */
static void begin_reserved(unsigned type)
{
	rig_begin();
	CU_ASSERT_EQUAL(change(&alice, SCSI_PR_REGISTER, 0, 0, ALICE_KEY), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(change(&bob, SCSI_PR_REGISTER, 0, 0, BOB_KEY), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(change(&alice, SCSI_PR_RESERVE, type, ALICE_KEY, 0), PLX_SCSI_GOOD);
}

static void start_function_on_reactor(void *arg)
{
	struct call *call = arg;

	plx_scsi_manage(call->from->path, &call->command, call->cdb[0]);
}

static void start_function(struct call *call, struct initiator *from,
			   enum plx_scsi_function function, const struct call *about)
{
	*call = (struct call){ .command = { .tag = (uintptr_t)about, .done = call_done },
			       .from = from,
			       .cdb = { function } };
	plx_reactor_call(from->reactor, start_function_on_reactor, call);
}

static enum plx_scsi_result manage(struct initiator *from, enum plx_scsi_function function,
				   const struct call *about)
{
	struct call call;

	start_function(&call, from, function, about);
	return call_wait(&call);
}

static void look_at_held(void *is_held)
{
	*(bool *)is_held = disk.held;
}

static bool is_held(void *arg)
{
	bool answer;

	plx_reactor_call(alice.reactor, look_at_held, &answer);
	return answer;
}

static void start_held(struct call *call, const uint8_t *cdb)
{
	disk.holds_next = true;
	memset(data, 1, BLOCK);
	call_start(call, &alice, cdb, BLOCK, true);
	CU_ASSERT_FALSE(plx_task_wait_until(is_held, NULL, 60000));
}

static bool is_still_pending(struct call *call)
{
	return plx_event_wait(&call->ended, 50);
}

TEST(reserve_shuts_others_out_until_release)
{
	rig_begin();
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_RESERVE_6), 0), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_RESERVE_10), 0), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(try_write(&alice), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(ask(&bob, CDB(SCSI_RESERVE_6), 0), PLX_SCSI_CONFLICT);
	CU_ASSERT_EQUAL(ask(&bob, CDB(SCSI_RELEASE_6), 0), PLX_SCSI_GOOD);
	CU_ASSERT(try_read(&bob) == PLX_SCSI_CONFLICT && probe(&bob) == PLX_SCSI_CONFLICT);
	CU_ASSERT_EQUAL(ask(&bob, CDB(SCSI_INQUIRY, [4] = 36), 36), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(change(&alice, SCSI_PR_REGISTER, 0, 0, 1), PLX_SCSI_CONFLICT);
	CU_ASSERT_EQUAL(ask(&alice, CDB(SCSI_RELEASE_10), 0), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(try_write(&bob), PLX_SCSI_GOOD);
}

TEST(resets_end_a_reserve)
{
	rig_begin();
	ask(&alice, CDB(SCSI_RESERVE_6), 0);
	CU_ASSERT_EQUAL(manage(&bob, PLX_SCSI_RESET_NEXUS, NULL), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(probe(&bob), PLX_SCSI_NEXUS_WAS_LOST);
	CU_ASSERT_EQUAL(probe(&bob), PLX_SCSI_CONFLICT);
	CU_ASSERT_EQUAL(manage(&alice, PLX_SCSI_RESET_NEXUS, NULL), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(ask(&bob, CDB(SCSI_RESERVE_6), 0), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(manage(&carol, PLX_SCSI_RESET_UNIT, NULL), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(probe(&alice), PLX_SCSI_UNIT_WAS_RESET);
	CU_ASSERT_EQUAL(probe(&alice), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(probe(&bob), PLX_SCSI_UNIT_WAS_RESET);
}

TEST(each_type_admits_whom_it_should)
{
	static const struct {
		unsigned type;
		bool registrant_writes, stranger_reads;
	} types[] = { { 1, false, true }, { 3, false, false }, { 5, true, true },
		      { 6, true, false }, { 7, true, true },   { 8, true, false } };

	for (size_t i = 0; i < PLX_COUNT_OF(types); i++) {
		unsigned type = types[i].type;
		bool registrant_writes = types[i].registrant_writes;

		begin_reserved(type);
		CU_ASSERT(is_reserved(type, type < 7 ? ALICE_KEY : 0));
		CU_ASSERT(!try_read(&alice) && !try_write(&alice) && !probe(&carol));
		CU_ASSERT_EQUAL(!try_write(&bob), registrant_writes);
		CU_ASSERT_EQUAL(!try_read(&bob), registrant_writes || types[i].stranger_reads);
		CU_ASSERT_EQUAL(!try_read(&carol), types[i].stranger_reads);
		CU_ASSERT_EQUAL(try_write(&carol), PLX_SCSI_CONFLICT);
		CU_ASSERT_EQUAL(ask(&carol, CDB(SCSI_WRITE_SAME_16, 1, [13] = 1), 0),
				PLX_SCSI_CONFLICT);
		CU_ASSERT_EQUAL(ask(&carol, CDB(SCSI_UNMAP), 0), PLX_SCSI_CONFLICT);
		CU_ASSERT_EQUAL(ask(&carol, CDB(SCSI_RESERVE_6), 0), PLX_SCSI_CONFLICT);
		CU_ASSERT_EQUAL(!change(&bob, SCSI_PR_RESERVE, type, BOB_KEY, 0), type >= 7);

		CU_ASSERT_EQUAL(change(&alice, SCSI_PR_RELEASE, type ^ 2, ALICE_KEY, 0),
				PLX_SCSI_BAD_RELEASE);
		CU_ASSERT_EQUAL(change(&alice, SCSI_PR_RELEASE, type, ALICE_KEY, 0), PLX_SCSI_GOOD);
		CU_ASSERT_EQUAL(probe(&bob),
				registrant_writes ? PLX_SCSI_RESERVATIONS_RELEASED : PLX_SCSI_GOOD);
		CU_ASSERT(!probe(&alice) && !try_write(&carol));
	}
}

TEST(keys_are_checked_and_counted)
{
	begin_reserved(SCSI_PR_WRITE_EXCLUSIVE);
	CU_ASSERT_EQUAL(change(&carol, SCSI_PR_REGISTER, 0, 5, 6), PLX_SCSI_CONFLICT);
	CU_ASSERT_EQUAL(change(&carol, SCSI_PR_CLEAR, 0, 0, 0), PLX_SCSI_CONFLICT);
	CU_ASSERT_EQUAL(change(&bob, SCSI_PR_CLEAR, 0, ALICE_KEY, 0), PLX_SCSI_CONFLICT);
	CU_ASSERT_EQUAL(change(&alice, SCSI_PR_RESERVE, 2, ALICE_KEY, 0), PLX_SCSI_BAD_CDB_FIELD);
	CU_ASSERT_EQUAL(change(&alice, SCSI_PR_REGISTER_IGNORING_KEY, 0, 99, 0xaa), PLX_SCSI_GOOD);
	CU_ASSERT(is_reserved(SCSI_PR_WRITE_EXCLUSIVE, 0xaa));
	CU_ASSERT_EQUAL(report(SCSI_PR_READ_KEYS), 16);
	CU_ASSERT(scsi_get(data, 4) == 3 && data[15] == 0xaa && data[23] == BOB_KEY);
	CU_ASSERT_EQUAL(report(SCSI_PR_READ_FULL_STATUS), 96);
	CU_ASSERT(data[8 + 12] == 1 && data[8 + 13] == SCSI_PR_WRITE_EXCLUSIVE && !data[56 + 12]);
	CU_ASSERT_EQUAL(change(&alice, SCSI_PR_REGISTER, 0, 0xaa, 0), PLX_SCSI_GOOD);
	CU_ASSERT(!report(SCSI_PR_READ_RESERVATION) && !try_write(&carol));
}

TEST(a_reservation_of_all_lasts_until_the_last_leaves)
{
	begin_reserved(SCSI_PR_EXCLUSIVE_ACCESS_ALL);
	change(&alice, SCSI_PR_REGISTER, 0, ALICE_KEY, 0);
	CU_ASSERT(try_read(&alice) == PLX_SCSI_CONFLICT && !try_write(&bob));
	change(&bob, SCSI_PR_REGISTER, 0, BOB_KEY, 0);
	CU_ASSERT_EQUAL(try_write(&alice), PLX_SCSI_GOOD);
}

TEST(preempting_the_holder_takes_its_place)
{
	begin_reserved(SCSI_PR_WRITE_EXCLUSIVE);
	CU_ASSERT_EQUAL(change(&bob, SCSI_PR_PREEMPT, 3, BOB_KEY, 0), PLX_SCSI_BAD_LIST_FIELD);
	CU_ASSERT_EQUAL(change(&bob, SCSI_PR_PREEMPT, 3, BOB_KEY, 99), PLX_SCSI_CONFLICT);
	change(&carol, SCSI_PR_REGISTER, 0, 0, 0xc);
	CU_ASSERT_EQUAL(change(&bob, SCSI_PR_PREEMPT, 3, BOB_KEY, ALICE_KEY), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(try_read(&alice), PLX_SCSI_CONFLICT);
	CU_ASSERT_EQUAL(probe(&alice), PLX_SCSI_REGISTRATIONS_PREEMPTED);
	CU_ASSERT_EQUAL(probe(&carol), PLX_SCSI_RESERVATIONS_RELEASED);
	CU_ASSERT(is_reserved(3, BOB_KEY) && report(SCSI_PR_READ_KEYS) == 16);
}

TEST(preempting_all_registrants_needs_no_key)
{
	begin_reserved(SCSI_PR_WRITE_EXCLUSIVE_ALL);
	CU_ASSERT_EQUAL(change(&bob, SCSI_PR_PREEMPT, 1, BOB_KEY, 0), PLX_SCSI_GOOD);
	CU_ASSERT(is_reserved(1, BOB_KEY) && report(SCSI_PR_READ_KEYS) == 8);
}

TEST(clear_removes_everything_and_says_so)
{
	begin_reserved(SCSI_PR_WRITE_EXCLUSIVE);
	CU_ASSERT_EQUAL(change(&bob, SCSI_PR_CLEAR, 0, BOB_KEY, 0), PLX_SCSI_GOOD);
	CU_ASSERT(probe(&alice) == PLX_SCSI_RESERVATIONS_PREEMPTED && !probe(&bob));
	CU_ASSERT(!report(SCSI_PR_READ_KEYS) && !report(SCSI_PR_READ_RESERVATION));
}

TEST(a_persistent_reservation_outlives_resets_and_its_nexus)
{
	begin_reserved(SCSI_PR_WRITE_EXCLUSIVE);
	manage(&bob, PLX_SCSI_RESET_UNIT, NULL);
	plx_scsi_nexus_close(alice.nexus);
	CU_ASSERT_EQUAL(try_write(&bob), PLX_SCSI_UNIT_WAS_RESET);
	CU_ASSERT_EQUAL(try_write(&bob), PLX_SCSI_CONFLICT);
	initiator_join(&alice, "alice", 0);
	CU_ASSERT_EQUAL(try_write(&alice), PLX_SCSI_GOOD);
}

TEST(registrations_have_a_limit)
{
	rig_begin();
	for (unsigned i = 0; i <= 64; i++) {
		struct initiator guest;

		initiator_join(&guest, (char[]){ '0' + i, 0 }, 0);
		CU_ASSERT_EQUAL(change(&guest, SCSI_PR_REGISTER, 0, 0, 1),
				i < 64 ? PLX_SCSI_GOOD : PLX_SCSI_TOO_MANY_REGISTRANTS);
		plx_scsi_nexus_close(guest.nexus);
	}
	CU_ASSERT_EQUAL(report(SCSI_PR_READ_FULL_STATUS), 64 * 48);
}

static bool is_fenced(void *initiator)
{
	return send_out(initiator, CDB(SCSI_READ_10), 0) == PLX_SCSI_CONFLICT;
}

TEST(preempt_and_abort_waits_for_the_victims_writes)
{
	struct call write, preempt;

	begin_reserved(SCSI_PR_EXCLUSIVE_ACCESS);
	start_held(&write, WRITE_ONE);
	start_change(&preempt, &bob, SCSI_PR_PREEMPT_AND_ABORT, 3, BOB_KEY, ALICE_KEY);
	CU_ASSERT_FALSE(plx_task_wait_until(is_fenced, &alice, 60000));
	CU_ASSERT(is_still_pending(&preempt));
	disk_let_go();
	CU_ASSERT(call_wait(&preempt) == PLX_SCSI_GOOD && call_wait(&write) == PLX_SCSI_GOOD);
}

TEST(queries_find_only_the_initiators_own_task)
{
	struct call write;

	rig_begin();
	start_held(&write, WRITE_ONE);
	CU_ASSERT_EQUAL(manage(&alice, PLX_SCSI_QUERY_TASK, &write), PLX_SCSI_TASK_FOUND);
	CU_ASSERT_EQUAL(manage(&alice, PLX_SCSI_QUERY_TASK, NULL), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(manage(&alice, PLX_SCSI_QUERY_TASK_SET, NULL), PLX_SCSI_TASK_FOUND);
	CU_ASSERT_EQUAL(manage(&bob, PLX_SCSI_QUERY_TASK_SET, NULL), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(manage(&alice, PLX_SCSI_ABORT_TASK, NULL), PLX_SCSI_GOOD);
	CU_ASSERT_EQUAL(manage(&bob, PLX_SCSI_ABORT_TASK_SET, NULL), PLX_SCSI_GOOD);
	disk_let_go();
	CU_ASSERT_EQUAL(call_wait(&write), PLX_SCSI_GOOD);
}

TEST(abort_waits_for_the_device_and_stops_a_long_job)
{
	struct call fill, function;

	rig_begin();
	start_held(&fill, CDB(SCSI_WRITE_SAME_10, [7] = 4));
	start_function(&function, &alice, PLX_SCSI_ABORT_TASK, &fill);
	CU_ASSERT(is_still_pending(&function));
	disk_let_go();
	CU_ASSERT(call_wait(&function) == PLX_SCSI_GOOD && call_wait(&fill) == PLX_SCSI_ABORTED);
	CU_ASSERT_EQUAL(disk.io_count, 1);
}

TEST(a_unit_reset_ends_everyones_commands)
{
	struct call write;

	rig_begin();
	start_held(&write, WRITE_ONE);
	CU_ASSERT_EQUAL(manage(&bob, PLX_SCSI_RESET_UNIT, NULL), PLX_SCSI_GOOD);
	CU_ASSERT(!is_still_pending(&write) && call_wait(&write) == PLX_SCSI_RESET);
}

int main(void)
{
	return rig_run("scsi_sharing");
}
