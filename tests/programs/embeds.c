/*
 * embeds OUTER OFFSET ENTRY RAW: maps the text of the library that lies at OFFSET in the file OUTER, and calls its
 * function at ENTRY 100 times. It then does the same with the first byte of RAW, which is no ELF file, and ends at once.
 */
#include "case.h"

#ifdef LIBRARY
KEPT void inner(void) { spin(5); }
#else
static void call(const char *path, long offset)
{
	char *page = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(path, O_RDONLY), offset & -4096);

	for (int i = 0; i < 100; i++)
		((void (*)(void))(page + offset % 4096))();
}

int main(int argc, char **argv)
{
	call(argv[1], atol(argv[2]) + strtol(argv[3], NULL, 16));
	call(argv[4], 0);
}
#endif
