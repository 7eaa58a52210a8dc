/* A program for gcov and Callgrind to count too. ROUNDS makes `checksum` slower. */
#include <stdio.h>

#ifndef ROUNDS
#define ROUNDS 100
#endif

__attribute__((noipa)) int collatz(long number)
{
	int steps = 0;

	while (number != 1) {
		if (number % 2 == 0)
			number /= 2;
		else
			number = 3 * number + 1;
		steps++;
	}
	return steps;
}

__attribute__((noipa)) unsigned checksum(unsigned sum)
{
	for (int round = 0; round < ROUNDS; round++)
		sum = sum * 31 + (sum >> 7);
	return sum;
}

__attribute__((noipa)) void complain(unsigned sum)
{
	if (sum != 0)
		puts("this cannot be");
}

int main(void)
{
	unsigned sum = 0;

	for (long number = 1; number <= 100; number++) {
		int steps = collatz(number);

		if (steps > 1000)
			complain(sum);
		sum = checksum(sum + steps);
	}
	printf("%u\n", sum);
	return 0;
}
