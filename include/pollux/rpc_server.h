/* The RPC socket and configuration files, for lib/app. Everything here needs the control lock. */
#pragma once

#include <pollux/rpc.h>

/*
 * Takes the lock on `path`.lock and listens on `path`, with mode 0600. Clients wait until
 * plx_rpc_server_start(). `allowed` is a comma list of the only methods to serve, or NULL.
 */
int plx_rpc_server_open(const char *path, const char *allowed, struct plx_error *error);
int plx_rpc_server_start(struct plx_error *error);
/* `answer` takes each connection that begins with a takeover's magic, which is left unread. */
void plx_rpc_server_on_takeover(void (*answer)(int fd));
/* In a daemon that has taken over, `open` inherits the socket, and calls wait until this. */
void plx_rpc_server_resume(void);
/* Removes the socket and gives running calls a few seconds to answer. Yields. */
void plx_rpc_server_stop(void);
/* Lets another daemon have the path. Both are harmless on a server that was never opened. */
void plx_rpc_server_close(void);

/* Reads a saved configuration and checks its form. Returns NULL with `error` filled in. */
json_t *plx_rpc_config_read(const char *path, struct plx_error *error);
/* The same from the old daemon's plan, in a takeover. */
json_t *plx_rpc_config_inherit(struct plx_error *error);
/*
 * Checks a file and changes nothing; it needs no lock, and nothing started. Gives {format,
 * findings, calls: [{subsystem, entry, method, params, findings}]}, a finding being {reason, text}.
 */
json_t *plx_rpc_config_check(const char *path);
/*
 * Makes the calls that belong to the present state: run it once before plx_components_init() and
 * once after. With `ignore_errors`, a call that fails is logged and the rest go on. Yields.
 */
int plx_rpc_config_apply(json_t *config, bool ignore_errors, struct plx_error *error);
