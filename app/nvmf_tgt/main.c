#include <pollux/app.h>

int main(int argc, char **argv)
{
	struct plx_app_options options = {
		.name = "nvmf_tgt",
		.summary = "Serves block devices to NVMe over Fabrics hosts.",
	};

	return plx_app_main(&options, argc, argv);
}
