/* Words for statuses. Those specific to a command share codes, so only the common ones have any. */
#include <pollux/nvme.h>

static const struct {
	uint16_t status;
	const char *text;
} texts[] = {
	{ PLX_NVME_SUCCESS, "success" },
	{ PLX_NVME_INVALID_OPCODE, "invalid opcode" },
	{ PLX_NVME_INVALID_FIELD, "invalid field" },
	{ PLX_NVME_CID_CONFLICT, "command id conflict" },
	{ PLX_NVME_DATA_TRANSFER_ERROR, "data transfer error" },
	{ PLX_NVME_ABORTED_POWER_LOSS, "aborted by a loss of power" },
	{ PLX_NVME_INTERNAL_ERROR, "internal error" },
	{ PLX_NVME_ABORTED_BY_REQUEST, "aborted on request" },
	{ PLX_NVME_ABORTED_SQ_DELETION, "aborted with its queue" },
	{ PLX_NVME_INVALID_NAMESPACE, "invalid namespace or format" },
	{ PLX_NVME_COMMAND_SEQUENCE_ERROR, "command out of sequence" },
	{ PLX_NVME_INVALID_SGL_LENGTH, "wrong data length" },
	{ PLX_NVME_OPERATION_DENIED, "operation denied" },
	{ PLX_NVME_NS_WRITE_PROTECTED, "namespace is write-protected" },
	{ PLX_NVME_COMMAND_INTERRUPTED, "command interrupted" },
	{ PLX_NVME_TRANSIENT_TRANSPORT_ERROR, "transient transport error" },
	{ PLX_NVME_LBA_OUT_OF_RANGE, "LBA out of range" },
	{ PLX_NVME_CAPACITY_EXCEEDED, "capacity exceeded" },
	{ PLX_NVME_NS_NOT_READY, "namespace not ready" },
	{ PLX_NVME_RESERVATION_CONFLICT, "reservation conflict" },
	{ PLX_NVME_FORMAT_IN_PROGRESS, "format in progress" },
	{ PLX_NVME_INVALID_QUEUE_ID, "invalid queue id" },
	{ PLX_NVME_INVALID_QUEUE_SIZE, "invalid queue size" },
	{ PLX_NVME_INVALID_LOG_PAGE, "invalid log page" },
	{ PLX_NVME_WRITE_FAULT, "write fault" },
	{ PLX_NVME_UNRECOVERED_READ_ERROR, "unrecovered read error" },
	{ PLX_NVME_COMPARE_FAILURE, "data differs" },
	{ PLX_NVME_ACCESS_DENIED, "access denied" },
	{ PLX_NVME_UNWRITTEN_BLOCK, "unwritten block" },
	{ PLX_NVME_ANA_PERSISTENT_LOSS, "path is lost for good" },
	{ PLX_NVME_ANA_INACCESSIBLE, "path is inaccessible" },
	{ PLX_NVME_ANA_TRANSITION, "path is changing state" },
	{ PLX_NVME_PATH_DOWN, "controller is down" },
};

const char *plx_nvme_status_text(uint16_t status)
{
	static const char *const kinds[] = { "generic error", "error specific to the command",
					     "media error", "path error" };
	unsigned kind = (status & PLX_NVME_STATUS_TYPE_MASK) >> 8;

	for (size_t i = 0; i < PLX_COUNT_OF(texts); i++) {
		if (texts[i].status == (status & PLX_NVME_STATUS_MASK))
			return texts[i].text;
	}
	return kind < PLX_COUNT_OF(kinds) ? kinds[kind] : "vendor's error";
}
