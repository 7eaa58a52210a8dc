/* Each call of `request` differs from the others by its counts: the Nth loops N times, and calls `odd` for each odd round.
 * The 30th waits for a helper thread. With an argument, the program ends by a crash in `last`. */
#include "case.h"

#include <semaphore.h>

static sem_t asked, answered;

/* A name that would be markup. */
KEPT void marked(void) __asm__("\"<img src=x>\"");
KEPT void marked(void) { sink++; }

KEPT void odd(void) { sink++; }

KEPT void request(int number)
{
	for (int round = 0; round < number; round++)
		if (round & 1)
			odd(); /* <b>for odd rounds</b> */
	if (number == 30) {
		sem_post(&asked);
		sem_wait(&answered);
	}
	sink--;
}

KEPT void busy(void)
{
	for (int round = 0; round < 1000; round++)
		odd();
}

static void *helper(void *unused)
{
	pthread_setname_np(pthread_self(), "helper");
	sem_wait(&asked);
	usleep(20000);
	sem_post(&answered);
	return NULL;
}

KEPT void last(int *nowhere) { *nowhere = 1; }

int main(int argc, char **argv)
{
	pthread_t thread;

	pthread_create(&thread, NULL, helper, NULL);
	for (int number = 1; number <= 40; number++) {
		request(number);
		for (int round = 0; round < 100; round++)
			busy();
	}
	pthread_join(thread, NULL);
	marked();
	if (argc > 1)
		last(NULL);
	return sink == 0;
}
