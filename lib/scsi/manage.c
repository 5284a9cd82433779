/*
 * Commands that run in a control task, and task management.
 *
 * A block device cannot be asked to drop one I/O, and until that has ended it may still touch the
 * initiator's memory. So to abort a command is to mark it, which stops a long job at its next
 * step, and to wait for it.
 */
#include "internal.h"

static void finish_managed(void *arg)
{
	struct plx_scsi_command *command = arg;

	scsi_finish(command, command->managed.result);
}

/* The first task serves those that come while it waits, so a unit holds one thread at most. */
static void take_turn(struct plx_task *task)
{
	struct plx_scsi_command *command =
		plx_container_of(task, struct plx_scsi_command, managed.task);
	struct scsi_unit *unit = command->path->nexus->unit;

	plx_list_append(&unit->managed, &command->managed.link);
	if (unit->is_managing)
		return;
	unit->is_managing = true;
	/* A pending command keeps its nexus, and so the unit, while this yields. */
	while ((command = plx_list_pop(&unit->managed, struct plx_scsi_command, managed.link))) {
		command->managed.result = command->managed.run(command);
		plx_reactor_call(command->path->reactor, finish_managed, command);
		if (!plx_list_is_empty(&unit->managed))
			plx_task_yield();
	}
	unit->is_managing = false;
}

enum plx_scsi_result scsi_run_managed(struct plx_scsi_command *command, scsi_handler *run)
{
	scsi_hold(command, true);
	command->managed.run = run;
	command->managed.task.run = take_turn;
	plx_task_start(&command->managed.task);
	return PLX_SCSI_PENDING;
}

/* Counts the commands of a nexus that are with the device, and may mark them. */
struct search {
	const uint64_t *tag; /* NULL for any */
	bool only_interrupted;
	enum plx_scsi_result interrupt_as;

	struct plx_scsi_nexus *nexus;
	unsigned found;
};

static void search_path(struct search *search, struct plx_scsi_path *path)
{
	plx_list_for_each(struct plx_scsi_command, command, &path->pending, link) {
		if (command->is_managed || (search->tag && *search->tag != command->tag) ||
		    (search->only_interrupted && !command->interruption))
			continue;
		search->found++;
		if (search->interrupt_as)
			command->interruption = search->interrupt_as;
	}
}

static void search_reactor(void *arg)
{
	struct search *search = arg;

	plx_list_for_each(struct plx_scsi_path, path, &search->nexus->paths, link) {
		if (path->reactor == plx_reactor_current())
			search_path(search, path);
	}
}

static unsigned search_nexus(struct plx_scsi_nexus *nexus, struct search search)
{
	bool was_searched[PLX_MAX_REACTORS] = { false };

	search.nexus = nexus;
	plx_list_for_each(struct plx_scsi_path, path, &nexus->paths, link) {
		unsigned index = plx_reactor_index(path->reactor);

		if (!was_searched[index])
			plx_reactor_call(path->reactor, search_reactor, &search);
		was_searched[index] = true;
	}
	return search.found;
}

static unsigned search_unit(struct scsi_unit *unit, struct search search)
{
	unsigned found = 0;

	plx_list_for_each(struct plx_scsi_nexus, nexus, &unit->nexuses, link)
		found += search_nexus(nexus, search);
	return found;
}

unsigned scsi_interrupt(struct plx_scsi_nexus *nexus, enum plx_scsi_result as)
{
	return search_nexus(nexus, (struct search){ .interrupt_as = as });
}

static bool has_no_interrupted(void *unit)
{
	return !search_unit(unit, (struct search){ .only_interrupted = true });
}

enum plx_scsi_result scsi_await_interrupted(struct scsi_unit *unit)
{
	if (!plx_task_wait_until(has_no_interrupted, unit, PLX_DRAIN_TIMEOUT_MS))
		return PLX_SCSI_GOOD;
	plx_log_limited(PLX_LOG_WARNING, "%s still holds I/O that a SCSI initiator asked to abort",
			unit->disk->name);
	return PLX_SCSI_TASKS_STUCK;
}

static enum plx_scsi_result reset_unit(struct plx_scsi_nexus *requester)
{
	struct scsi_unit *unit = requester->unit;
	struct plx_error error = { 0 };

	/* The device may have other users: leave it alone unless it holds something of ours. */
	if (search_unit(unit, (struct search){ .interrupt_as = PLX_SCSI_RESET }) &&
	    plx_bdev_reset(requester->handle, &error)) {
		plx_log_limited(PLX_LOG_WARNING, "Cannot reset %s: %s", unit->disk->name,
				error.hint);
		return PLX_SCSI_TASKS_STUCK;
	}
	plx_list_for_each(struct plx_scsi_nexus, nexus, &unit->nexuses, link)
		scsi_raise(nexus, GATE_UNIT_WAS_RESET);
	unit->reserved_by = 0;
	scsi_publish_access(unit);
	return scsi_await_interrupted(unit);
}

static enum plx_scsi_result run_function(struct plx_scsi_command *command)
{
	enum plx_scsi_function function = command->function;
	struct plx_scsi_nexus *nexus = command->path->nexus;
	bool is_for_one = function == PLX_SCSI_ABORT_TASK || function == PLX_SCSI_QUERY_TASK;
	struct search search = { .tag = is_for_one ? &command->tag : NULL };

	if (function == PLX_SCSI_QUERY_TASK || function == PLX_SCSI_QUERY_TASK_SET)
		return search_nexus(nexus, search) ? PLX_SCSI_TASK_FOUND : PLX_SCSI_GOOD;
	if (function == PLX_SCSI_RESET_UNIT)
		return reset_unit(nexus);

	search.interrupt_as = function == PLX_SCSI_RESET_NEXUS ? PLX_SCSI_RESET : PLX_SCSI_ABORTED;
	enum plx_scsi_result result =
		search_nexus(nexus, search) ? scsi_await_interrupted(nexus->unit) : PLX_SCSI_GOOD;
	if (function == PLX_SCSI_RESET_NEXUS && result == PLX_SCSI_GOOD)
		plx_scsi_nexus_lost(nexus);
	return result;
}

void plx_scsi_manage(struct plx_scsi_path *path, struct plx_scsi_command *command,
		     enum plx_scsi_function function)
{
	command->path = path;
	command->function = function;
	scsi_run_managed(command, run_function);
}
