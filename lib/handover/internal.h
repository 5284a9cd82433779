/* What the two sides of a takeover share. */
#pragma once

#include <pollux/handover_daemon.h>

enum handover_round { ROUND_PLAN, ROUND_SESSIONS, ROUND_STATE, ROUND_COUNT };

/* ---- parts.c ---- */

struct handover_status {
	bool is_incoming;
	pid_t peer;
	struct plx_record *inherited; /* the parts' records in the plan that came */
	struct plx_record *outgoing_plan;
};

extern struct handover_status handover_status;

void handover_quiesce(enum handover_round round);
int handover_check_quiet(enum handover_round round, struct plx_error *error);
/* These four take a message's root. */
void handover_export_versions(struct plx_record *plan);
int handover_import_versions(struct plx_record *plan, struct plx_error *error);
int handover_export(enum handover_round round, struct plx_record *message, struct plx_error *error);
int handover_import(enum handover_round round, struct plx_record *message, struct plx_error *error);
void handover_resume(void);
void handover_leave(void);
void handover_finish(void);
