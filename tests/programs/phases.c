/* Spins in `first_phase`; after a SIGUSR1 in `second_phase`; after another it all but sleeps. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static volatile sig_atomic_t phase;

static void advance(int signal)
{
	phase++;
}

/* Many instructions to a branch, as in real code, so that an emulated decoder can keep up. */
#define SPIN_WHILE(condition) while (condition) __asm__ volatile(".rept 40; imul %%rax, %%rax; .endr" ::: "rax")

__attribute__((noipa)) void first_phase(void)
{
	SPIN_WHILE(phase == 0);
}

__attribute__((noipa)) void second_phase(void)
{
	SPIN_WHILE(phase == 1);
}

__attribute__((noipa)) void idle_tick(void)
{
}

int main(void)
{
	signal(SIGUSR1, advance);
	puts("ready");
	fflush(stdout);
	first_phase();
	second_phase();
	while (phase == 2) {
		idle_tick();
		usleep(100000);
	}
	return 0;
}
