/* Calls code that it has put into anonymous memory three times, and `afterwards` after each. */
#include <string.h>
#include <sys/mman.h>

__attribute__((noipa)) void afterwards(void)
{
}

int main(void)
{
	/* Returns by an indirect jump, so that the trace gives the address. */
	static const unsigned char pop_and_jump[] = { 0x58, 0xff, 0xe0 };
	void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memcpy(code, pop_and_jump, sizeof(pop_and_jump));
	for (int i = 0; i < 3; i++) {
		((void (*)(void))code)();
		afterwards();
	}
	return 0;
}
