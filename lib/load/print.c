/* The results of a run, as text. The table has SPDK's columns, which scripts read. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LABEL_BYTES = 768 };

static double number(json_t *object, const char *key)
{
	return json_number_value(json_object_get(object, key));
}

static const char *label_of(json_t *row, char label[LABEL_BYTES])
{
	snprintf(label, LABEL_BYTES, "%s from core %u",
		 json_string_value(json_object_get(row, "job")), (unsigned)number(row, "core"));
	for (char *at = label; *at; at++) {
		if ((unsigned char)*at < ' ')
			*at = '?';
	}
	return label;
}

static void print_row(const char *label, int width, json_t *row, bool is_total)
{
	double seconds = number(row, "runtime");

	printf("%-*s :", width, label);
	if (plx_load_settings.shows_failures && is_total)
		printf(" %10s", "");
	else if (plx_load_settings.shows_failures)
		printf(" %10.2f", seconds);
	printf(" %12.2f %10.2f", number(row, "iops"), number(row, "mibps"));
	if (plx_load_settings.shows_failures)
		printf(" %10.2f %10.2f", number(row, "io_failed") / seconds,
		       number(row, "io_timeout") / seconds);
	printf(" %10.2f %10.2f %10.2f\n", number(row, "avg_latency_us"),
	       number(row, "min_latency_us"), number(row, "max_latency_us"));
}

static void print_table(json_t *rows, json_t *total)
{
	const char *title = "Device Information";
	bool is_wide = plx_load_settings.shows_failures;
	int width = (int)strlen(title);
	char label[LABEL_BYTES];

	for (size_t i = 0; i < json_array_size(rows); i++)
		width = (int)plx_max(width, strlen(label_of(json_array_get(rows, i), label)));
	int line_width = width + (is_wide ? 92 : 59);
	printf("\n%*s\n%-*s :%s %12s %10s%s %10s %10s %10s\n", line_width, "Latency(us)", width,
	       title, is_wide ? " runtime(s)" : "", "IOPS", "MiB/s",
	       is_wide ? "     Fail/s       TO/s" : "", "Average", "min", "max");
	for (size_t i = 0; i < json_array_size(rows); i++) {
		json_t *row = json_array_get(rows, i);

		print_row(label_of(row, label), width, row, false);
	}
	for (int i = 0; i < line_width; i++)
		putchar('=');
	putchar('\n');
	print_row("Total", width, total, true);
}

static void print_latencies(json_t *row)
{
	json_t *buckets = json_object_get(row, "latency_histogram"), *value;
	char label[LABEL_BYTES];
	const char *percent;
	double seen = 0;

	printf("\nSummary latency data for %s:\n", label_of(row, label));
	json_object_foreach(json_object_get(row, "latency_percentiles_us"), percent, value)
		printf("%9.5f%% : %12.3fus\n", strtod(percent, NULL), json_number_value(value));
	if (buckets)
		printf("\nLatency histogram for %s:\n%25s %12s %12s\n", label, "Range in us",
		       "Cumulative", "I/Os");
	for (size_t i = 0; i < json_array_size(buckets); i++) {
		json_t *bucket = json_array_get(buckets, i);

		seen += number(bucket, "count");
		printf("%11.3f - %11.3f: %10.4f%% %12.0f\n", number(bucket, "from_us"),
		       number(bucket, "to_us"), 100 * seen / number(row, "io_completed"),
		       number(bucket, "count"));
	}
}

void load_print(json_t *results)
{
	json_t *rows = json_object_get(results, "results");
	json_t *total = json_object_get(results, "total");
	json_t *percentiles = json_object_get(total, "latency_percentiles_us");

	print_table(rows, total);
	printf("\nLatency percentiles (us): p50 %.2f, p90 %.2f, p99 %.2f, p99.9 %.2f\n",
	       number(percentiles, "50"), number(percentiles, "90"), number(percentiles, "99"),
	       number(percentiles, "99.9"));
	if (number(total, "io_verified"))
		printf("Verified reads: %.0f\n", number(total, "io_verified"));
	if (number(total, "io_failed"))
		printf("Failed I/Os: %.0f\n", number(total, "io_failed"));
	for (size_t i = 0; plx_load_settings.latency_detail && i < json_array_size(rows); i++)
		print_latencies(json_array_get(rows, i));
	fflush(stdout);
}
