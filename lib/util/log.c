/* The log: one line an event on stderr, which may be the journal, written with one system call. */
#include <pollux/util.h>

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

enum { TEXT_BYTES = 1024, PREFIX_BYTES = 96, SUFFIX_BYTES = 64 };
enum { LIMITED_PER_SECOND = 10, LIMITER_COUNT = 1021 };

static const char *const level_names[] = { "ERROR", "WARNING", "NOTICE", "INFO", "DEBUG" };
static _Atomic enum plx_log_level current_level = PLX_LOG_NOTICE;
static struct plx_log_flag *flags;
static _Atomic uint64_t suppressed_lines;
static bool is_journal;
static __thread void (*diversion)(const char *text);

void plx_log_set_level(enum plx_log_level level)
{
	current_level = level;
}

enum plx_log_level plx_log_get_level(void)
{
	return current_level;
}

uint64_t plx_log_suppressed_lines(void)
{
	return suppressed_lines;
}

void plx_log_divert(void (*sink)(const char *text))
{
	diversion = sink;
}

/* ---- Writing ---- */

/* systemd names its stream in JOURNAL_STREAM, which a child with another stderr inherits too. */
__attribute__((constructor)) static void look_for_journal(void)
{
	const char *named = getenv("JOURNAL_STREAM");
	struct stat stream;
	char identity[48];

	if (!named || fstat(STDERR_FILENO, &stream))
		return;
	snprintf(identity, sizeof(identity), "%lu:%lu", stream.st_dev, stream.st_ino);
	is_journal = !strcmp(named, identity);
}

/* The journal keeps the time itself, and takes the level from a prefix. */
static size_t begin_line(char *line, enum plx_log_level level)
{
	static const int priorities[] = { LOG_ERR, LOG_WARNING, LOG_NOTICE, LOG_INFO, LOG_DEBUG };
	struct timespec now;
	struct tm date;

	if (is_journal)
		return (size_t)snprintf(line, PREFIX_BYTES, "<%d>", priorities[level]);
	clock_gettime(CLOCK_REALTIME, &now);
	size_t at = strftime(line, PREFIX_BYTES, "%FT%T", gmtime_r(&now.tv_sec, &date));
	return at + (size_t)snprintf(line + at, PREFIX_BYTES - at, ".%03ldZ %s",
				     now.tv_nsec / 1000000, level_names[level]);
}

static size_t append_escaped(char *line, size_t at, const char *text)
{
	for (size_t bytes; *text; text += bytes ? bytes : 1) {
		bytes = plx_printable_bytes(text);
		memcpy(line + at, text, bytes);
		at += bytes ? bytes
			    : (size_t)snprintf(line + at, sizeof("\\x00"), "\\x%02x",
					       (unsigned char)*text);
	}
	return at;
}

/* `part` may be NULL. `left_out` counts the lines like this one that came before it. */
static void write_line(enum plx_log_level level, const char *part, const char *text,
		       uint32_t left_out)
{
	char line[PREFIX_BYTES + 4 * TEXT_BYTES + SUFFIX_BYTES];
	size_t at = begin_line(line, level);

	if (part)
		at += (size_t)snprintf(line + at, PREFIX_BYTES - at, "%s%.32s",
				       is_journal ? "" : " ", part);
	if (part || !is_journal)
		at += (size_t)snprintf(line + at, PREFIX_BYTES - at, ": ");
	at = append_escaped(line, at, text);
	if (left_out)
		at += (size_t)snprintf(line + at, SUFFIX_BYTES, " (after %u like it were left out)",
				       left_out);
	line[at++] = '\n';
	while (write(STDERR_FILENO, line, at) < 0 && errno == EINTR)
		;
}

/* ---- Limits ---- */

/* Lines of one kind: of one format, or with one text. A kind takes its slot from any other. */
struct limiter {
	_Atomic uint64_t kind;
	_Atomic uint64_t recent; /* the second << 32 | lines in it */
	_Atomic uint32_t left_out;
};

static struct limiter *limiter_of(uint64_t kind)
{
	static struct limiter limiters[LIMITER_COUNT];
	struct limiter *limiter = &limiters[kind % LIMITER_COUNT];

	if (atomic_exchange(&limiter->kind, kind) != kind) {
		limiter->recent = 0;
		limiter->left_out = 0;
	}
	return limiter;
}

static uint32_t count_in_this_second(struct limiter *limiter)
{
	uint64_t second = (uint32_t)time(NULL), seen = limiter->recent, next;

	do
		next = seen >> 32 == second ? seen + 1 : second << 32 | 1;
	while (!atomic_compare_exchange_weak(&limiter->recent, &seen, next));
	return (uint32_t)next;
}

static bool reader_is_behind(void)
{
	return !poll(&(struct pollfd){ .fd = STDERR_FILENO, .events = POLLOUT }, 1, 0);
}

static PLX_PRINTF(3, 0) void write_within_limit(enum plx_log_level level, bool is_from_peer,
						const char *format, va_list args)
{
	char text[TEXT_BYTES];
	int saved_errno = errno;
	size_t bytes = plx_min((size_t)vsnprintf(text, sizeof(text), format, args), TEXT_BYTES - 1);
	struct limiter *limiter =
		limiter_of(is_from_peer ? (uintptr_t)format : plx_crc32c(0, text, bytes));
	uint32_t count = count_in_this_second(limiter);

	if (diversion) {
		diversion(text);
	} else if (count > LIMITED_PER_SECOND || (is_from_peer && reader_is_behind())) {
		limiter->left_out++;
		suppressed_lines++;
	} else {
		write_line(level, NULL, text, atomic_exchange(&limiter->left_out, 0));
		if (count == LIMITED_PER_SECOND)
			write_line(level, NULL,
				   "More lines like the last are left out for up to a second", 0);
	}
	errno = saved_errno;
}

void plx_log(enum plx_log_level level, const char *format, ...)
{
	va_list args;

	if (level > current_level)
		return;
	va_start(args, format);
	write_within_limit(level, false, format, args);
	va_end(args);
}

void plx_log_limited(enum plx_log_level level, const char *format, ...)
{
	va_list args;

	if (level > current_level)
		return;
	va_start(args, format);
	write_within_limit(level, true, format, args);
	va_end(args);
}

/* ---- Debug lines ---- */

void plx_log_flagged(const struct plx_log_flag *flag, const char *format, ...)
{
	char text[TEXT_BYTES];
	int saved_errno = errno;
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	write_line(PLX_LOG_DEBUG, flag->name, text, 0);
	errno = saved_errno;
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
