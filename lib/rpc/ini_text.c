/* From an INI file's bytes to sections, keys and values. */
#include "ini.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

enum { MAX_NAME_BYTES = 63, MAX_WORDS = 1 << 20 };

struct scanner {
	const char *at, *end;
	json_int_t line;
	size_t word_count;
	struct plx_error *error;
};

static int fail(const struct scanner *scanner, const char *problem)
{
	return plx_fail(scanner->error, -EINVAL, "bad_config", NULL, "Line %lld: %s", scanner->line,
			problem);
}

/* The length of a backslash that ends its line, with the line's end; otherwise 0. */
static size_t continuation_bytes(const struct scanner *scanner)
{
	size_t left = (size_t)(scanner->end - scanner->at);

	if (left >= 2 && !memcmp(scanner->at, "\\\n", 2))
		return 2;
	return left >= 3 && !memcmp(scanner->at, "\\\r\n", 3) ? 3 : 0;
}

static bool is_at_one_of(const struct scanner *scanner, const char *bytes)
{
	return scanner->at < scanner->end && *scanner->at && strchr(bytes, *scanner->at);
}

/* Goes to the next word of the line. Returns false at the line's end. */
static bool find_word(struct scanner *scanner, const char *separators)
{
	for (;;) {
		size_t joint = continuation_bytes(scanner);

		if (!joint && !is_at_one_of(scanner, separators))
			break;
		scanner->at += joint ?: 1;
		scanner->line += joint != 0;
	}
	if (is_at_one_of(scanner, "#;"))
		scanner->at = memchr(scanner->at, '\n', scanner->end - scanner->at) ?: scanner->end;
	return scanner->at < scanner->end && *scanner->at != '\n';
}

static json_t *take_until(struct scanner *scanner, const char *enders)
{
	const char *start = scanner->at;

	while (scanner->at < scanner->end && !is_at_one_of(scanner, enders) &&
	       !continuation_bytes(scanner))
		scanner->at++;
	size_t bytes = (size_t)(scanner->at - start);
	if (++scanner->word_count > MAX_WORDS) {
		fail(scanner, "the file has more than a million words.");
		return NULL;
	}
	json_t *word = memchr(start, 0, bytes) ? NULL : json_stringn(start, bytes);
	if (!word)
		fail(scanner, "this is not UTF-8 text.");
	return word;
}

/* From the byte after the scanner's to `closer`, within a line. */
static json_t *take_enclosed(struct scanner *scanner, char closer)
{
	scanner->at++;
	json_t *word = take_until(scanner, (char[]){ closer, '\n', '\0' });

	if (word && !is_at_one_of(scanner, (char[]){ closer, '\0' })) {
		fail(scanner,
		     closer == ']' ? "the bracket is not closed." : "the quotation is not closed.");
		json_decref(word);
		return NULL;
	}
	scanner->at++;
	return word;
}

static int read_heading(struct scanner *scanner, json_t *sections)
{
	json_t *name = take_enclosed(scanner, ']');

	if (!name)
		return -EINVAL;
	if (json_array_append_new(sections, json_pack("{s:o, s:I, s:{}}", "name", name, "line",
						      scanner->line, "keys")))
		return plx_fail_no_memory(scanner->error);
	return find_word(scanner, " \t\r") ? fail(scanner, "text follows the section's name.") : 0;
}

bool ini_lower(char *lower, size_t room, const char *name)
{
	size_t length = strlen(name);

	for (size_t i = 0; i <= length && length < room; i++)
		lower[i] = (char)tolower((unsigned char)name[i]);
	return length && length < room;
}

static int read_entry(struct scanner *scanner, json_t *keys)
{
	char lower[MAX_NAME_BYTES + 1];
	json_t *key = take_until(scanner, " \t\r\n=");

	if (!key)
		return -EINVAL;
	if (!ini_lower(lower, sizeof(lower), json_string_value(key))) {
		json_decref(key);
		return fail(scanner, "a key must have 1 to 63 characters.");
	}
	json_t *entry = json_pack("{s:o, s:I, s:[]}", "key", key, "line", scanner->line, "values");
	if (!json_object_get(keys, lower))
		json_object_set_new(keys, lower, json_array());
	if (json_array_append_new(json_object_get(keys, lower), entry))
		return plx_fail_no_memory(scanner->error);
	for (const char *separators = " \t\r="; find_word(scanner, separators);
	     separators = " \t\r") {
		json_t *value = is_at_one_of(scanner, "\"'") ? take_enclosed(scanner, *scanner->at)
							     : take_until(scanner, " \t\r\n");
		if (!value)
			return -EINVAL;
		if (json_array_append_new(json_object_get(entry, "values"), value))
			return plx_fail_no_memory(scanner->error);
	}
	return 0;
}

static struct scanner start(const char *text, size_t bytes, struct plx_error *error)
{
	size_t mark = bytes >= 3 && !memcmp(text, "\xef\xbb\xbf", 3) ? 3 : 0;

	return (struct scanner){ text + mark, text + bytes, .line = 1, .error = error };
}

json_t *plx_ini_parse(const char *text, size_t bytes, struct plx_error *error)
{
	struct scanner scanner = start(text, bytes, error);
	json_t *sections = json_array();

	for (; scanner.at < scanner.end; scanner.line++) {
		json_t *last = json_array_get(sections, json_array_size(sections) - 1);
		int result = 0;

		if (find_word(&scanner, " \t\r"))
			result = *scanner.at == '[' ? read_heading(&scanner, sections)
				 : last ? read_entry(&scanner, json_object_get(last, "keys"))
					: fail(&scanner, "a key comes before any [Section].");
		if (result) {
			json_decref(sections);
			return NULL;
		}
		scanner.at += scanner.at < scanner.end;
	}
	return sections;
}

bool ini_is_likely(const char *text, size_t bytes)
{
	struct scanner scanner = start(text, bytes, NULL);

	while (is_at_one_of(&scanner, " \t\r\n"))
		scanner.at++;
	return is_at_one_of(&scanner, "#;") ||
	       (is_at_one_of(&scanner, "[") && scanner.at + 1 < scanner.end &&
		isalpha((unsigned char)scanner.at[1]));
}
