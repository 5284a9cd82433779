/* Sets of CPUs, and the two ways that users write them. */
#include <pollux/util.h>

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const char hex_digits[] = "0123456789abcdef";

static const char *skip_blanks(const char *text)
{
	return text + strspn(text, " \t");
}

/* Returns the text after the number, or NULL. */
static const char *parse_cpu(const char *text, unsigned *cpu)
{
	char *end;

	text = skip_blanks(text);
	if (!isdigit((unsigned char)*text))
		return NULL;
	unsigned long value = strtoul(text, &end, 10);
	*cpu = (unsigned)value;
	return value < PLX_MAX_CPUS ? skip_blanks(end) : NULL;
}

static bool parse_list(struct plx_cpuset *set, const char *text)
{
	do {
		unsigned first, last;

		text = parse_cpu(text + 1, &first);
		if (!text)
			return false;
		last = first;
		if (*text == '-')
			text = parse_cpu(text + 1, &last);
		if (!text || last < first)
			return false;
		while (first <= last)
			plx_cpuset_add(set, first++);
	} while (*text == ',');
	return *text == ']' && !*skip_blanks(text + 1);
}

/* Commas may part the digits, as in the kernel's own masks. */
static bool parse_mask(struct plx_cpuset *set, const char *text)
{
	size_t cpu = 0;

	if (!strncasecmp(text, "0x", 2))
		text += 2;
	size_t length = strcspn(text, " \t");
	if (*skip_blanks(text + length))
		return false;
	while (length--) {
		if (text[length] == ',')
			continue;
		const char *digit = strchr(hex_digits, tolower((unsigned char)text[length]));
		if (!digit || (cpu >= PLX_MAX_CPUS && digit != hex_digits))
			return false;
		if (cpu < PLX_MAX_CPUS)
			set->words[cpu / 64] |= (uint64_t)(digit - hex_digits) << (cpu % 64);
		cpu += 4;
	}
	return cpu > 0;
}

bool plx_cpuset_parse(struct plx_cpuset *set, const char *text)
{
	memset(set, 0, sizeof(*set));
	text = skip_blanks(text);
	return *text == '[' ? parse_list(set, text) : parse_mask(set, text);
}

char *plx_cpuset_format(const struct plx_cpuset *set, char text[PLX_CPUSET_TEXT_BYTES])
{
	size_t length = 0;

	for (int cpu = PLX_MAX_CPUS - 4; cpu >= 0; cpu -= 4) {
		unsigned digit = set->words[cpu / 64] >> (cpu % 64) & 0xf;

		if (digit || length || !cpu)
			text[length++] = hex_digits[digit];
	}
	text[length] = '\0';
	return text;
}

unsigned plx_cpuset_count(const struct plx_cpuset *set)
{
	unsigned count = 0;

	for (size_t i = 0; i < PLX_COUNT_OF(set->words); i++)
		count += (unsigned)__builtin_popcountll(set->words[i]);
	return count;
}

bool plx_cpuset_is_within(const struct plx_cpuset *set, const struct plx_cpuset *outer)
{
	for (size_t i = 0; i < PLX_COUNT_OF(set->words); i++) {
		if (set->words[i] & ~outer->words[i])
			return false;
	}
	return true;
}
