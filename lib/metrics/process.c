/* Metrics of the process and its reactors. */
#include "internal.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

PLX_GAUGE(build_info, "Always 1; the label gives Pollux's version.");
PLX_GAUGE(start_time_seconds, "When this process started, since 1970.");
PLX_GAUGE(ready, "1 once the daemon has left the start-up state.");
PLX_GAUGE(huge_pages, "1 if data buffers are on huge pages.");
PLX_GAUGE(open_files, "Descriptors that the process has open.");
PLX_GAUGE(open_files_limit, "How many it may have.");
PLX_COUNTER(log_suppressed_lines_total, "Log lines that were left out as repeats.");

PLX_COUNTER(reactor_busy_seconds_total, "Time in passes that found work.");
PLX_COUNTER(reactor_sleep_seconds_total, "Time asleep. The rest went on polling in vain.");
PLX_COUNTER(reactor_wakeups_total, "Sleeps that have ended.");
PLX_COUNTER(reactor_stalls_total, "Passes that took over 10 ms.");
PLX_GAUGE(reactor_pass_seconds, "How long the present pass has taken so far.");

static time_t started;

__attribute__((constructor)) static void note_start(void)
{
	started = time(NULL);
}

static uint64_t count_open_files(void)
{
	struct stat folder_status;
	uint64_t entries = 0;

	/* Since Linux 6.2 the folder's size is the answer, which saves a walk over thousands. */
	if (!stat("/proc/self/fd", &folder_status) && folder_status.st_size)
		return (uint64_t)folder_status.st_size;
	DIR *folder = opendir("/proc/self/fd");
	if (!folder)
		return 0;
	for (const struct dirent *entry; (entry = readdir(folder));)
		entries += entry->d_name[0] != '.';
	closedir(folder);
	return entries - 1;
}

static void collect_reactor(struct plx_scrape *scrape, const struct plx_reactor *reactor)
{
	/* A reading may run a little ahead of a sleep that is ending; a counter must not fall. */
	static uint64_t sleep_ticks[PLX_MAX_REACTORS];
	uint64_t *slept = &sleep_ticks[plx_reactor_index(reactor)];
	struct plx_reactor_load load;
	struct plx_labels labels;

	plx_reactor_peek_load(reactor, &load);
	*slept = plx_max(*slept, load.sleep_ticks);
	labels.bytes = 0;
	plx_labels_add_number(&labels, "core", plx_reactor_core(reactor));
	plx_scrape_add_seconds(scrape, &reactor_busy_seconds_total, &labels, load.busy_ticks);
	plx_scrape_add_seconds(scrape, &reactor_sleep_seconds_total, &labels, *slept);
	plx_scrape_add(scrape, &reactor_wakeups_total, &labels, load.sleep_count);
	plx_scrape_add(scrape, &reactor_stalls_total, &labels, load.stall_count);
	plx_scrape_add_seconds(scrape, &reactor_pass_seconds, &labels, load.pass_ticks);
}

static void collect_process(struct plx_scrape *scrape)
{
	struct plx_labels labels = { 0 };
	struct rlimit files = { 0 };

	getrlimit(RLIMIT_NOFILE, &files);
	plx_labels_add(&labels, "version", PLX_VERSION);
	plx_scrape_add(scrape, &build_info, &labels, 1);
	plx_scrape_add(scrape, &start_time_seconds, NULL, (uint64_t)started);
	plx_scrape_add(scrape, &ready, NULL, plx_components_are_ready());
	plx_scrape_add(scrape, &huge_pages, NULL, plx_env_has_huge_pages());
	plx_scrape_add(scrape, &open_files, NULL, count_open_files());
	plx_scrape_add(scrape, &open_files_limit, NULL, files.rlim_cur);
	plx_scrape_add(scrape, &log_suppressed_lines_total, NULL, plx_log_suppressed_lines());
	for (unsigned i = 0; i < plx_reactor_count(); i++)
		collect_reactor(scrape, plx_reactor_at(i));
}

PLX_COLLECTOR(collect_process);
