/* What the files of lib/metrics share. */
#pragma once

#include <pollux/metrics_meter.h>

/* scrape.c: one line of a family. `suffix` follows its name, and `last_label` its labels. */
struct metrics_sample {
	const char *suffix, *last_label;
	uint64_t value;
	bool is_ticks;
};

void metrics_scrape_add_samples(struct plx_scrape *scrape, const struct plx_metric *metric,
				const struct plx_labels *labels,
				const struct metrics_sample *samples, size_t count);

/* latency.c */
void metrics_scale_init(void);

/* meter.c */
extern const char *const metrics_stage_names[PLX_STAGE_COUNT];
uint64_t metrics_total_ticks(const struct plx_outcome *outcome);

/* slow.c: the threshold is UINT64_MAX while the record is off. */
extern _Atomic uint64_t metrics_slow_ticks;
int metrics_slow_init(struct plx_error *error);
