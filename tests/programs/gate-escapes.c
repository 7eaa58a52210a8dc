/*
 * `work` is called 100 times under `region`, which leaves in the unusual way that -DHOW names; and 100 times outside.
 * The compiler drops the other ways, so that the program's file shows only that one.
 */
#include "case.h"

#include <signal.h>
#include <sys/syscall.h>

#define IS(word) !strcmp(HOW, word)
int region(const void *is_outer, const void *unused);

KEPT void work(void) { spin(1000); }
KEPT void works(int count) { while (count--) work(); }
KEPT int equal(const void *a, const void *b) { return 0; }
KEPT void caller(const void *is_outer) { region(is_outer, NULL); sink++; }
static void on_signal(int signal) { caller(NULL); }

KEPT int region(const void *is_outer, const void *unused)
{
	int pair[2] = { 0 };

	if (IS("callback"))
		qsort(pair, 2, sizeof(int), equal);
	if ((IS("fork") && !fork()) || (IS("raw-fork") && !syscall(SYS_fork))) {
		works(5);
		_exit(0);
	}
	if (IS("pointer") && is_outer) {
		void (*volatile again)(const void *) = caller;

		again(NULL);
	}
	if (IS("signal") && is_outer)
		raise(SIGUSR1);
	wait(NULL);
	works(IS("fork") || IS("raw-fork") || IS("pointer") || IS("signal") ? 5 : 10);
	return 0;
}

int main(int argc, char **argv)
{
	int pair[2] = { 0 };

	if (IS("exec") && argc == 1)
		execl(argv[0], argv[0], "plain", NULL);
	if (IS("signal"))
		signal(SIGUSR1, on_signal);
	for (int i = 0; i < 10; i++) {
		IS("callback") ? qsort(pair, 2, sizeof(int), region) : caller(pair);
		works(10);
		usleep(20000);
	}
}
