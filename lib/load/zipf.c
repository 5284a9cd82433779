/*
 * Zipf's distribution by rejection-inversion, which needs no table: draw from the area under
 * x^-theta, round to a rank, and accept if the draw lies in that rank's true share of its strip.
 */
#include "internal.h"

#include <math.h>

/* The area under the curve from 1 to x. */
static double area(double theta, double x)
{
	return theta == 1 ? log(x) : expm1((1 - theta) * log(x)) / (1 - theta);
}

static double area_inverse(double theta, double value)
{
	return exp(theta == 1 ? value : log1p(fmax((1 - theta) * value, -1)) / (1 - theta));
}

void load_zipf_init(struct load_zipf *zipf, uint64_t count, double theta)
{
	*zipf = (struct load_zipf){ .theta = theta,
				    .least_area = area(theta, 1.5) - 1,
				    .most_area = area(theta, (double)count + 0.5),
				    .count = count };
}

uint64_t load_zipf_next(const struct load_zipf *zipf, uint64_t *random)
{
	for (;;) {
		double share = (double)(load_random(random) >> 11) * 0x1p-53;
		double draw = zipf->least_area + share * (zipf->most_area - zipf->least_area);
		double rank = round(area_inverse(zipf->theta, draw));

		rank = fmin(fmax(rank, 1), (double)zipf->count);
		if (draw >= area(zipf->theta, rank + 0.5) - pow(rank, -zipf->theta))
			return (uint64_t)rank - 1;
	}
}
