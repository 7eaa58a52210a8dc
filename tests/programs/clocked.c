/*
 * clocked THREADS ROUNDS PAUSE_US: once /tmp/go exists, each thread does ROUNDS rounds of 1,000 calls of `leaf`.
 * Prints when each round began and ended, in nanoseconds on perf's clock.
 */
#include "case.h"

#include <linux/perf_event.h>
#include <sys/syscall.h>
#include <x86intrin.h>

static struct perf_event_mmap_page *page;
static int rounds, pause_us;

KEPT void leaf(long i) { if (i & 1) sink++; }

static unsigned long now(void)
{
	return page->time_zero + (unsigned long)((__uint128_t)__rdtsc() * page->time_mult >> page->time_shift);
}

static void *run(void *unused)
{
	unsigned long *times = calloc(2 * rounds, sizeof(*times));

	while (access("/tmp/go", F_OK))
		usleep(20000);
	for (int round = 0; round < rounds; round++) {
		times[2 * round] = now();
		for (long i = 0; i < 1000; i++)
			leaf(i);
		times[2 * round + 1] = now();
		if (pause_us && round % 8 == 7)
			usleep(pause_us);
	}
	return times;
}

int main(int argc, char **argv)
{
	struct perf_event_attr attr = { .type = PERF_TYPE_SOFTWARE, .size = sizeof(attr), .config = PERF_COUNT_SW_DUMMY };
	int count = atoi(argv[1]);
	pthread_t threads[count];

	rounds = atoi(argv[2]);
	pause_us = atoi(argv[3]);
	page = mmap(NULL, 4096, PROT_READ, MAP_SHARED, syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0), 0);
	if (page == MAP_FAILED || !page->cap_user_time_zero)
		abort();
	for (int i = 0; i < count; i++)
		pthread_create(&threads[i], NULL, run, NULL);
	for (int i = 0; i < count; i++) {
		unsigned long *times;

		pthread_join(threads[i], (void **)&times);
		for (int round = 0; round < rounds; round++)
			printf("%lu %lu\n", times[2 * round], times[2 * round + 1]);
	}
}
