/* Which memory is near which CPU. */
#include <pollux/env.h>

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int plx_numa_node_of_cpu(unsigned cpu)
{
	char path[64];
	int node = 0;

	snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%u", cpu);
	DIR *folder = opendir(path);
	if (!folder)
		return 0;
	for (const struct dirent *entry; (entry = readdir(folder));) {
		if (!strncmp(entry->d_name, "node", 4))
			node = (int)strtol(entry->d_name + 4, NULL, 10);
	}
	closedir(folder);
	return node;
}

bool plx_numa_node_exists(int node)
{
	char path[64];

	/* A kernel built without NUMA lists no nodes. */
	if (node == 0)
		return true;
	snprintf(path, sizeof(path), "/sys/devices/system/node/node%d", node);
	return access(path, F_OK) == 0;
}
