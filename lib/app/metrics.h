/* The metrics port. */
#pragma once

#include <pollux/sock.h>

/* metrics_flags.c: the `apply` of --metrics and of --metrics-auth. */
int app_metrics_set_address(const char *value, struct plx_error *error);
int app_metrics_set_auth(const char *path, struct plx_error *error);
bool app_metrics_is_wanted(void);
/* Checks the two together, and gives the address if there is one. It yields to look up a name. */
int app_metrics_settle_flags(union plx_sock_address *address, struct plx_error *error);
/* Either may be NULL. Without --metrics-auth, anyone is accepted. */
bool app_metrics_accepts(const char *user, const char *password);

/* metrics_server.c: both need the control lock, and do nothing without --metrics. */
int app_metrics_start(struct plx_error *error);
void app_metrics_stop(void);
