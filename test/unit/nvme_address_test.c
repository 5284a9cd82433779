/* Transport IDs, PCI addresses and lists, and the table of device addresses. */
/* uses: nvme */
#include "unit.h"

#include <pollux/env_pci.h>
#include <pollux/nvme.h>

#include <errno.h>
#include <string.h>

TEST(transport_ids_are_normalised)
{
	static const char *const cases[][2] = {
		{ "trtype=pcie traddr=0000.04.00.0 ns=1", "trtype:PCIe traddr:0000:04:00.0" },
		{ "TRADDR:5E:0.1\tTrType:PCIE\n", "trtype:PCIe traddr:0000:5e:00.1" },
		{ "trtype:PCIe traddr:10000:01:00.0", "trtype:PCIe traddr:10000:01:00.0" },
		{ "trtype:PCIe colour:blue", "trtype:PCIe" },
		{ "trtype:tcp traddr:::1 trsvcid:4420 subnqn:nqn.2016-06.io.spdk:a=b",
		  "trtype:TCP adrfam:IPv6 traddr:::1 trsvcid:4420 subnqn:nqn.2016-06.io.spdk:a=b" },
	};

	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++) {
		char text[PLX_NVME_TRID_TEXT_BYTES];
		struct plx_nvme_trid trid, again;
		struct plx_nvme_trid_extras extras;

		CU_ASSERT(!plx_nvme_trid_parse(&trid, &extras, cases[i][0], NULL));
		CU_ASSERT(extras.ns == (i == 0));
		CU_ASSERT_STRING_EQUAL(plx_nvme_trid_format(&trid, text), cases[i][1]);
		CU_ASSERT(!plx_nvme_trid_parse(&again, NULL, text, NULL));
		CU_ASSERT(plx_nvme_trid_equals(&trid, &again));
		again.traddr[0] = 'x';
		CU_ASSERT(!plx_nvme_trid_equals(&trid, &again));
	}
}

TEST(a_bad_transport_id_names_its_fault)
{
	static const char *const cases[][2] = {
		{ "", "needs a trtype" },
		{ "trtype:", "key:value" },
		{ "trtype:TCP traddr", "key:value" },
		{ "trtype:pigeon", "one of PCIe, TCP" },
		{ "trtype:TCP adrfam:IPv5", "one of IPv4" },
		{ "trtype:TCP ns:-1", "a number" },
		{ "trtype:TCP trsvcid:123456789012345678901234567890123", "at most 32 bytes" },
		{ "trtype:PCIe traddr:0000:00:20.0", "not a PCI address" },
		{ "trtype:PCIe traddr:00:00.8", "not a PCI address" },
		{ "trtype:PCIe traddr:0:0:0:0.0", "not a PCI address" },
		{ "trtype:PCIe traddr:00:00.0/..", "not a PCI address" },
	};

	for (size_t i = 0; i < PLX_COUNT_OF(cases); i++) {
		struct plx_nvme_trid trid;
		struct plx_error error = { 0 };

		CU_ASSERT(plx_nvme_trid_parse(&trid, NULL, cases[i][0], &error) == -EINVAL);
		CU_ASSERT(strstr(error.hint, cases[i][1]) != NULL);
	}
}

/* No machine has a domain this high, so no real device is ever looked at. */
TEST(the_allow_list_comes_before_the_bus)
{
	struct plx_pci_device *device;
	struct plx_error error;

	CU_ASSERT(plx_pci_allow("drive", NULL) == -EINVAL);
	CU_ASSERT(!plx_pci_allow("FFFFFFF0.1.0.0", NULL));
	CU_ASSERT(plx_pci_block("fffffff0:02:00.0", NULL) == -EINVAL);
	CU_ASSERT(plx_pci_open("fffffff0:01:00.0", PLX_PCI_CLASS_NVME, &device, NULL) == -ENODEV);
	CU_ASSERT(plx_pci_open("fffffff0:02:00.0", PLX_PCI_CLASS_NVME, &device, &error) == -EPERM);
	CU_ASSERT(strstr(error.hint, "--pci-allowed") != NULL);
	plx_pci_disable();
	CU_ASSERT(plx_pci_open("fffffff0:01:00.0", PLX_PCI_CLASS_NVME, &device, &error) == -EPERM);
	CU_ASSERT(strstr(error.hint, "--no-pci") != NULL);
}

enum { PAGES = 4096 };

/* The pages lie across the edge of a gibibyte. */
static const char *page_at(size_t index)
{
	return (const char *)(UINT64_C(5) << 30) + (index - PAGES / 2) * PLX_PAGE_BYTES;
}

static bool map_matches(const struct plx_iova_map *map, const uint64_t *expected)
{
	for (size_t i = 0; i < PAGES; i++) {
		size_t run = 0;
		uint64_t iova = plx_iova_of(map, page_at(i) + 5, &run);

		if (iova != (expected[i] ? expected[i] + 5 : PLX_IOVA_NONE))
			return false;
		size_t further = (run + 4) / PLX_PAGE_BYTES;
		if (expected[i] && expected[i + further] != expected[i] + further * PLX_PAGE_BYTES)
			return false;
	}
	return true;
}

TEST(device_addresses_follow_regions_of_any_size)
{
	static struct plx_iova_map map;
	static uint64_t expected[PAGES];
	uint64_t seed = 1;
	size_t run;

	for (uint64_t round = unit_size(300, 30000); round; round--) {
		size_t first = unit_random(&seed) % PAGES, count = 1;
		size_t most = 1 + unit_random(&seed) % 1500;
		uint64_t iova = (1 + unit_random(&seed) % (1 << 30)) * PLX_PAGE_BYTES;

		if (expected[first]) {
			/* The whole of the region that holds it goes. */
			while (first && expected[first - 1] == expected[first] - PLX_PAGE_BYTES &&
			       expected[first - 1])
				first--;
			while (first + count < PAGES &&
			       expected[first + count] == expected[first] + count * PLX_PAGE_BYTES)
				count++;
			plx_iova_map_clear(&map, page_at(first), count * PLX_PAGE_BYTES);
			memset(&expected[first], 0, count * sizeof(*expected));
		} else {
			while (count < most && first + count < PAGES && !expected[first + count])
				count++;
			CU_ASSERT(!plx_iova_map_set(&map, page_at(first), count * PLX_PAGE_BYTES,
						    iova));
			for (size_t i = 0; i < count; i++)
				expected[first + i] = iova + i * PLX_PAGE_BYTES;
		}
		CU_ASSERT_FATAL(map_matches(&map, expected));
		if (round % 10 == 0) {
			plx_iova_map_reset(&map);
			memset(expected, 0, sizeof(expected));
		}
	}
	CU_ASSERT(plx_iova_of(&map, (const void *)(UINT64_C(1) << 47), &run) == PLX_IOVA_NONE);
	plx_iova_map_reset(&map);
}

int main(void)
{
	return unit_run("nvme_address");
}
