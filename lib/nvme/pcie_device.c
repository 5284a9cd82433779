/* Drives on the PCI bus: finding them, taking them, and hearing when they come and go. */
#include "pcie.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

struct drive {
	struct pcie_ctrlr pcie;
	struct plx_pci_device *device;
	struct plx_watch *recall;
};

struct probe {
	const struct plx_nvme_trid *wanted;
	void (*found)(void *arg, const struct plx_nvme_trid *trid);
	void *arg;
};

struct plx_nvme_hotplug {
	int fd;
	struct plx_watch *watch;
	void (*arrived)(void *arg);
	void *arg;
};

static struct drive *drive_of(struct plx_nvme_ctrlr *ctrlr)
{
	return plx_container_of(ctrlr, struct drive, pcie.ctrlr);
}

static void offer(void *arg, const char *address)
{
	const struct probe *probe = arg;
	struct plx_nvme_trid trid = { .trtype = PLX_NVME_PCIE };

	snprintf(trid.traddr, sizeof(trid.traddr), "%s", address);
	if (!*probe->wanted->traddr || plx_nvme_trid_equals(&trid, probe->wanted))
		probe->found(probe->arg, &trid);
}

static int probe_drives(const struct plx_nvme_trid *trid, const struct plx_nvme_options *options,
			void (*found)(void *arg, const struct plx_nvme_trid *trid), void *arg,
			struct plx_error *error)
{
	return plx_pci_scan(PLX_PCI_CLASS_NVME, offer, &(struct probe){ trid, found, arg }, error);
}

static int allow_dma(struct pcie_ctrlr *pcie, bool is_allowed)
{
	return plx_pci_set_bus_master(drive_of(&pcie->ctrlr)->device, is_allowed);
}

static void on_recall(void *arg)
{
	struct drive *drive = arg;
	struct plx_watch *watch = drive->recall;

	drive->recall = NULL;
	nvme_ctrlr_remove(&drive->pcie.ctrlr,
			  "it was unplugged, or unbound from its kernel driver");
	plx_watch_stop(watch);
}

static void close_drive(struct plx_nvme_ctrlr *ctrlr)
{
	struct drive *drive = drive_of(ctrlr);

	plx_watch_stop(drive->recall);
	drive->recall = NULL;
	pcie_ctrlr_finish(&drive->pcie);
	plx_control_unlock();
	plx_pci_close(drive->device);
	plx_control_lock();
}

static int watch_for_recall(struct drive *drive, struct plx_error *error)
{
	const struct plx_pci_device *device = drive->device;

	if (device->recall_fd < 0)
		return 0;
	drive->recall = plx_watch_start(device->recall_fd, device->recall_events, on_recall, drive);
	return drive->recall ? 0 : plx_fail_errno(error, NULL, "Cannot watch %s", device->address);
}

static int open_drive(struct plx_nvme_ctrlr *ctrlr, struct plx_error *error)
{
	struct drive *drive = drive_of(ctrlr);

	plx_control_unlock();
	int result =
		plx_pci_open(ctrlr->info.trid.traddr, PLX_PCI_CLASS_NVME, &drive->device, error);
	plx_control_lock();
	if (result)
		return result;
	ctrlr->info.numa_node = drive->device->numa_node;
	drive->pcie.registers = drive->device->registers;
	drive->pcie.register_bytes = drive->device->register_bytes;
	drive->pcie.iova_map = drive->device->iova_map;
	drive->pcie.allow_dma = allow_dma;
	result = pcie_ctrlr_prepare(&drive->pcie, error);
	if (!result)
		result = watch_for_recall(drive, error);
	if (result)
		close_drive(ctrlr);
	return result;
}

__attribute__((constructor)) static void register_transport(void)
{
	static struct nvme_transport transport = { .trtype = PLX_NVME_PCIE,
						   .ctrlr_bytes = sizeof(struct drive),
						   .probe = probe_drives,
						   .open = open_drive,
						   .close = close_drive };

	pcie_transport_register(&transport);
}

static void on_kernel_news(void *arg)
{
	struct plx_nvme_hotplug *hotplug = arg;

	if (plx_pci_monitor_read(hotplug->fd))
		hotplug->arrived(hotplug->arg);
}

struct plx_nvme_hotplug *plx_nvme_hotplug_start(void (*arrived)(void *arg), void *arg,
						struct plx_error *error)
{
	struct plx_nvme_hotplug *hotplug = malloc(sizeof(*hotplug));

	if (!hotplug) {
		plx_fail_no_memory(error);
		return NULL;
	}
	*hotplug = (struct plx_nvme_hotplug){ plx_pci_monitor_open(error), NULL, arrived, arg };
	if (hotplug->fd >= 0) {
		hotplug->watch = plx_watch_start(hotplug->fd, EPOLLIN, on_kernel_news, hotplug);
		if (hotplug->watch)
			return hotplug;
		plx_fail_errno(error, NULL, "Cannot watch for new drives");
		close(hotplug->fd);
	}
	free(hotplug);
	return NULL;
}

void plx_nvme_hotplug_stop(struct plx_nvme_hotplug *hotplug)
{
	if (!hotplug)
		return;
	plx_watch_stop(hotplug->watch);
	close(hotplug->fd);
	free(hotplug);
}
