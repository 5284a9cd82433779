/* The block layer in a takeover. */
#include "internal.h"

int plx_bdev_hand_over_nothing(struct plx_bdev *bdev, struct plx_record *record,
			       struct plx_error *error)
{
	return 0;
}

struct plx_record *plx_bdev_inherited(const char *name)
{
	struct plx_record *device = plx_record_find(plx_handover_inherited("bdev"), name);

	return plx_record_nest(device, "driver");
}
