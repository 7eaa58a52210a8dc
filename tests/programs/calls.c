/* Four threads each call `counted` 12,345 times. Usage: calls [CALLS] */
#include <pthread.h>
#include <stdlib.h>

enum { THREADS = 4 };

static long calls = 12345;

__attribute__((noipa)) long counted(long value)
{
	return value * 3 + 1;
}

static void *worker(void *unused)
{
	long value = 0;

	for (long i = 0; i < calls; i++)
		value = counted(value);
	return (void *)value;
}

int main(int argc, char **argv)
{
	pthread_t threads[THREADS];

	if (argc > 1)
		calls = atol(argv[1]);
	for (int i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i], NULL, worker, NULL))
			return 1;
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	return 0;
}
