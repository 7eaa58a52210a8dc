/*
 * Runs generated code at 0x10000000 for 0.6 s. Usage: perf-map HOW [FILE]
 *   own        names it `own_name`, in a perf map that only its user can read
 *   exit       writes that perf map as its last act
 *   link FILE  makes its perf map a symbolic link to FILE
 *   last FILE  does that as its last act, after it has become user 2000
 */
#include "case.h"

int main(int argc, char **argv)
{
	unsigned char *code = mmap((void *)0x10000000, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	char map[64];

	code[0] = 0xc3;
	sprintf(map, "/tmp/perf-%d.map", getpid());
	if (!strcmp(argv[1], "own"))
		dprintf(creat(map, 0600), "10000000 1 own_name\n");
	if (!strcmp(argv[1], "link") && symlink(argv[2], map))
		return 1;
	for (int i = 0; i < 30; i++) {
		((void (*)(void))code)();
		usleep(20000);
	}
	if (!strcmp(argv[1], "exit"))
		_exit(dprintf(creat(map, 0600), "10000000 1 own_name\n") < 0);
	if (!strcmp(argv[1], "last"))
		_exit(setgid(2000) || setuid(2000) || symlink(argv[2], map));
}
