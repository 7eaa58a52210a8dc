/*
 * rewrite anon|mprotect|mem|mremap: calls a function of 10 instructions 100,000 times, replaces it with one of 2 that
 * has the same branches, and calls that as often: 1,200,000 instructions in all.
 * With `early`, it replaces the function first, says so, and waits for the file /tmp/go: 400,000 instructions.
 */
#include "case.h"

#define IS(word) !strcmp(argv[1], word)

asm(".text; .p2align 12; .type ten, @function; ten: .fill 9, 1, 0x90; ret; .size ten, . - ten; .p2align 12\n"
    ".type two, @function; two: .byte 0x66, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0; ret; .size two, . - two; .p2align 12");
extern char ten[], two[];

KEPT void call_often(void *code)
{
	for (int i = 0; i < 100000; i++)
		((void (*)(void))code)();
}

int main(int argc, char **argv)
{
	char *code = IS("anon") ? memcpy(mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), ten, 10) : ten;

	if (IS("early")) {
		pwrite(open("/proc/self/mem", O_RDWR), two, 10, (long)code);
		write(1, "\n", 1);
		while (access("/tmp/go", F_OK))
			usleep(20000);
	}
	usleep(300000);
	call_often(code);
	if (IS("mprotect"))
		mprotect(code, 4096, PROT_READ | PROT_WRITE);
	if (IS("anon") || IS("mprotect"))
		memcpy(code, two, 10);
	if (IS("mprotect"))
		mprotect(code, 4096, PROT_READ | PROT_EXEC);
	if (IS("mem"))
		pwrite(open("/proc/self/mem", O_RDWR), two, 10, (long)code);
	if (IS("mremap"))
		mremap(two, 4096, 4096, MREMAP_FIXED | MREMAP_MAYMOVE, code);
	call_often(code);
	usleep(500000);
}
