/* Metrics of the paths to NVMe disks. */
#include "internal.h"

#include <pollux/metrics.h>

#include <stdio.h>

PLX_GAUGE(path_up, "1 if this path to the disk can carry I/O.");
PLX_GAUGE(path_state, "Always 1; the label gives the path's ANA state, or why it is down.");

static const char *state_of(const struct path *path)
{
	if (path->controller->state != CONTROLLER_ENABLED)
		return controller_state_name(path->controller);
	return path_ana_state_name(path);
}

static void collect_path(struct plx_scrape *scrape, const struct path *path)
{
	const struct address *address = controller_address(path->controller);
	const struct plx_nvme_trid *trid = &address->trid;
	struct plx_labels labels;

	labels.bytes = 0;
	plx_labels_add(&labels, "bdev", path->disk->bdev.info.name);
	plx_labels_add(&labels, "trtype", plx_nvme_trtype_name(trid->trtype));
	plx_labels_add(&labels, "traddr", trid->traddr);
	plx_labels_add(&labels, "trsvcid", trid->trsvcid);
	/* Two paths to one address differ in these. */
	if (address->hostaddr[0])
		plx_labels_add(&labels, "hostaddr", address->hostaddr);
	if (address->hostsvcid[0])
		plx_labels_add(&labels, "hostsvcid", address->hostsvcid);
	plx_scrape_add(scrape, &path_up, &labels, path_rank(path) != RANK_UNUSABLE);
	plx_labels_add(&labels, "state", state_of(path));
	plx_scrape_add(scrape, &path_state, &labels, 1);
}

static void collect_paths(struct plx_scrape *scrape)
{
	plx_list_for_each(struct group, group, &nvme_groups, link) {
		plx_list_for_each(struct disk, disk, &group->disks, link) {
			plx_list_for_each(struct path, path, &disk->paths, disk_link)
				collect_path(scrape, path);
		}
	}
}

PLX_COLLECTOR(collect_paths);
