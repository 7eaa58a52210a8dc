/* Two children get the same id, one after the other. `job` runs 1,000 rounds in the first, and 7 in the second. */
#include "case.h"

KEPT void job(long rounds) { spin(rounds); }

int main(void)
{
	for (int child = 0; child < 2; child++) {
		FILE *last = fopen("/proc/sys/kernel/ns_last_pid", "w");

		fputs("999", last);
		fclose(last);
		if (!fork())
			job(child ? 7 : 1000), _exit(0);
		wait(NULL);
	}
}
