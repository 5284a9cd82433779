/* An NVMe over Fabrics target that also has the stamp module, which registers itself. */
#include <pollux/app.h>

int main(int argc, char **argv)
{
	struct plx_app_options options = { .name = "stamp_bdev",
					   .summary = "A target with the example module." };

	return plx_app_main(&options, argc, argv);
}
