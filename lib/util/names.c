/* Name tables, on the C library's balanced trees. */
#include <pollux/util.h>

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

struct named {
	const char *name;
	void *object;
	char text[];
};

static int compare(const void *a, const void *b)
{
	return strcmp(((const struct named *)a)->name, ((const struct named *)b)->name);
}

static struct named *find(const struct plx_names *names, const char *name)
{
	struct named **node = tfind(&(struct named){ .name = name }, &names->root, compare);

	return node ? *node : NULL;
}

int plx_names_add(struct plx_names *names, const char *name, void *object)
{
	size_t bytes = strlen(name) + 1;
	struct named *entry = malloc(sizeof(*entry) + bytes);

	if (!entry)
		return -ENOMEM;
	entry->name = memcpy(entry->text, name, bytes);
	entry->object = object;

	struct named **node = tsearch(entry, &names->root, compare);
	if (node && *node == entry)
		return 0;
	free(entry);
	return node ? -EEXIST : -ENOMEM;
}

void *plx_names_find(const struct plx_names *names, const char *name)
{
	struct named *entry = find(names, name);

	return entry ? entry->object : NULL;
}

void plx_names_remove(struct plx_names *names, const char *name)
{
	struct named *entry = find(names, name);

	if (!entry)
		return;
	tdelete(entry, &names->root, compare);
	free(entry);
}
