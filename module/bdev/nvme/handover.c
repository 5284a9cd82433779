/*
 * Controllers in a takeover. The new daemon builds each one's disks from a description, whether or
 * not it can be reached. Over a network it then connects beside the old daemon, before the pause.
 * A drive has room for only one: it is attached once the old daemon has shut it down, and its I/O
 * waits until then.
 */
#include "internal.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define for_each_controller(controller)                                 \
	plx_list_for_each(struct group, each_group, &nvme_groups, link) \
		plx_list_for_each(struct controller, controller, &each_group->controllers, link)

struct key {
	char text[PLX_BDEV_MAX_NAME_BYTES + PLX_NVME_TRID_TEXT_BYTES + sizeof(struct address)];
};

static struct key key_of(struct controller *controller)
{
	const struct address *address = controller_address(controller);
	struct key key;

	snprintf(key.text, sizeof(key.text), "%s %s %s %s %s %s", controller->group->name,
		 plx_nvme_trtype_name(address->trid.trtype), address->trid.traddr,
		 address->trid.trsvcid, address->hostaddr, address->hostsvcid);
	return key;
}

static bool is_on_network(struct controller *controller)
{
	enum plx_nvme_trtype trtype = controller_address(controller)->trid.trtype;

	return trtype == PLX_NVME_TCP || trtype == PLX_NVME_RDMA;
}

static bool has_room_for_two(struct controller *controller)
{
	return is_on_network(controller) && !controller_address(controller)->hostsvcid[0];
}

/* ---- The old daemon ---- */

static int check_settled(struct plx_error *error)
{
	for_each_controller(controller) {
		if (controller->wants_delete || controller->state == CONTROLLER_ATTACHING)
			return plx_fail(error, -EBUSY, "busy", NULL,
					"The NVMe controller '%s' is still being %s.",
					controller->group->name,
					controller->wants_delete ? "detached" : "attached");
	}
	return 0;
}

static int export_plan(struct plx_record *all, struct plx_error *error)
{
	for_each_controller(controller) {
		struct plx_record *record = plx_record_add(all, key_of(controller).text);
		bool is_down = controller->state != CONTROLLER_ENABLED;

		plx_nvme_export(controller->nvme, plx_record_add(record, "driver"));
		plx_record_put(record, "is_disabled", controller->wants_disable);
		plx_record_put(record, "down_ticks", is_down ? controller->down_ticks ?: 1 : 0);
		plx_record_put(record, "hold_until_ticks",
			       is_down ? controller->hold_until_ticks : TICKS_NEVER);
		if (!controller->wants_disable)
			plx_handover_announce(
				"The NVMe controller '%s' at %s will be %s",
				controller->group->name,
				controller_address(controller)->trid.traddr,
				has_room_for_two(controller)
					? "connected anew"
					: "shut down and attached again, while its I/O waits");
	}
	return 0;
}

int disk_hand_over(struct plx_bdev *bdev, struct plx_record *record, struct plx_error *error)
{
	plx_list_for_each(struct path, path, &disk_of(bdev)->paths, disk_link)
		plx_record_put_text(plx_record_add(record, "path"), "controller",
				    key_of(path->controller).text);
	return 0;
}

struct departure {
	struct plx_task task;
	struct controller *controller;
};

static unsigned departure_count;

static void let_go(struct controller *controller)
{
	/* A target's cache outlives us, and a shutdown could wait long for a dead link. */
	if (controller->nvme)
		plx_nvme_let_go(controller->nvme, !is_on_network(controller));
	controller_put(controller);
	departure_count--;
}

static void depart(struct plx_task *task)
{
	struct departure *departure = plx_container_of(task, struct departure, task);

	let_go(departure->controller);
	free(departure);
}

static bool all_have_left(void *arg)
{
	return !departure_count;
}

/* All at once, since a drive may take seconds to shut down. */
static void leave(void)
{
	for_each_controller(controller) {
		struct departure *departure = malloc(sizeof(*departure));

		if (!departure)
			continue;
		*departure = (struct departure){ { .run = depart }, controller };
		controller->references++;
		departure_count++;
		plx_task_start(&departure->task);
	}
	hotplug_stop();
	plx_task_wait_until(all_have_left, NULL, PLX_DRAIN_TIMEOUT_MS);
}

/* ---- The new daemon ---- */

struct plx_record *controller_inherit(struct controller *controller)
{
	struct plx_record *record =
		plx_record_find(plx_handover_inherited("bdev_nvme"), key_of(controller).text);

	if (!record)
		return NULL;
	controller->is_inherited = true;
	plx_record_carry(record, "is_disabled", controller->wants_disable);
	plx_record_carry(record, "down_ticks", controller->down_ticks);
	plx_record_carry(record, "hold_until_ticks", controller->hold_until_ticks);
	return plx_record_nest(record, "driver");
}

static void order_paths(struct disk *disk)
{
	plx_record_for_each(entry, plx_bdev_inherited(disk->bdev.info.name), "path") {
		const char *key = plx_record_get_text(entry, "controller");

		plx_list_for_each(struct path, path, &disk->paths, disk_link) {
			if (strcmp(key_of(path->controller).text, key) != 0)
				continue;
			plx_list_remove(&path->disk_link);
			plx_list_append(&disk->paths, &path->disk_link);
			break;
		}
	}
}

static struct controller *next_to_connect(void)
{
	for_each_controller(controller) {
		if (controller->is_inherited && !controller->down_ticks &&
		    has_room_for_two(controller))
			return controller;
	}
	return NULL;
}

static int import_plan(struct plx_record *all, struct plx_error *error)
{
	plx_list_for_each(struct group, group, &nvme_groups, link) {
		plx_list_for_each(struct disk, disk, &group->disks, link)
			order_paths(disk);
	}
	/* One that fails now may only lack room at its target, and is tried again afterwards. */
	for (struct controller *controller; (controller = next_to_connect());) {
		struct plx_error ignored;

		controller->down_ticks = plx_ticks();
		if (!plx_nvme_reset(controller->nvme, &ignored))
			controller_release(controller);
	}
	return 0;
}

static void finish(void)
{
	for_each_controller(controller) {
		if (controller->is_inherited)
			controller_release(controller);
	}
}

PLX_HANDOVER(bdev_nvme, .version = 1, .layer = PLX_HANDOVER_DISKS,
	     .plan = { NULL, check_settled, export_plan, import_plan }, .leave = leave,
	     .finish = finish);
