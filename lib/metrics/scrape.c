/*
 * A scrape. Collectors go object by object, and the format goes family by family, so each family
 * has a buffer of its own until the end. There may be 100,000 lines: none goes through printf.
 */
#include "internal.h"
#include "rpc_schema.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FAMILIES = 256, NS_DIGITS = 9 };
/* What a line holds besides its name and labels: a suffix, a last label, a number, punctuation. */
enum { LINE_EXTRA_BYTES = 128 };

struct family {
	const struct plx_metric *metric;
	char *text;
	size_t bytes, room;
};

struct plx_scrape {
	struct family families[MAX_FAMILIES];
	unsigned count;
	bool has_failed;
};

static struct plx_list collectors = PLX_LIST_INIT(collectors);

void plx_collector_register(struct plx_collector *collector)
{
	plx_list_append(&collectors, &collector->link);
}

static struct family *family_of(struct plx_scrape *scrape, const struct plx_metric *metric)
{
	for (unsigned i = scrape->count; i--;) {
		if (scrape->families[i].metric == metric)
			return &scrape->families[i];
	}
	if (scrape->count == MAX_FAMILIES)
		return NULL;
	struct family *family = &scrape->families[scrape->count];
	int bytes = asprintf(&family->text, "# HELP %s %s\n# TYPE %s %s\n", metric->name,
			     metric->help, metric->name, metric->type);
	if (bytes < 0)
		return NULL;
	family->metric = metric;
	family->bytes = family->room = (size_t)bytes;
	scrape->count++;
	return family;
}

static bool make_room(struct family *family, size_t bytes)
{
	if (family->bytes + bytes <= family->room)
		return true;
	size_t room = 2 * (family->bytes + bytes);
	char *text = realloc(family->text, room);

	if (!text)
		return false;
	family->text = text;
	family->room = room;
	return true;
}

static char *append_number(char *to, uint64_t value, size_t min_digits)
{
	char digits[20], *end = digits + sizeof(digits), *first = end;

	do
		*--first = (char)('0' + value % 10);
	while ((value /= 10) || (size_t)(end - first) < min_digits);
	return mempcpy(to, first, (size_t)(end - first));
}

/* Not by way of nanoseconds: a sum of many requests' times can pass 2^64 of those. */
static char *append_seconds(char *to, uint64_t ticks)
{
	uint64_t rate = plx_ticks_per_second();

	to = append_number(to, ticks / rate, 1);
	if (ticks % rate == 0)
		return to;
	*to++ = '.';
	return append_number(to, (unsigned __int128)(ticks % rate) * 1000000000 / rate, NS_DIGITS);
}

static char *append_labels(char *to, const struct plx_labels *labels, const char *last)
{
	size_t bytes = labels ? labels->bytes : 0;

	if (!bytes && !last)
		return to;
	*to++ = '{';
	if (bytes)
		to = mempcpy(to, labels->text, bytes);
	if (bytes && last)
		*to++ = ',';
	return stpcpy(last ? stpcpy(to, last) : to, "}");
}

void metrics_scrape_add_samples(struct plx_scrape *scrape, const struct plx_metric *metric,
				const struct plx_labels *labels,
				const struct metrics_sample *samples, size_t count)
{
	struct family *family = family_of(scrape, metric);
	size_t name_bytes = strlen(metric->name);
	size_t line_bytes = name_bytes + (labels ? labels->bytes : 0) + LINE_EXTRA_BYTES;

	if (!family || !make_room(family, count * line_bytes)) {
		scrape->has_failed = true;
		return;
	}
	char *to = family->text + family->bytes;
	for (const struct metrics_sample *sample = samples; sample < samples + count; sample++) {
		to = stpcpy(mempcpy(to, metric->name, name_bytes), sample->suffix);
		to = append_labels(to, labels, sample->last_label);
		*to++ = ' ';
		to = sample->is_ticks ? append_seconds(to, sample->value)
				      : append_number(to, sample->value, 1);
		*to++ = '\n';
	}
	family->bytes = (size_t)(to - family->text);
}

void plx_scrape_add(struct plx_scrape *scrape, const struct plx_metric *metric,
		    const struct plx_labels *labels, uint64_t value)
{
	metrics_scrape_add_samples(scrape, metric, labels,
				   &(struct metrics_sample){ "", NULL, value, false }, 1);
}

void plx_scrape_add_seconds(struct plx_scrape *scrape, const struct plx_metric *metric,
			    const struct plx_labels *labels, uint64_t ticks)
{
	metrics_scrape_add_samples(scrape, metric, labels,
				   &(struct metrics_sample){ "", NULL, ticks, true }, 1);
}

char *plx_metrics_render(size_t *bytes)
{
	struct plx_scrape scrape = { 0 };

	plx_list_for_each(struct plx_collector, collector, &collectors, link)
		collector->collect(&scrape);
	*bytes = 0;
	for (unsigned i = 0; i < scrape.count; i++)
		*bytes += scrape.families[i].bytes;

	char *text = scrape.has_failed ? NULL : malloc(*bytes + 1), *to = text;
	for (unsigned i = 0; i < scrape.count; i++) {
		if (text)
			to = mempcpy(to, scrape.families[i].text, scrape.families[i].bytes);
		free(scrape.families[i].text);
	}
	if (text)
		*to = '\0';
	return text;
}

json_t *rpc_metrics_get(struct plx_error *error)
{
	size_t bytes;
	char *text = plx_metrics_render(&bytes);
	json_t *result = text ? json_stringn_nocheck(text, bytes) : NULL;

	free(text);
	return result ? result : plx_rpc_status(plx_fail_no_memory(error));
}

static int start(struct plx_error *error)
{
	metrics_scale_init();
	return metrics_slow_init(error);
}

PLX_COMPONENT(metrics, .init = start);
