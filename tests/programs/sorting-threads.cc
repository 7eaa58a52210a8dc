// Three threads sort through libc's `qsort`, throw out of deep calls, and take a signal. All do the same on each run.
// Each of its own functions has a name that starts with `own_`.
#include <csignal>
#include <cstdlib>
#include <pthread.h>

#define FUNCTION extern "C" __attribute__((noipa))

#ifndef ROUNDS
#define ROUNDS 20
#endif

static volatile long sink;

FUNCTION void own_count(int rounds)
{
	for (int round = 0; round < rounds; round++)
		sink = sink + round;
}

FUNCTION int own_compare(const void *a, const void *b)
{
	own_count(3);
	return *(const int *)a - *(const int *)b;
}

FUNCTION void own_sort()
{
	int numbers[24];
	for (int index = 0; index < 24; index++)
		numbers[index] = index * 7 % 24;
	qsort(numbers, 24, sizeof(int), own_compare);
	own_count(1);
}

FUNCTION void own_dive(int depth)
{
	if (depth == 0)
		throw depth;
	own_dive(depth - 1);
	own_count(1);
}

FUNCTION void own_catch()
{
	try {
		own_dive(3);
	} catch (int) {
		own_count(2);
	}
	own_count(1);
}

FUNCTION void own_handler(int)
{
	own_count(300);
	sink = 0;
}

FUNCTION void own_signal()
{
	raise(SIGUSR1);
	own_count(1);
}

FUNCTION void *own_work(void *)
{
	for (int round = 0; round < ROUNDS; round++) {
		own_sort();
		own_catch();
		own_signal();
	}
	return nullptr;
}

int main()
{
	pthread_t threads[2];

	signal(SIGUSR1, own_handler);
	own_sort();
	own_catch();
	own_signal();
	for (pthread_t &thread : threads)
		pthread_create(&thread, nullptr, own_work, nullptr);
	own_work(nullptr);
	for (pthread_t thread : threads)
		pthread_join(thread, nullptr);
}
