/*
 * Runs a stub in anonymous memory that calls `real` 200 times. Before and after, the same bytes hold one that would
 * call `decoy` and never runs. The parent, which is the recorder, is stopped meanwhile and so copies only that one.
 */
#include "case.h"

#include <signal.h>

KEPT void decoy(void)
{
	sink--;
}

KEPT void real(void)
{
	for (int i = 0; i < 5; i++)
		sink += sink & 1 ? rand() : 1;
}

KEPT void afterwards(void)
{
	sink++;
}

/* call CALLEE; ret */
static void emit(char *code, void (*callee)(void))
{
	int distance = (char *)callee - (code + 5);

	code[0] = 0xe8;
	memcpy(code + 1, &distance, 4);
	code[5] = 0xc3;
}

int main(void)
{
	/* Within reach of a direct call. */
	char *near = (char *)(((long)main & ~0xfffL) + (1 << 30));
	char *code = mmap(near, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);

	emit(code, decoy);
	usleep(500000);
	kill(getppid(), SIGSTOP);
	usleep(100000);
	emit(code, real);
	for (int i = 0; i < 200; i++)
		((void (*)(void))code)();
	emit(code, decoy);
	kill(getppid(), SIGCONT);
	usleep(200000);
	for (int i = 0; i < 100; i++)
		afterwards();
	return 0;
}
