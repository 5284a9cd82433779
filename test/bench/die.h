/* How the load generators and the floors fail. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define die(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(2))

static inline void *zeroed_or_die(size_t count, size_t size)
{
	void *memory = calloc(count, size);

	if (!memory)
		die("out of memory");
	return memory;
}

static inline unsigned number_or_die(const char *what, const char *text, unsigned min, unsigned max)
{
	char *end;
	unsigned long value = strtoul(text, &end, 10);

	if (end == text || *end || value < min || value > max)
		die("%s takes a number from %u to %u", what, min, max);
	return value;
}

static inline void allow_many_files(void)
{
	struct rlimit files;

	if (getrlimit(RLIMIT_NOFILE, &files) ||
	    setrlimit(RLIMIT_NOFILE, &(struct rlimit){ files.rlim_max, files.rlim_max }))
		die("the limit on files: %s", strerror(errno));
}
