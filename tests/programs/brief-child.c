/* Makes code, and forks a child that names it in its own perf map, calls it 20 times and ends while ptscope is stopped. */
#include "case.h"

#include <signal.h>

int main(void)
{
	char *code = memcpy(mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), "\x90\xc3", 2), path[64];
	int recorder = getppid();

	usleep(500000);
	kill(recorder, SIGSTOP);
	if (!fork()) {
		sprintf(path, "/tmp/perf-%d.map", getpid());
		dprintf(open(path, O_WRONLY | O_CREAT, 0644), "%lx 2 in_child\n", (long)code);
		for (int i = 0; i < 20; i++)
			((void (*)(void))code)();
		_exit(0);
	}
	wait(NULL);
	kill(recorder, SIGCONT);
	usleep(500000);
}
