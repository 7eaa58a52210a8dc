/* `handle` is called 20 times by a thread that outlives the main one. Each second call runs a loop in its cold part. */
#include "case.h"

__attribute__((cold, noinline)) void rarely(void) { sink++; }

KEPT void handle(int round)
{
	if (round % 2) {
		rarely();
		spin(100);
	}
	sink++;
}

static void *work(void *unused)
{
	while (access("/tmp/go", F_OK))
		usleep(20000);
	for (int i = 0; i < 20; i++)
		handle(i);
	return NULL;
}

int main(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, work, NULL);
	pthread_exit(NULL);
}
