/* Label values: any bytes go in, and text comes out. */
#include <pollux/metrics.h>

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* The most that one byte becomes: \\xNN. */
enum { WIDEST_ESCAPE = 5 };

static bool looks_escaped(const char *text)
{
	return text[0] == '\\' && text[1] == 'x' && isxdigit((unsigned char)text[2]) &&
	       isxdigit((unsigned char)text[3]);
}

static char *append_value(char *to, const char *value)
{
	while (*value) {
		size_t bytes = looks_escaped(value) ? 0 : plx_printable_bytes(value);

		if (*value == '\n') {
			to = stpcpy(to, "\\n");
		} else if (!bytes) {
			to += snprintf(to, WIDEST_ESCAPE + 1, "\\\\x%02x", (unsigned char)*value);
		} else {
			if (*value == '"' || *value == '\\')
				*to++ = '\\';
			to = mempcpy(to, value, bytes);
		}
		value += bytes ? bytes : 1;
	}
	return to;
}

void plx_labels_add(struct plx_labels *labels, const char *name, const char *value)
{
	char *to = labels->text + labels->bytes;

	if (strlen(name) + WIDEST_ESCAPE * strlen(value) + sizeof(",=\"\"") >
	    sizeof(labels->text) - labels->bytes)
		return;
	if (labels->bytes)
		*to++ = ',';
	to = append_value(stpcpy(stpcpy(to, name), "=\""), value);
	*to++ = '"';
	labels->bytes = (size_t)(to - labels->text);
}

void plx_labels_add_number(struct plx_labels *labels, const char *name, uint64_t value)
{
	char text[24];

	snprintf(text, sizeof(text), "%" PRIu64, value);
	plx_labels_add(labels, name, text);
}
