/* Counters and histograms in a takeover. Both calls carry, as handover_record.h describes. */
#pragma once

#include <pollux/handover_record.h>
#include <pollux/metrics_meter.h>

void plx_latencies_carry(struct plx_latencies *latencies, struct plx_record *record);
void plx_meter_carry(struct plx_meter *meter, struct plx_record *all);
