/* Returns that serve as jumps, and calls through the PLT. Each probe `at_…` is one instruction. */
#include "case.h"

KEPT void at_target(void) {}
KEPT void at_hook(void) {}
KEPT void at_after(void) {}

KEPT void target(void)
{
	at_target();
	sink++;
}

/* `pushes` goes to `target` by a push and a return. `hooked` returns to `hook`, which goes on where it should have. */
__asm__(".text\n"
	".type pushes, @function\npushes: lea target(%rip), %rax\npush %rax\nret\n.size pushes, .-pushes\n"
	".type hooked, @function\nhooked: mov (%rsp), %rdx\nlea hook(%rip), %rax\nmov %rax, (%rsp)\nret\n.size hooked, .-hooked\n"
	".type hook, @function\nhook: push %rdx\ncall at_hook\nret\n.size hook, .-hook\n");
void pushes(void), hooked(void);

KEPT void outer(void)
{
	pushes();
	hooked();
	for (int i = 0; i < 2; i++)
		sink += getppid();
	at_after();
	sink++;
}

int main(void)
{
	outer();
	return sink < 0;
}
