/*
 * Built twice, with -DNAME=left -DLENGTH=3 and the like, this gives static programs with different code at the same
 * addresses. Two threads call NAME 300 and 600 times, and each call runs LENGTH + 1 instructions. They give up the CPU
 * in between. With two CPUs, they also move from one to the other.
 */
#include "case.h"

#define TEXT(word) #word
#define EXPANDED(word) TEXT(word)

void NAME(void);
asm(".text; .type " EXPANDED(NAME) ", @function\n" EXPANDED(NAME) ": .rept " EXPANDED(LENGTH) "; nop; .endr; ret\n"
    ".size " EXPANDED(NAME) ", . - " EXPANDED(NAME));

KEPT void turn(int round, int calls)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(round / 5 % 2, &cpus);
	sched_setaffinity(0, sizeof(cpus), &cpus);
	for (int call = 0; call < calls; call++)
		NAME();
	usleep(1000);
	sink++;
}

KEPT void *second(void *unused)
{
	pthread_setname_np(pthread_self(), EXPANDED(NAME) "-second");
	for (int round = 0; round < 30; round++)
		turn(round, 20);
	return unused;
}

int main(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, second, NULL);
	for (int round = 0; round < 30; round++)
		turn(round, 10);
	return pthread_join(thread, NULL);
}
