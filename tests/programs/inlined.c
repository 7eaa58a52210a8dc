/* Calls `spin` three times, which runs the inlined `relax` ten times. It needs no C library. */
static inline __attribute__((always_inline)) void relax(void)
{
	asm volatile("pause");
}

__attribute__((noipa)) void spin(int rounds)
{
	do
		relax();
	while (--rounds);
}

void _start(void)
{
	spin(10);
	spin(10);
	spin(10);
	asm volatile("syscall" ::"a"(60), "D"(0));
}
