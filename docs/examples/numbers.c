/* Something to trace: six seconds of arithmetic, on any machine. Without libc, no dynamic loader runs before it. */

#define SECONDS 6
#define KEPT __attribute__((noinline))

volatile unsigned long result;

KEPT int is_prime(unsigned long number)
{
	for (unsigned long divisor = 2; divisor * divisor <= number; divisor++)
		if (number % divisor == 0)
			return 0;
	return number > 1;
}

KEPT unsigned long gcd(unsigned long a, unsigned long b) { return b == 0 ? a : gcd(b, a % b); }

KEPT unsigned long collatz_steps(unsigned long number)
{
	unsigned long steps = 0;

	for (; number != 1; steps++)
		number = number % 2 == 0 ? number / 2 : 3 * number + 1;
	return steps;
}

KEPT void examine(unsigned long number) { result += is_prime(number) ? collatz_steps(number) : gcd(number, 5040); }

static long system_call(long number)
{
	__asm__ volatile("syscall" : "+a"(number) : "D"(0) : "rcx", "r11", "memory");
	return number;
}

void _start(void)
{
	enum { EXIT = 60, TIME = 201 };
	long end = system_call(TIME) + SECONDS;

	for (unsigned long number = 1; system_call(TIME) < end; number++)
		examine(number);
	system_call(EXIT);
}
