/* What the files of the fio plugin share. */
#pragma once

#include <pollux/app.h>

struct plugin_options {
	void *padding; /* fio takes an offset of 0 to mean that there is none */
	char *conf, *json_conf, *log_flags, *env_context, *rpc_socket;
	unsigned memory_mib, single_segment, resets_zones, appends_to_zones;
};

/*
 * Starts Pollux inside fio, with a reactor for each job, unless an earlier job has. It stops when
 * fio exits. None of these is called with the control lock.
 */
int plugin_start(const struct plugin_options *options, unsigned job_count, struct plx_error *error);
/* A job has a reactor from the first of these to the second. */
struct plx_reactor *plugin_add_job(void);
void plugin_remove_job(struct plx_reactor *reactor);
