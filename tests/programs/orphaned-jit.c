/*
 * The main thread runs `first` (11 instructions) 1,000 times and leaves. Another thread then writes `other` (31)
 * further on, writes the perf map anew and no longer than it was, and runs that 1,000 times.
 *
 * With an argument, the main thread stays. It makes /tmp/copied, waits for /tmp/go, and puts `other` over `first`.
 */
#include "case.h"

static char *code;

static void emit_and_run(char *start, int nops, const char *name)
{
	char path[64];

	memset(start, 0x90, nops);
	start[nops] = 0xc3;
	sprintf(path, "/tmp/perf-%d.map", getpid());
	FILE *map = fopen(path, "w");

	fprintf(map, "%lx %02x %s\n", (long)start, nops + 1, name);
	fclose(map);
	for (int i = 0; i < 1000; i++)
		((void (*)(void))start)();
	usleep(500000);
}

static void *go_on(void *main_thread)
{
	pthread_join((pthread_t)main_thread, NULL);
	usleep(300000);
	emit_and_run(code + 256, 30, "other");
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	code = mmap(NULL, 1 << 16, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	emit_and_run(code, 10, "first");
	if (argc > 1) {
		creat("/tmp/copied", 0666);
		while (access("/tmp/go", F_OK))
			usleep(20000);
		emit_and_run(code, 30, "other");
		return 0;
	}
	pthread_create(&thread, NULL, go_on, (void *)pthread_self());
	pthread_exit(NULL);
}
