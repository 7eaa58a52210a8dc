/*
 * Usage: flood [CALLS]
 * Two threads write trace without a pause, while four others take turns to call `handle`, 25 times each by default.
 * Every fifth call is slow: it calls `early` 1,000 times, runs `busy` for longer than a small ring lasts, sleeps, and
 * calls `late` 1,000 times. Its first argument is its number.
 */
#include "case.h"

static volatile int is_over;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static long calls, next;

KEPT void early(void) { sink++; }
KEPT void late(void) { sink++; }
KEPT void busy(void) { sink++; }
static void (*volatile indirect)(void) = busy;

static void *flood(void *unused)
{
	while (!is_over)
		indirect();
	return unused;
}

KEPT void handle(long request, long b, long c, long d, long e, long f)
{
	if (request % 5 == 4) {
		for (int call = 0; call < 1000; call++)
			early();
		for (int call = 0; call < 200000; call++)
			indirect();
		usleep(1600000);
		for (int call = 0; call < 1000; call++)
			late();
	}
	sink += b + c + d + e + f;
}

static void *serve(void *unused)
{
	for (int call = 0; call < calls; call++) {
		pthread_mutex_lock(&turn);
		handle(next++, 2, 3, 4, 5, 6);
		pthread_mutex_unlock(&turn);
		usleep(1000);
	}
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t threads[6];

	calls = argc > 1 ? atol(argv[1]) : 25;
	for (int index = 0; index < 6; index++)
		pthread_create(&threads[index], NULL, index < 4 ? serve : flood, NULL);
	for (int index = 0; index < 4; index++)
		pthread_join(threads[index], NULL);
	is_over = 1;
}
