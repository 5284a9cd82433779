/* The keys' names, and the keyring_ methods. */
#include "file.h"
#include "rpc_schema.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum origin {
	KEY_ADDED, /* the keyring has a reference of its own */
	KEY_REMOVED,
	KEY_NAMED_BY_PATH,
};

struct plx_key {
	char *path;
	enum origin origin;
	unsigned references;
	struct plx_list link;
	char name[];
};

static struct plx_list keys = PLX_LIST_INIT(keys);
static struct plx_names keys_by_name;

/* Takes a reference to the key of that name, new or not, and gives it this path. */
static struct plx_key *define(const char *name, const char *path, enum origin origin)
{
	struct plx_key *key = plx_names_find(&keys_by_name, name);
	size_t name_bytes = strlen(name) + 1;
	char *copy = strdup(path);

	if (!copy)
		return NULL;
	if (!key) {
		key = calloc(1, sizeof(*key) + name_bytes);
		if (!key || plx_names_add(&keys_by_name, name, key)) {
			free(key);
			free(copy);
			return NULL;
		}
		memcpy(key->name, name, name_bytes);
		plx_list_append(&keys, &key->link);
	}
	free(key->path);
	key->path = copy;
	key->origin = origin;
	return plx_key_hold(key);
}

int plx_key_open(struct plx_key **key, const char *path, const char *field, struct plx_error *error)
{
	if (strlen(path) >= PATH_MAX)
		return plx_fail(error, -ENAMETOOLONG, "invalid_value", field,
				"The path of a key file is too long.");
	*key = plx_key_hold(plx_names_find(&keys_by_name, path))
		       ?: define(path, path, KEY_NAMED_BY_PATH);
	return *key ? 0 : plx_fail_no_memory(error);
}

/* Neither quotes what it was given, which may be a secret that was taken for a name or a path. */
static int fail_unknown(const char *field, struct plx_error *error)
{
	return plx_fail(error, -ENOKEY, "no_such_key", field,
			"%s is not the name of a key. keyring_file_add_key adds one, and "
			"keyring_get_keys lists them.",
			field);
}

static json_t *refuse_relative_path(struct plx_error *error)
{
	return plx_rpc_fail(error, -EINVAL, "invalid_value", "path",
			    "path must be the absolute path of a file that holds the key.");
}

int plx_key_get(struct plx_key **key, const char *name, const char *field, struct plx_error *error)
{
	struct plx_key *found = name ? plx_names_find(&keys_by_name, name) : NULL;

	*key = NULL;
	if (name && !found && name[0] == '/')
		return plx_key_open(key, name, field, error);
	if (name && (!found || plx_key_is_removed(found)))
		return fail_unknown(field, error);
	*key = plx_key_hold(found);
	return 0;
}

struct plx_key *plx_key_hold(struct plx_key *key)
{
	if (key)
		key->references++;
	return key;
}

void plx_key_put(struct plx_key *key)
{
	if (!key || --key->references)
		return;
	plx_names_remove(&keys_by_name, key->name);
	plx_list_remove(&key->link);
	free(key->path);
	free(key);
}

const char *plx_key_name(const struct plx_key *key)
{
	return key ? key->name : NULL;
}

bool plx_key_is_removed(const struct plx_key *key)
{
	return key && key->origin == KEY_REMOVED;
}

int plx_key_read(struct plx_key *key, char text[PLX_KEY_MAX_BYTES + 1], const char *field,
		 struct plx_error *error)
{
	char path[PATH_MAX];

	if (plx_key_is_removed(key))
		return plx_fail(error, -ENOKEY, "no_such_key", field,
				"The key '%s' has been removed from the keyring.", key->name);
	snprintf(path, sizeof(path), "%s", key->path);
	return key_file_read(path, text, field, error);
}

json_t *rpc_keyring_file_add_key(const struct rpc_keyring_file_add_key *params,
				 struct plx_error *error)
{
	char text[PLX_KEY_MAX_BYTES + 1];

	if (params->path[0] != '/')
		return refuse_relative_path(error);
	if (key_file_read(params->path, text, "path", error))
		return NULL;
	explicit_bzero(text, sizeof(text));

	const struct plx_key *known = plx_names_find(&keys_by_name, params->name);
	if (known && known->origin == KEY_ADDED)
		return plx_rpc_fail(error, -EEXIST, "already_exists", "name",
				    "There is a key '%s' already.", params->name);
	if (!define(params->name, params->path, KEY_ADDED))
		return plx_rpc_status(plx_fail_no_memory(error));
	return json_true();
}

json_t *rpc_keyring_file_remove_key(const struct rpc_keyring_file_remove_key *params,
				    struct plx_error *error)
{
	struct plx_key *key = plx_names_find(&keys_by_name, params->name);

	if (!key || key->origin != KEY_ADDED)
		return plx_rpc_status(fail_unknown("name", error));
	key->origin = KEY_REMOVED;
	plx_key_put(key);
	return json_true();
}

json_t *rpc_keyring_get_keys(struct plx_error *error)
{
	json_t *list = json_array();

	plx_list_for_each(struct plx_key, key, &keys, link)
		json_array_append_new(list,
				      json_pack("{so ss sb sb si so}", "name",
						plx_json_text(key->name), "module", "keyring_file",
						"removed", key->origin == KEY_REMOVED, "probed",
						key->origin == KEY_NAMED_BY_PATH, "refcnt",
						key->references, "path", plx_json_text(key->path)));
	return list;
}

static void save(json_t *config)
{
	plx_list_for_each(struct plx_key, key, &keys, link) {
		const struct rpc_keyring_file_add_key params = { .name = key->name,
								 .path = key->path };

		if (key->origin == KEY_ADDED)
			rpc_keyring_file_add_key_save(config, &params);
	}
}

PLX_COMPONENT(keyring, .save = save);
