/* Telling text from bytes that a terminal would obey or a parser would refuse. */
#include <pollux/util.h>

enum { FIRST_AFTER_CONTROLS = 0xa0, LINE_SEPARATOR = 0x2028, LAST_CODE_POINT = 0x10ffff };

static bool is_between(uint32_t code, uint32_t first, uint32_t last)
{
	return code >= first && code <= last;
}

/* Surrogates; line and paragraph separators; the marks that turn the direction of text. */
static bool is_unfit(uint32_t code)
{
	return is_between(code, 0xd800, 0xdfff) || is_between(code, LINE_SEPARATOR, 0x202e) ||
	       is_between(code, 0x2066, 0x2069) || code > LAST_CODE_POINT;
}

size_t plx_printable_bytes(const char *text)
{
	static const uint32_t lowest[] = { [2] = FIRST_AFTER_CONTROLS, 0x800, 0x10000 };
	const unsigned char *at = (const unsigned char *)text;

	if (at[0] < 0x80)
		return at[0] >= ' ' && at[0] != 0x7f;
	if (at[0] < 0xc0 || at[0] >= 0xf8)
		return 0;
	size_t bytes = at[0] < 0xe0 ? 2 : at[0] < 0xf0 ? 3 : 4;
	uint32_t code = at[0] & 0x7fU >> bytes;

	for (size_t i = 1; i < bytes; i++) {
		if ((at[i] & 0xc0) != 0x80)
			return 0;
		code = code << 6 | (at[i] & 0x3f);
	}
	return code >= lowest[bytes] && !is_unfit(code) ? bytes : 0;
}
