/*
 * Calls with known durations. Usage: server REQUESTS | spread | crash
 * With a number, four threads each handle so many requests, and one request of one thread takes the slow path.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define APART __attribute__((noipa))

static volatile unsigned long sink;

static APART void work(unsigned rounds)
{
	while (rounds--)
		sink += rounds;
}

static APART void doze(long milliseconds)
{
	nanosleep(&(struct timespec){ milliseconds / 1000, milliseconds % 1000 * 1000000 }, NULL);
	sink++;
}

static APART void slow_path(void)
{
	work(1000);
	doze(900);
	sink++;
}

static APART void handle(int is_slow)
{
	work(40);
	if (is_slow)
		slow_path();
	sink++;
}

static long requests;

static void *serve(void *index)
{
	for (long request = 0; request < requests; request++)
		handle(index == (void *)2 && request == requests * 3 / 4);
	return NULL;
}

static APART void timed(long milliseconds)
{
	doze(milliseconds);
	sink++;
}

static APART void fatal(volatile int *nowhere)
{
	*nowhere = 1;
}

static APART void doomed(void)
{
	fatal(NULL);
	sink++;
}

int main(int argc, char **argv)
{
	pthread_t threads[4];

	if (!strcmp(argv[1], "spread")) {
		/* Of 100 calls, 80 take 1 ms, 15 take 100 ms, 4 take 400 ms and one takes 1.2 s. */
		for (int call = 0; call < 100; call++)
			timed(call == 57 ? 1200 : call % 25 == 3 ? 400 : call % 20 > 16 ? 100 : 1);
		return 0;
	}
	if (!strcmp(argv[1], "crash")) {
		for (int round = 0; round < 20000; round++)
			work(1000);
		doomed();
	}
	requests = atol(argv[1]);
	for (long index = 0; index < 4; index++)
		pthread_create(&threads[index], NULL, serve, (void *)index);
	for (int index = 0; index < 4; index++)
		pthread_join(threads[index], NULL);
}
