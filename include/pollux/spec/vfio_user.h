/*
 * The vfio-user wire format, as QEMU's docs/interop/vfio-user.rst defines it. The payloads that
 * are not here are Linux's: vfio_region_info, vfio_irq_info and vfio_irq_set.
 */
#pragma once

#include <linux/vfio.h>
#include <stdint.h>

/* The socket's name in a listener's folder. */
#define PLX_VFIO_USER_SOCKET_NAME "cntrl"

enum { PLX_VFIO_USER_MAJOR = 0, PLX_VFIO_USER_MINOR = 1 };

enum plx_vfio_user_command {
	PLX_VFIO_USER_VERSION = 1,
	PLX_VFIO_USER_DMA_MAP = 2,
	PLX_VFIO_USER_DMA_UNMAP = 3,
	PLX_VFIO_USER_GET_INFO = 4,
	PLX_VFIO_USER_GET_REGION_INFO = 5,
	PLX_VFIO_USER_GET_REGION_IO_FDS = 6,
	PLX_VFIO_USER_GET_IRQ_INFO = 7,
	PLX_VFIO_USER_SET_IRQS = 8,
	PLX_VFIO_USER_REGION_READ = 9,
	PLX_VFIO_USER_REGION_WRITE = 10,
	PLX_VFIO_USER_RESET = 13,
};

enum plx_vfio_user_flag {
	PLX_VFIO_USER_TYPE_MASK = 0xf, /* 0 for a command */
	PLX_VFIO_USER_REPLY = 1,
	PLX_VFIO_USER_NO_REPLY = 1 << 4,
	PLX_VFIO_USER_ERROR = 1 << 5,
};

struct plx_vfio_user_header {
	uint16_t id, command;
	uint32_t bytes; /* with this header */
	uint32_t flags;
	uint32_t error; /* an errno */
};

/* Capabilities may follow, as JSON with a NUL. */
struct plx_vfio_user_version {
	uint16_t major, minor;
};

/* Its flags are VFIO_DMA_MAP_FLAG_READ and _WRITE. */
struct plx_vfio_user_dma_map {
	uint32_t argsz, flags;
	uint64_t file_offset, address, bytes;
};

struct plx_vfio_user_dma_unmap {
	uint32_t argsz, flags;
	uint64_t address, bytes;
};

struct plx_vfio_user_info {
	uint32_t argsz, flags, region_count, irq_count;
};

/* The data follows, in a write and in the reply to a read. */
struct plx_vfio_user_access {
	uint64_t offset;
	uint32_t region, bytes;
};

struct plx_vfio_user_io_fds {
	uint32_t argsz, flags, region, count;
};

/* A region's capability VFIO_REGION_INFO_CAP_SPARSE_MMAP, with its first area. */
struct plx_vfio_user_sparse_map {
	struct vfio_info_cap_header header;
	uint32_t area_count, reserved;
	struct vfio_region_sparse_mmap_area area;
};
