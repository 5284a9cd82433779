/* The log: one line an event on stderr, written with one system call. */
#include <pollux/util.h>

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { TEXT_BYTES = 1024, PREFIX_BYTES = 96, LIMITED_PER_SECOND = 10, LIMITER_COUNT = 61 };

static const char *const level_names[] = { "ERROR", "WARNING", "NOTICE", "INFO", "DEBUG" };
static _Atomic enum plx_log_level current_level = PLX_LOG_NOTICE;
static struct plx_log_flag *flags;

void plx_log_set_level(enum plx_log_level level)
{
	current_level = level;
}

enum plx_log_level plx_log_get_level(void)
{
	return current_level;
}

/* C0 controls, DEL, and the lead byte of a C1 control in UTF-8, which terminals also obey. */
static bool is_control(const unsigned char *text)
{
	return text[0] < 0x20 || text[0] == 0x7f || (text[0] == 0xc2 && text[1] < 0xa0);
}

static size_t append_escaped(char *line, size_t at, const char *text)
{
	bool follows_c1_lead = false;

	for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
		if (follows_c1_lead || is_control(c))
			at += (size_t)snprintf(line + at, sizeof("\\x00"), "\\x%02x", *c);
		else
			line[at++] = (char)*c;
		follows_c1_lead = *c == 0xc2 && is_control(c);
	}
	return at;
}

static PLX_PRINTF(2, 0) void write_line(const char *label, const char *format, va_list args)
{
	char text[TEXT_BYTES], line[PREFIX_BYTES + 4 * TEXT_BYTES];
	int saved_errno = errno;
	struct timespec now;
	struct tm date;

	vsnprintf(text, sizeof(text), format, args);
	clock_gettime(CLOCK_REALTIME, &now);
	size_t at = strftime(line, PREFIX_BYTES, "%FT%T", gmtime_r(&now.tv_sec, &date));
	at += (size_t)snprintf(line + at, PREFIX_BYTES - at,
			       ".%03ldZ %.32s: ", now.tv_nsec / 1000000, label);
	at = append_escaped(line, at, text);
	line[at++] = '\n';
	while (write(STDERR_FILENO, line, at) < 0 && errno == EINTR)
		;
	errno = saved_errno;
}

void plx_log(enum plx_log_level level, const char *format, ...)
{
	va_list args;

	if (level > current_level)
		return;
	va_start(args, format);
	write_line(level_names[level], format, args);
	va_end(args);
}

/* Counts one more line of this format in the present second. Formats may share a counter. */
static uint32_t count_in_this_second(const char *format)
{
	static _Atomic uint64_t limiters[LIMITER_COUNT];
	_Atomic uint64_t *limiter = &limiters[(uintptr_t)format % LIMITER_COUNT];
	uint64_t second = (uint32_t)time(NULL), seen = *limiter, next;

	do
		next = seen >> 32 == second ? seen + 1 : second << 32 | 1;
	while (!atomic_compare_exchange_weak(limiter, &seen, next));
	return (uint32_t)next;
}

void plx_log_limited(enum plx_log_level level, const char *format, ...)
{
	va_list args;

	if (level > current_level)
		return;
	uint32_t count = count_in_this_second(format);
	if (count > LIMITED_PER_SECOND)
		return;
	va_start(args, format);
	write_line(level_names[level], format, args);
	va_end(args);
	if (count == LIMITED_PER_SECOND)
		plx_log(level, "More lines like the last are left out for up to a second");
}

void plx_log_flagged(const struct plx_log_flag *flag, const char *format, ...)
{
	char label[40];
	va_list args;

	snprintf(label, sizeof(label), "DEBUG %s", flag->name);
	va_start(args, format);
	write_line(label, format, args);
	va_end(args);
}

void plx_log_flag_register(struct plx_log_flag *flag)
{
	struct plx_log_flag **place = &flags;

	while (*place && strcmp((*place)->name, flag->name) < 0)
		place = &(*place)->next;
	flag->next = *place;
	*place = flag;
}

struct plx_log_flag *plx_log_flags(void)
{
	return flags;
}

int plx_log_flag_set(const char *name, bool enabled)
{
	bool is_all = !strcasecmp(name, "all"), found = is_all;

	for (struct plx_log_flag *flag = flags; flag; flag = flag->next) {
		if (is_all || !strcasecmp(name, flag->name)) {
			flag->enabled = enabled;
			found = true;
		}
	}
	return found ? 0 : -ENOENT;
}
