/*
 * Runs code that is in no file. Usage: generated HOW
 *   gone     calls it three times, and unmaps it while ptscope, its parent, is stopped
 *   named    calls it 100 times, and names it in /tmp/perf-PID.map
 *   dumped   calls two functions that take turns at one address, and describes them in a jitdump
 *   changed  rewrites it between calls
 *   own      rewrites one of its own functions
 * With named, dumped and changed, it waits until the recording in ./ptscope.data has the code.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* So that a test can find the code among the lab's true branches. */
#define KNOWN_ADDRESS ((void *)0x10000000000)

/* nop; ret. And: mov $5, %ecx; 1: dec %ecx; jnz 1b; ret, which is twelve instructions. */
static const char BRIEF[] = "\x90\xc3", LOOP[] = "\xb9\x05\0\0\0\xff\xc9\x75\xfc\xc3";
static char *page;

__attribute__((noipa)) void afterwards(void)
{
}

static void run(const char *code, size_t size, int calls)
{
	memcpy(page, code, size);
	while (calls--) {
		((void (*)(void))page)();
		afterwards();
	}
}

static void wait_until_stored(const char *bytes, size_t size)
{
	static char stored[1 << 20];

	for (;; usleep(20000)) {
		FILE *file = fopen("ptscope.data/late-code", "r");

		if (!file)
			continue;
		size_t length = fread(stored, 1, sizeof(stored), file);
		fclose(file);
		if (memmem(stored, length, bytes, size))
			return;
	}
}

static void describe(FILE *dump, const char *name, const char *code, size_t size)
{
	static uint64_t index;
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	uint64_t record[] = { (56 + strlen(name) + 1 + size) << 32, now.tv_sec * 1000000000 + now.tv_nsec,
			      getpid() * 0x100000001, (uintptr_t)page, (uintptr_t)page, size, index++ };
	fwrite(record, sizeof(record), 1, dump);
	fwrite(name, strlen(name) + 1, 1, dump);
	fwrite(code, size, 1, dump);
	fflush(dump);
	/* Converting the time can make a load seem late, but never later than when it is stored. */
	wait_until_stored(name, strlen(name));
}

int main(int argc, char **argv)
{
	char path[64], how = argv[1][0];

	if (how == 'o') {
		page = (char *)afterwards;
		mprotect((void *)((uintptr_t)page & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
		run(BRIEF, 2, 1);
		return 0;
	}
	if (how == 'g')
		kill(getppid(), SIGSTOP);
	page = mmap(KNOWN_ADDRESS, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (how == 'g') {
		run(BRIEF, 2, 3);
		munmap(page, 4096);
		return kill(getppid(), SIGCONT);
	} else if (how == 'd') {
		uint32_t header[10] = { 0x4a695444, 1, sizeof(header), 62, 0, getpid() };
		sprintf(path, "jit-%d.dump", getpid());
		FILE *dump = fopen(path, "w+");
		mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0);
		fwrite(header, sizeof(header), 1, dump);
		describe(dump, "first", BRIEF, 2);
		run(BRIEF, 2, 100);
		describe(dump, "second", LOOP, 10);
		run(LOOP, 10, 50);
	} else if (how == 'n') {
		sprintf(path, "/tmp/perf-%d.map", getpid());
		fprintf(fopen(path, "w"), "%lx a looper\n", (uintptr_t)page);
		run(LOOP, 10, 100);
	} else {
		run(BRIEF, 2, 100);
		run(LOOP, 10, 100);
	}
	wait_until_stored(LOOP, 10);
	return 0;
}
