/*
 * patches HOW: changes code in a way that is easy to get wrong. Each function has 11 instructions, and 3 once it is patched.
 *   threads   patches `after_threads` once many threads have come and gone, and calls it 1,000 times
 *   writable  patches `while_writable` long after it has made that possible, and calls it 1,000 times
 *   int3      points `hook` at `near_0xcc` instead of `near_0x10`, and calls it 1,000 times
 *   zero      calls a `jmp +0` in anonymous memory 1,000 times, patches the zero, and calls it 1,000 times more
 */
#include "case.h"

#define IS(word) !strcmp(argv[1], word)
#define FUNCTION(name, body) ".type " #name ", @function; " #name ": " body "; .size " #name ", . - " #name "\n"

asm(".text; .p2align 12\n"
    FUNCTION(after_threads, ".fill 10, 1, 0x90; ret")
    FUNCTION(while_writable, ".fill 10, 1, 0x90; ret")
    FUNCTION(hook, ".byte 0xe9; .long 0x10")
    ".org hook + 5 + 0x10\n" FUNCTION(near_0x10, "ret")
    ".org hook + 5 + 0xcc\n" FUNCTION(near_0xcc, "ret")
    ".p2align 12");
extern char after_threads[], while_writable[], hook[];

static const char TWO_NOPS[] = "\x0f\x1f\x44\0\0\x0f\x1f\x44\0\0";

static void *idle(void *unused) { return NULL; }
static void protect(int how) { mprotect(after_threads, 4096, how); }
static void rest(void) { usleep(700000); }

KEPT void call_often(void *code)
{
	for (int i = 0; i < 1000; i++)
		((void (*)(void))code)();
}

int main(int argc, char **argv)
{
	pthread_t thread;

	if (IS("threads")) {
		for (int i = 0; i < 100; i++) {
			pthread_create(&thread, NULL, idle, NULL);
			pthread_join(thread, NULL);
		}
		pwrite(open("/proc/self/mem", O_RDWR), TWO_NOPS, 10, (long)after_threads);
		rest();
		call_often(after_threads);
	} else if (IS("writable")) {
		protect(PROT_READ | PROT_WRITE | PROT_EXEC);
		rest();
		memcpy(while_writable, TWO_NOPS, 10);
		call_often(while_writable);
		protect(PROT_READ | PROT_EXEC);
	} else if (IS("int3")) {
		protect(PROT_READ | PROT_WRITE);
		hook[1] = 0xcc;
		protect(PROT_READ | PROT_EXEC);
		call_often(hook);
	} else {
		char *code = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		memcpy(code, "\xe9\0\0\0\0\x90\x90\x90\x90\x90\x90\x90\x90\x90\xc3", 15);
		rest();
		call_often(code);
		rest();
		code[1] = 8;
		rest();
		call_often(code);
	}
	rest();
}
