/* crowd THREADS: starts so many, and makes the file `started`. Once that is gone, each calls `counted` and ends. */
#include "case.h"

static pthread_barrier_t barrier;

KEPT void counted(void) { sink++; }

static void *member(void *unused)
{
	pthread_barrier_wait(&barrier);
	counted();
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_attr_t small;
	pthread_t thread;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 65536);
	pthread_barrier_init(&barrier, NULL, atoi(argv[1]) + 1);
	for (int i = 0; i < atoi(argv[1]); i++)
		if (pthread_create(&thread, &small, member, NULL))
			abort();
	close(creat("started", 0666));
	while (!access("started", F_OK))
		usleep(100000);
	pthread_barrier_wait(&barrier);
	pthread_exit(NULL);
}
