/* Small tools that every layer uses: lists, name tables, iovecs, logging, errors, checksums. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#define PLX_VERSION "0.1.0"

#define plx_likely(x) __builtin_expect(!!(x), 1)
#define plx_unlikely(x) __builtin_expect(!!(x), 0)
#define plx_container_of(pointer, type, member) \
	((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define PLX_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PLX_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))
#define PLX_PACKED __attribute__((packed))
#define PLX_CACHE_LINE 64
#define PLX_KIB UINT64_C(1024)
#define PLX_MIB (1024 * PLX_KIB)

static inline uint64_t plx_min(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t plx_max(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

static inline bool plx_is_power_of_two(uint64_t value)
{
	return value && !(value & (value - 1));
}

static inline uint64_t plx_round_up(uint64_t value, uint64_t multiple)
{
	return (value + multiple - 1) / multiple * multiple;
}

/*
 * Reads a counter that another thread keeps with plain stores, and so at no cost to that thread.
 * On x86-64 an aligned word is never torn.
 */
__attribute__((no_sanitize_thread)) static inline uint64_t plx_peek(const uint64_t *counter)
{
	return *(const volatile uint64_t *)counter;
}

__attribute__((no_sanitize_thread)) static inline uint32_t plx_peek32(const uint32_t *counter)
{
	return *(const volatile uint32_t *)counter;
}

/* The length of the character that `text` begins with; 0 for a control, or what is not UTF-8. */
size_t plx_printable_bytes(const char *text);

/* ---- Lists: circular and intrusive. One type is both the head and the link. ---- */

struct plx_list {
	struct plx_list *next, *prev;
};

#define PLX_LIST_INIT(head)      \
	{                        \
		&(head), &(head) \
	}

static inline void plx_list_init(struct plx_list *head)
{
	head->next = head->prev = head;
}

static inline bool plx_list_is_empty(const struct plx_list *head)
{
	return head->next == head;
}

/* Also inserts `link` before any other link given as `head`. */
static inline void plx_list_append(struct plx_list *head, struct plx_list *link)
{
	link->next = head;
	link->prev = head->prev;
	head->prev->next = link;
	head->prev = link;
}

static inline void plx_list_prepend(struct plx_list *head, struct plx_list *link)
{
	plx_list_append(head->next, link);
}

/* True for a link that is on a list; false for one that was zeroed, initialised or removed. */
static inline bool plx_list_is_linked(const struct plx_list *link)
{
	return link->next && link->next != link;
}

/* Leaves the link initialised, so removing it twice is harmless. */
static inline void plx_list_remove(struct plx_list *link)
{
	link->prev->next = link->next;
	link->next->prev = link->prev;
	plx_list_init(link);
}

/* Moves every entry of `from` to the end of `head`. */
static inline void plx_list_splice(struct plx_list *head, struct plx_list *from)
{
	if (plx_list_is_empty(from))
		return;
	from->next->prev = head->prev;
	head->prev->next = from->next;
	from->prev->next = head;
	head->prev = from->prev;
	plx_list_init(from);
}

static inline void *plx_list_entry_at(const struct plx_list *head, struct plx_list *link,
				      size_t offset)
{
	return link == head ? NULL : (char *)link - offset;
}

static inline void *plx_list_pop_at(struct plx_list *head, size_t offset)
{
	struct plx_list *link = head->next;

	if (link == head)
		return NULL;
	head->next = link->next;
	link->next->prev = head;
	plx_list_init(link);
	return (char *)link - offset;
}

/* These three give NULL when there is no such entry. */
#define plx_list_first(head, type, member) \
	((type *)plx_list_entry_at(head, (head)->next, offsetof(type, member)))
#define plx_list_next(head, entry, member)                                \
	((__typeof__(entry))plx_list_entry_at(head, (entry)->member.next, \
					      offsetof(__typeof__(*(entry)), member)))
#define plx_list_pop(head, type, member) ((type *)plx_list_pop_at(head, offsetof(type, member)))

/* Declares `entry` as a `type *`. The safe form lets the body remove or free `entry` alone. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments form a declaration */
#define plx_list_for_each(type, entry, head, member)                  \
	for (type *entry = plx_list_first(head, type, member); entry; \
	     entry = plx_list_next(head, entry, member))
#define plx_list_for_each_safe(type, entry, head, member)                        \
	for (type *entry = plx_list_first(head, type, member), *entry##_next;    \
	     entry && (entry##_next = plx_list_next(head, entry, member), true); \
	     entry = entry##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- Name tables: find an object by a string in logarithmic time. Zeroed is empty. ---- */

struct plx_names {
	void *root;
};

/* Returns 0, -EEXIST or -ENOMEM. The name is copied. */
int plx_names_add(struct plx_names *names, const char *name, void *object);
void *plx_names_find(const struct plx_names *names, const char *name);
void plx_names_remove(struct plx_names *names, const char *name);

/* ---- iovecs ---- */

size_t plx_iov_bytes(const struct iovec *iov, size_t count);
/* Each works on up to `bytes` bytes, starting `offset` into the vector, and returns how many. */
size_t plx_iov_gather(void *to, const struct iovec *iov, size_t count, size_t offset, size_t bytes);
size_t plx_iov_scatter(const struct iovec *iov, size_t count, size_t offset, const void *from,
		       size_t bytes);
size_t plx_iov_zero(const struct iovec *iov, size_t count, size_t offset, size_t bytes);
/* Describes that range in at most `room` elements of `slice`; returns how many it used. */
size_t plx_iov_slice(struct iovec *slice, size_t room, const struct iovec *iov, size_t count,
		     size_t offset, size_t bytes);

/* ---- Logging: one line an event, from any thread. Control characters are escaped. ---- */

enum plx_log_level { PLX_LOG_ERROR, PLX_LOG_WARNING, PLX_LOG_NOTICE, PLX_LOG_INFO, PLX_LOG_DEBUG };

/* A component's switch for its debug lines (`-L name`). */
struct plx_log_flag {
	const char *name;
	_Atomic bool enabled;
	struct plx_log_flag *next;
};

/* Lines above this level are dropped. The default is PLX_LOG_NOTICE. */
void plx_log_set_level(enum plx_log_level level);
enum plx_log_level plx_log_get_level(void);
/* The very same line is written at most 10 times a second. */
void plx_log(enum plx_log_level level, const char *format, ...) PLX_PRINTF(2, 3);
/*
 * For lines that a peer can cause at will: each format is written at most 10 times a second, and
 * not at all while the log's reader is behind.
 */
void plx_log_limited(enum plx_log_level level, const char *format, ...) PLX_PRINTF(2, 3);
/* How many lines those two have left out. */
uint64_t plx_log_suppressed_lines(void);
/* Has this thread's lines go to `sink` instead, until it is called with NULL. */
void plx_log_divert(void (*sink)(const char *text));
void plx_log_flagged(const struct plx_log_flag *flag, const char *format, ...) PLX_PRINTF(2, 3);
void plx_log_flag_register(struct plx_log_flag *flag);
/* The first registered flag; follow `next` for the rest. */
struct plx_log_flag *plx_log_flags(void);
/* `name` may be "all". Returns 0 or -ENOENT. */
int plx_log_flag_set(const char *name, bool enabled);

#define plx_log_error(...) plx_log(PLX_LOG_ERROR, __VA_ARGS__)
#define plx_log_warning(...) plx_log(PLX_LOG_WARNING, __VA_ARGS__)
#define plx_log_notice(...) plx_log(PLX_LOG_NOTICE, __VA_ARGS__)
#define plx_log_info(...) plx_log(PLX_LOG_INFO, __VA_ARGS__)
/* Written whenever the flag is on, whatever the level. */
#define plx_log_debug(flag, ...)                                            \
	do {                                                                \
		if (plx_unlikely(plx_log_flag_##flag.enabled))              \
			plx_log_flagged(&plx_log_flag_##flag, __VA_ARGS__); \
	} while (0)

#define PLX_LOG_FLAG_DECLARE(flag) extern struct plx_log_flag plx_log_flag_##flag
#define PLX_LOG_FLAG(flag)                                                      \
	PLX_LOG_FLAG_DECLARE(flag);                                             \
	__attribute__((constructor)) static void register_log_flag_##flag(void) \
	{                                                                       \
		plx_log_flag_register(&plx_log_flag_##flag);                    \
	}                                                                       \
	struct plx_log_flag plx_log_flag_##flag = { .name = #flag }

/* ---- Errors on the control path ---- */

struct plx_error {
	int code;	    /* a negative errno, or a JSON-RPC code */
	const char *reason; /* a stable snake_case word that programs can match */
	char field[64];	    /* the parameter or flag at fault, or "" */
	char message[320];  /* what SPDK's clients match on; "" stands for the code's usual text */
	char hint[512];	    /* a sentence that names the cause and says what to do */
};

/* Fills in `error` (which may be NULL, as may `field`) with the format as its hint. */
void plx_error_set(struct plx_error *error, int code, const char *reason, const char *field,
		   const char *format, ...) PLX_PRINTF(5, 6);
/* The same as an expression that gives `code`: `return plx_fail(error, -ENODEV, ...)`. */
#define plx_fail(error, code, ...)                                \
	({                                                        \
		int plx_fail_code = (code);                       \
		plx_error_set(error, plx_fail_code, __VA_ARGS__); \
		plx_fail_code;                                    \
	})
#define plx_fail_no_memory(error) \
	plx_fail(error, -12 /* ENOMEM */, "out_of_memory", NULL, "The process is out of memory.")
/*
 * For a failed system call: the hint is the format, then errno's text, then advice where there
 * is some (the descriptor limit, say). Returns the negative errno.
 */
int plx_fail_errno(struct plx_error *error, const char *field, const char *format, ...)
	PLX_PRINTF(3, 4);
/* Gives an error the code and message that SPDK would, and keeps its reason, field and hint. */
void plx_error_recode(struct plx_error *error, int code, const char *format, ...) PLX_PRINTF(3, 4);

/* ---- Checksums. Start with 0 and pass each result on to continue. ---- */

uint32_t plx_crc32c(uint32_t crc, const void *data, size_t bytes);
uint32_t plx_crc32c_iov(uint32_t crc, const struct iovec *iov, size_t count);
uint32_t plx_crc32(uint32_t crc, const void *data, size_t bytes);

/* ---- UUIDs ---- */

#define PLX_UUID_TEXT_BYTES 37

struct plx_uuid {
	uint8_t bytes[16];
};

void plx_uuid_random(struct plx_uuid *uuid);
/* Until it is called with NULL, this thread's random UUIDs follow from `seed`. */
void plx_uuid_seed_thread(const struct plx_uuid *seed);
/* The same `space` (NULL for Pollux's own) and `name` always give the same UUID. */
void plx_uuid_derive(struct plx_uuid *uuid, const struct plx_uuid *space, const void *name,
		     size_t bytes);
bool plx_uuid_parse(struct plx_uuid *uuid, const char *text);
bool plx_uuid_is_zero(const struct plx_uuid *uuid);
/* Writes lower case and returns `text`. */
char *plx_uuid_format(const struct plx_uuid *uuid, char text[PLX_UUID_TEXT_BYTES]);

/* ---- CPU sets ---- */

#define PLX_MAX_CPUS 1024
#define PLX_CPUSET_TEXT_BYTES (PLX_MAX_CPUS / 4 + 1)

struct plx_cpuset {
	uint64_t words[PLX_MAX_CPUS / 64];
};

static inline void plx_cpuset_add(struct plx_cpuset *set, unsigned cpu)
{
	set->words[cpu / 64] |= UINT64_C(1) << (cpu % 64);
}

static inline bool plx_cpuset_has(const struct plx_cpuset *set, unsigned cpu)
{
	return cpu < PLX_MAX_CPUS && (set->words[cpu / 64] >> (cpu % 64) & 1);
}

/* Takes a hex mask ("0xF", "f") or a list ("[0-3,8]"). */
bool plx_cpuset_parse(struct plx_cpuset *set, const char *text);
/* Writes lower-case hex without "0x" and returns `text`. */
char *plx_cpuset_format(const struct plx_cpuset *set, char text[PLX_CPUSET_TEXT_BYTES]);
unsigned plx_cpuset_count(const struct plx_cpuset *set);
bool plx_cpuset_is_within(const struct plx_cpuset *set, const struct plx_cpuset *outer);
