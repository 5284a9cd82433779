/* Controllers behind a vfio-user socket: PCIe's rings, with registers that are messages. */
#include "pcie.h"
#include "vfio_link.h"

#include <pollux/util_unix.h>

#include <errno.h>
#include <linux/pci_regs.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { MAPPED_BYTES = PLX_NVME_REG_DOORBELLS + PLX_PAGE_BYTES, HANG_UP_MS = 1000 };

struct function {
	struct pcie_ctrlr pcie;
	struct vfio_link link;
};

/* The operations of every controller with rings, two of which this transport wraps. */
static struct nvme_transport rings;

static struct function *function_of(const struct pcie_ctrlr *pcie)
{
	return plx_container_of(pcie, struct function, pcie);
}

/* ---- Registers ---- */

/* A server that has gone may come back, so it looks failed rather than unplugged. */
static uint32_t read_register(struct pcie_ctrlr *pcie, uint32_t offset)
{
	uint32_t value;

	plx_control_unlock();
	int result = vfio_link_read(&function_of(pcie)->link, VFIO_PCI_BAR0_REGION_INDEX, offset,
				    sizeof(value), &value);
	plx_control_lock();
	if (result)
		return offset == PLX_NVME_REG_CSTS ? PLX_NVME_CSTS_FATAL : 0;
	return value;
}

static int write_region(struct pcie_ctrlr *pcie, uint32_t region, uint32_t offset, uint32_t bytes,
			uint32_t value)
{
	plx_control_unlock();
	int result = vfio_link_write(&function_of(pcie)->link, region, offset, bytes, value);
	plx_control_lock();
	return result;
}

static void write_register(struct pcie_ctrlr *pcie, uint32_t offset, uint32_t value)
{
	write_region(pcie, VFIO_PCI_BAR0_REGION_INDEX, offset, sizeof(value), value);
}

static bool post_register(struct pcie_ctrlr *pcie, uint32_t offset, uint32_t value)
{
	return vfio_link_post(&function_of(pcie)->link, offset, value);
}

static bool is_lost(struct pcie_ctrlr *pcie)
{
	const struct vfio_link *link = &function_of(pcie)->link;

	return link->is_broken || plx_unix_has_hung_up(link->fd);
}

static const struct pcie_remote remote = { read_register, write_register, post_register, is_lost };

/* The server's disks keep what they already have, so forbidding it does not stop them. */
static int allow_dma(struct pcie_ctrlr *pcie, bool is_allowed)
{
	uint16_t command = PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE |
			   (is_allowed ? PCI_COMMAND_MASTER : 0);
	int result = write_region(pcie, VFIO_PCI_CONFIG_REGION_INDEX, PCI_COMMAND, sizeof(command),
				  command);

	return is_allowed ? result : -EBUSY;
}

/* ---- The connection ---- */

struct region_reply {
	struct vfio_region_info info;
	struct plx_vfio_user_sparse_map sparse;
	struct vfio_region_sparse_mmap_area more_areas[7];
};

static bool offers_doorbells(const struct region_reply *reply, int fd)
{
	const struct vfio_region_sparse_mmap_area *area = &reply->sparse.area;
	struct stat file;

	return reply->info.flags & VFIO_REGION_INFO_FLAG_MMAP &&
	       reply->info.cap_offset == sizeof(reply->info) &&
	       reply->sparse.header.id == VFIO_REGION_INFO_CAP_SPARSE_MMAP &&
	       area->offset == PLX_NVME_REG_DOORBELLS && area->size >= PLX_PAGE_BYTES &&
	       !fstat(fd, &file) && (uint64_t)file.st_size >= reply->info.offset + MAPPED_BYTES;
}

/* Doorbells are mapped if the server offers that, and are otherwise messages. */
static int find_registers(struct function *function, struct plx_error *error)
{
	struct region_reply reply = { .info = { sizeof(reply),
						.index = VFIO_PCI_BAR0_REGION_INDEX } };
	struct vfio_call call = { PLX_VFIO_USER_GET_REGION_INFO, &reply, sizeof(reply.info),
				  sizeof(reply), -1 };
	uint32_t class_and_revision = 0;

	if (vfio_link_read(&function->link, VFIO_PCI_CONFIG_REGION_INDEX, PCI_CLASS_REVISION,
			   sizeof(class_and_revision), &class_and_revision) ||
	    class_and_revision >> 8 != PLX_PCI_CLASS_NVME || vfio_link_call(&function->link, &call))
		return plx_fail(error, -ENODEV, "unsupported_controller", "traddr",
				"The vfio-user device at %s is not an NVMe controller.",
				function->link.name);
	function->pcie.register_bytes = plx_min(reply.info.size, MAPPED_BYTES);
	if (offers_doorbells(&reply, call.fd)) {
		void *mapped = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, call.fd,
				    (off_t)reply.info.offset);

		function->pcie.registers = mapped == MAP_FAILED ? NULL : mapped;
	}
	plx_fd_replace(&call.fd, -1);
	return 0;
}

static void hang_up(struct function *function)
{
	plx_control_unlock();
	vfio_link_close(&function->link);
	if (function->pcie.registers)
		munmap((void *)function->pcie.registers, MAPPED_BYTES);
	function->pcie.registers = NULL;
	plx_control_lock();
}

/* `traddr` is the socket, or as in SPDK the folder that holds it. */
static int dial(struct function *function, struct plx_error *error)
{
	const char *address = function->link.name;
	char path[sizeof(function->pcie.ctrlr.info.trid.traddr) +
		  sizeof(PLX_VFIO_USER_SOCKET_NAME)];
	struct stat status;

	plx_control_unlock();
	bool is_folder = !stat(address, &status) && S_ISDIR(status.st_mode);
	(void)snprintf(path, sizeof(path), "%s%s", address,
		       is_folder ? "/" PLX_VFIO_USER_SOCKET_NAME : "");
	int result = vfio_link_open(&function->link, path, error);
	if (!result)
		result = find_registers(function, error);
	plx_control_lock();
	if (result)
		hang_up(function);
	return result;
}

static void close_function(struct plx_nvme_ctrlr *ctrlr)
{
	hang_up(function_of(pcie_ctrlr_of(ctrlr)));
	pcie_ctrlr_finish(pcie_ctrlr_of(ctrlr));
}

static int open_function(struct plx_nvme_ctrlr *ctrlr, struct plx_error *error)
{
	struct function *function = function_of(pcie_ctrlr_of(ctrlr));

	vfio_link_init(&function->link, ctrlr->info.trid.traddr);
	function->pcie.remote = &remote;
	function->pcie.iova_map = &function->link.iova_map;
	function->pcie.allow_dma = allow_dma;

	int result = dial(function, error);
	if (!result)
		result = pcie_ctrlr_prepare(&function->pcie, error);
	if (result)
		close_function(ctrlr);
	return result;
}

static int connect_queue(struct plx_nvme_qpair *qpair, struct plx_error *error)
{
	struct function *function = function_of(pcie_ctrlr_of(qpair->ctrlr));
	int result = 0;

	if (!qpair->id && is_lost(&function->pcie)) {
		hang_up(function);
		result = dial(function, error);
	}
	return result ? result : rings.connect(qpair, error);
}

static bool server_has_let_go(void *arg)
{
	const struct vfio_link *link = arg;

	return link->fd < 0 || plx_unix_has_hung_up(link->fd);
}

/* A server that will not stop when asked is left, and has stopped once it hangs up. */
static int stop(struct plx_nvme_ctrlr *ctrlr)
{
	struct function *function = function_of(pcie_ctrlr_of(ctrlr));

	if (!rings.stop(ctrlr) && !function->link.is_broken)
		return 0;
	vfio_link_break(&function->link);

	int result = plx_task_wait_until(server_has_let_go, &function->link, HANG_UP_MS);
	function->pcie.is_stopped = !result;
	return result;
}

static int probe(const struct plx_nvme_trid *trid, const struct plx_nvme_options *options,
		 void (*found)(void *arg, const struct plx_nvme_trid *trid), void *arg,
		 struct plx_error *error)
{
	if (!*trid->traddr)
		return plx_fail(error, -EINVAL, "missing_key", "traddr",
				"VFIOUSER needs a traddr: the server's socket, or its folder.");
	found(arg, trid);
	return 0;
}

__attribute__((constructor)) static void register_transport(void)
{
	static struct nvme_transport transport = { .trtype = PLX_NVME_VFIOUSER,
						   .ctrlr_bytes = sizeof(struct function),
						   .probe = probe,
						   .open = open_function,
						   .close = close_function };

	pcie_transport_register(&transport);
	rings = transport;
	transport.connect = connect_queue;
	transport.stop = stop;
}
