/* Sense data and unit attentions. */
#include "internal.h"

enum { SENSE_FIXED = 0x70, SENSE_DESCRIPTOR = 0x72, DESCRIPTOR_SENSE_BYTES = 8 };

void plx_scsi_format_sense(enum plx_scsi_result result, uint8_t sense[SCSI_FIXED_SENSE_BYTES])
{
	memset(sense, 0, SCSI_FIXED_SENSE_BYTES);
	sense[0] = SENSE_FIXED;
	sense[2] = result >> 16;
	sense[7] = SCSI_FIXED_SENSE_BYTES - 8;
	scsi_put(sense + 12, 2, result);
}

enum plx_scsi_result scsi_take_attention(struct plx_scsi_nexus *nexus, uint32_t among)
{
	/* By bit of enum scsi_gate. */
	static const enum plx_scsi_result attentions[] = {
		PLX_SCSI_POWERED_ON,
		PLX_SCSI_UNIT_WAS_RESET,
		PLX_SCSI_NEXUS_WAS_LOST,
		PLX_SCSI_CAPACITY_CHANGED,
		PLX_SCSI_RESERVATIONS_PREEMPTED,
		PLX_SCSI_RESERVATIONS_RELEASED,
		PLX_SCSI_REGISTRATIONS_PREEMPTED,
	};
	uint32_t gate = atomic_load(&nexus->gate);

	while (gate & among) {
		unsigned first = __builtin_ctz(gate & among);
		/* A greater reset includes the lesser ones. */
		uint32_t taken = 1U << first & GATE_RESETS ? GATE_RESETS : 1U << first;

		/* Of several reactors, one reports it. */
		if (atomic_compare_exchange_weak(&nexus->gate, &gate, gate & ~taken))
			return attentions[first];
	}
	return PLX_SCSI_GOOD;
}

/* Sense data travels with each failed command, so only a unit attention can be left to ask for. */
enum plx_scsi_result scsi_request_sense(struct plx_scsi_command *command)
{
	uint8_t sense[SCSI_FIXED_SENSE_BYTES] = { SENSE_DESCRIPTOR };
	bool wants_descriptor = command->cdb[1] & 1;
	enum plx_scsi_result condition = PLX_SCSI_NO_SUCH_UNIT;

	if (command->path)
		condition = scsi_take_attention(command->path->nexus, GATE_ATTENTIONS);
	if (wants_descriptor)
		scsi_put(sense + 1, 3, condition);
	else
		plx_scsi_format_sense(condition, sense);
	return scsi_reply(command, sense, wants_descriptor ? DESCRIPTOR_SENSE_BYTES : sizeof(sense),
			  scsi_parse_length(command->cdb));
}

enum plx_scsi_result scsi_io_result(const struct plx_bdev_io *io, enum plx_io_status status)
{
	switch (status) {
	case PLX_IO_OK:
		return PLX_SCSI_GOOD;
	case PLX_IO_OUT_OF_RANGE:
		return PLX_SCSI_OUT_OF_RANGE;
	case PLX_IO_UNSUPPORTED:
		return PLX_SCSI_BAD_OPCODE;
	case PLX_IO_READ_ONLY:
		return PLX_SCSI_WRITE_PROTECTED;
	case PLX_IO_NO_SPACE:
		return PLX_SCSI_NO_SPACE;
	case PLX_IO_MISCOMPARE:
		return PLX_SCSI_MISCOMPARE;
	case PLX_IO_ABORTED:
		return PLX_SCSI_RESET;
	case PLX_IO_GONE:
		return PLX_SCSI_GONE;
	default:
		if (io->type == PLX_IO_READ || io->type == PLX_IO_COMPARE)
			return PLX_SCSI_READ_ERROR;
		return PLX_SCSI_WRITE_ERROR;
	}
}
