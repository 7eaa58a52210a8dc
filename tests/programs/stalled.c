/* stalled HOW: the 11th of 20 calls of `handle` faults in 64 MB (HOW is "fault"), or loses its CPU to the thread
 * "rival" ("preempted"), or sleeps for 70 ms beyond the 150 ms that all of them do ("naps"). */
#include "case.h"

#include <sched.h>
#include <semaphore.h>
#include <sys/mman.h>

static sem_t go;
static int naps;

KEPT void long_nap(void) { sink += usleep(150000); }

KEPT void short_nap(void) { sink += usleep(70000); }

KEPT void touch(char *memory) { *memory = 1; }

KEPT void hog(void)
{
	for (long i = 0; i < 5000000; i++)
		sink++;
}

static void *rival(void *unused)
{
	pthread_setname_np(pthread_self(), "rival");
	sem_wait(&go);
	hog();
	return NULL;
}

KEPT void handle(char *memory, int pages, int wakes)
{
	for (int page = 0; page < pages; page++)
		touch(memory + 4096 * page);
	if (naps)
		long_nap();
	if (naps && wakes)
		short_nap();
	else if (wakes)
		sem_post(&go);
	sink++;
}

int main(int argc, char **argv)
{
	char *memory = mmap(NULL, 64 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int faults = !strcmp(argv[1], "fault");
	pthread_t thread;

	naps = !strcmp(argv[1], "naps");
	pthread_create(&thread, NULL, rival, NULL);
	pthread_setschedparam(thread, SCHED_FIFO, &(struct sched_param){ 1 });
	usleep(10000);
	for (int request = 0; request < 20; request++)
		handle(memory, request == 10 && faults ? 16384 : 1, request == 10 && !faults);
}
