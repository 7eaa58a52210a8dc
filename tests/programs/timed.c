/* For a guest. Calls `serve` 9 times, and prints how many nanoseconds the slowest call took by the guest's own clock.
 * That call runs CPUID 500 times, which the host must emulate. */
#include "case.h"

#include <cpuid.h>
#include <time.h>

KEPT void serve(int exits)
{
	unsigned int a, b, c, d;

	for (int exit = 0; exit < exits; exit++)
		__cpuid(0, a, b, c, d);
	sink++;
}

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC_RAW, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(void)
{
	long slowest = 0;

	for (int request = 0; request < 9; request++) {
		long start = now();

		serve(request == 4 ? 500 : 1);
		start = now() - start;
		slowest = start > slowest ? start : slowest;
	}
	printf("slowest: %ld\n", slowest);
}
