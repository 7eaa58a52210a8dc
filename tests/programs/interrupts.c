/* interrupts SECONDS: spins on CPU 1, and prints how many function-call interrupts that CPU takes each second. */
#include "case.h"

#include <time.h>

static long function_calls(void)
{
	FILE *table = fopen("/proc/interrupts", "r");
	char line[4096];
	long count = -1;

	while (fgets(line, sizeof(line), table))
		sscanf(line, " CAL: %*d %ld", &count);
	fclose(table);
	return count;
}

int main(int argc, char **argv)
{
	pin(1);
	usleep(300000);
	time_t start = time(NULL);
	while (time(NULL) == start)
		;
	long before = function_calls();
	/* Slow instructions make little trace, so the ring never needs draining early. */
	while (time(NULL) <= start + atoi(argv[1]))
		for (int i = 0; i < 100; i++)
			sink = 1000003 / (sink | 1);
	printf("%ld\n", (function_calls() - before) / atoi(argv[1]));
}
