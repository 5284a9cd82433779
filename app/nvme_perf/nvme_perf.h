/* What the files of nvme_perf share. */
#pragma once

#include <pollux/load.h>
#include <pollux/nvme.h>

enum { PERF_MAX_TRIDS = 256, PERF_MAX_QPAIRS = 1024 };

struct perf_trid {
	struct plx_nvme_trid trid;
	struct plx_nvme_trid_extras extras;
};

extern struct perf_settings {
	struct perf_trid trids[PERF_MAX_TRIDS];
	unsigned trid_count;
	unsigned qpair_count; /* in each job */
	struct plx_nvme_options options;
	const char *psk_path, *dhchap_key_path, *dhchap_ctrlr_key_path;
	bool wants_tls;
} perf_settings;

/* In a control task: attaches, runs the jobs, detaches. */
int perf_run(struct plx_error *error);
