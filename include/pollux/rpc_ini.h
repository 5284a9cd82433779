/* SPDK's INI files: its configurations up to 20.01, and bdevperf's job files. Any thread. */
#pragma once

#include <jansson.h>
#include <pollux/util.h>

/*
 * Gives the sections in order: [{"name", "line", "keys": {KEY: [{"key", "line", "values"}]}}],
 * where KEY is in lower case and "values" is an array of strings. NULL with `error` filled in.
 */
json_t *plx_ini_parse(const char *text, size_t bytes, struct plx_error *error);
/* The same from a file. An error's hint calls the file "it". */
json_t *plx_ini_read(const char *path, struct plx_error *error);

/*
 * Empties `sections` into a configuration in the form that save_config writes. What the file says
 * about the process goes into its "flags": any of "cpumask", "rpc_socket", "no_rpc_server",
 * "no_pci", and the arrays "pci_allowed" and "pci_blocked". Its "lacks" has a sentence for each
 * thing in the file that Pollux does not have; load it only if there are none.
 */
json_t *plx_ini_translate(json_t *sections, struct plx_error *error);

/* plx_rpc_config_read(), which also gives those flags of an INI file, or else NULL. */
json_t *plx_rpc_config_read_with_flags(const char *path, json_t **flags, struct plx_error *error);
