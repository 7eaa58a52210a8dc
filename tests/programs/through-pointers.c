/* Calls and jumps through pointers. Thunks must change neither its stacks nor its calls. */
#define KEPT __attribute__((noipa))

KEPT int last(void) { return 1; }
int (*volatile to_last)(void) = last;
KEPT int jumps_on(void) { return to_last(); }
int (*volatile to_jumps_on)(void) = jumps_on;
KEPT int calls(void) { return to_jumps_on() + 1; }

KEPT __attribute__((cold)) void rare(void) {}

/* The computed goto leads into a cold part, which jumps on. */
KEPT int goes_cold(int way)
{
	static void *volatile labels[] = { &&hot, &&cold };

	goto *labels[way];
hot:
	return 0;
cold:
	rare();
	return to_last();
}

void _start(void)
{
	for (volatile int i = 0; i < 3; i++) {
		calls();
		goes_cold(1);
	}
	__asm__ volatile("syscall" : : "a"(60), "D"(0));
}
