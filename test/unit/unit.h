/*
 * What every CUnit program shares. A file declares its cases with TEST(name) { ... } and ends with
 * `int main(void) { return unit_run("suite"); }`, doing any set-up before that call.
 */
#pragma once

#include <CUnit/Basic.h>
#include <stdint.h>
#include <stdlib.h>

enum { UNIT_MAX_CASES = 256 };

static CU_TestInfo unit_cases[UNIT_MAX_CASES + 1];
static unsigned unit_case_count;

#define TEST(name)                                                                   \
	static void test_##name(void);                                               \
	__attribute__((constructor)) static void register_##name(void)               \
	{                                                                            \
		if (unit_case_count == UNIT_MAX_CASES)                               \
			abort();                                                     \
		unit_cases[unit_case_count++] = (CU_TestInfo){ #name, test_##name }; \
	}                                                                            \
	static void test_##name(void)

/* For property tests: the same sequence from the same non-zero seed. */
static inline uint64_t unit_random(uint64_t *seed)
{
	*seed ^= *seed << 13;
	*seed ^= *seed >> 7;
	*seed ^= *seed << 17;
	return *seed;
}

/* A count that is small by default, and large under scripts/test.sh --full. */
static inline uint64_t unit_size(uint64_t small, uint64_t full)
{
	const char *is_full = getenv("POLLUX_TEST_FULL");

	return is_full && *is_full == '1' ? full : small;
}

static inline int unit_run(const char *name)
{
	CU_SuiteInfo suites[] = { { .pName = name, .pTests = unit_cases }, CU_SUITE_INFO_NULL };

	if (CU_initialize_registry() || CU_register_suites(suites) || CU_basic_run_tests())
		return 2;
	unsigned failures = CU_get_number_of_failures();
	CU_cleanup_registry();
	return failures || !unit_case_count;
}
