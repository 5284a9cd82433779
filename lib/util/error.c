/* Errors that say what went wrong, where, and what to do about it. */
#include <pollux/util.h>

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const struct cause {
	int number;
	const char *reason, *advice;
} causes[] = {
	{ EMFILE, "descriptor_limit", " Raise the limit on open files (ulimit -n)." },
	{ ENFILE, "descriptor_limit", " Raise the system's limit on open files (fs.file-max)." },
	{ ENOMEM, "out_of_memory", "" },
	{ ENOSPC, "no_space", "" },
	{ ENOENT, "not_found", "" },
	{ EACCES, "permission_denied", "" },
	{ EPERM, "permission_denied", "" },
	{ EADDRINUSE, "address_in_use", " Stop what listens there, or choose another." },
	{ EADDRNOTAVAIL, "address_not_local", " Give an address that this machine has." },
	{ ECONNREFUSED, "connection_refused", " Check that something listens there." },
	{ ETIMEDOUT, "timed_out", "" },
};

static const struct cause *cause_of(int number)
{
	static const struct cause other = { 0, "system_error", "" };

	for (size_t i = 0; i < PLX_COUNT_OF(causes); i++) {
		if (causes[i].number == number)
			return &causes[i];
	}
	return &other;
}

void plx_error_set(struct plx_error *error, int code, const char *reason, const char *field,
		   const char *format, ...)
{
	struct plx_error fresh = { .code = code, .reason = reason };
	va_list args;

	if (!error)
		return;
	/* Built apart, so that the arguments may quote the error that is being replaced. */
	snprintf(fresh.field, sizeof(fresh.field), "%s", field ? field : "");
	va_start(args, format);
	vsnprintf(fresh.hint, sizeof(fresh.hint), format, args);
	va_end(args);
	*error = fresh;
}

int plx_fail_errno(struct plx_error *error, const char *field, const char *format, ...)
{
	int number = errno ? errno : EIO;
	const struct cause *cause = cause_of(number);
	char attempt[384];
	va_list args;

	va_start(args, format);
	vsnprintf(attempt, sizeof(attempt), format, args);
	va_end(args);
	return plx_fail(error, -number, cause->reason, field, "%s: %s.%s", attempt,
			strerror(number), cause->advice);
}

void plx_error_recode(struct plx_error *error, int code, const char *format, ...)
{
	va_list args;

	if (!error)
		return;
	error->code = code;
	va_start(args, format);
	vsnprintf(error->message, sizeof(error->message), format, args);
	va_end(args);
}
