/* A library with one function, called NAME, whose code depends on PADDING. */
int NAME(int value)
{
	__asm__ volatile(".fill %c0, 1, 0x90" : : "i"(PADDING));
	return value + 1;
}
