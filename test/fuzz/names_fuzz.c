/* uses: nvme */
/* Text that users and hosts give: transport IDs, secrets, and the identities of TLS keys. */
#include "fuzz.h"

#include <pollux/nvme.h>

void fuzz_start(void)
{
}

void fuzz_run(struct input input)
{
	static const struct plx_secret configured = { { 1 }, 32, PLX_AUTH_SHA256 };
	char *text = input_text(input), formatted[PLX_NVME_TRID_TEXT_BYTES];
	struct plx_nvme_trid_extras extras;
	struct plx_error error = { 0 };
	struct plx_psk_terms terms;
	struct plx_nvme_trid trid;
	struct plx_secret secret;

	if (!plx_nvme_trid_parse(&trid, &extras, text, &error))
		plx_nvme_trid_format(&trid, formatted);
	plx_secret_parse(&secret, PLX_SECRET_DHCHAP, text);
	plx_secret_parse(&secret, PLX_SECRET_TLS, text);
	if (plx_psk_identity_parse(&terms, text))
		plx_psk_match(&secret, text, &configured);
	free(text);
}
