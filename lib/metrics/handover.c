/* Counters and histograms as records. The buckets' bounds are part of the handover's format. */
#include <pollux/metrics_handover.h>

void plx_latencies_carry(struct plx_latencies *latencies, struct plx_record *record)
{
	plx_record_carry_bytes(record, "buckets", latencies->buckets, sizeof(latencies->buckets));
	plx_record_carry(record, "ticks", latencies->ticks);
}

void plx_meter_carry(struct plx_meter *meter, struct plx_record *all)
{
	static const char *const ops[PLX_OP_COUNT] = { "read", "write", "flush", "other" };
	static const char *const stages[PLX_STAGE_COUNT] = { "network_ticks", "buffer_ticks",
							     "qos_ticks", "device_ticks" };

	for (int op = 0; op < PLX_OP_COUNT; op++) {
		struct plx_record *record = plx_record_nest(all, ops[op]);

		plx_record_carry(record, "errors", meter->ops[op].errors);
		plx_record_carry(record, "bytes", meter->ops[op].bytes);
		plx_latencies_carry(&meter->ops[op].latencies, record);
	}
	for (int stage = 0; stage < PLX_STAGE_COUNT; stage++)
		plx_record_carry(all, stages[stage], meter->stage_ticks[stage]);
	plx_record_carry(all, "slow_requests", meter->slow_requests);
}
