/* For -fsplit-stack: `large` has a frame that fits no segment of the stack, and is called 30 times. */
#include "case.h"

KEPT void large(void)
{
	volatile char frame[1 << 20];

	frame[0] = sink;
}

int main(void)
{
	for (int i = 0; i < 30; i++)
		large();
}
