/* crashes HOW: dies in the way that HOW names, beside a thread that spins on a variable and one that sleeps.
 * It first waits for the file $AWAIT, if that is set. */
#include "case.h"

#include <signal.h>

struct account {
	long id, balance;
};

KEPT struct account *find_account(long id) { return (struct account *)(id - 7); }

KEPT long balance_of(long id) { return find_account(id)->balance + 1; }

KEPT long dispatch(long (*handler)(void)) { return handler() + 1; }

KEPT long divide(long by) { return 1000 / by; }

KEPT void give_up(void) { abort(); }

KEPT void refuse(void) { __builtin_trap(); }

KEPT long descend(long depth) { return descend(depth + 1) ^ sink; }

KEPT void await_kill(int signal) { sink += system("(sleep 0.2; kill -SEGV $PPID) &") + pause(); }

static void *keep_busy(void *unused)
{
	while (sink != -1)
		asm volatile("pause");
	return unused;
}

static void *doze(void *unused)
{
	for (;;)
		usleep(200);
}

static void *work(void *how)
{
	while (getenv("AWAIT") && access(getenv("AWAIT"), F_OK))
		usleep(20000);
	usleep(5000);
	if (!strcmp(how, "null"))
		sink += balance_of(7);
	if (!strcmp(how, "call"))
		sink += dispatch(NULL);
	if (!strcmp(how, "divide"))
		sink += divide(0);
	if (!strcmp(how, "abort"))
		give_up();
	if (!strcmp(how, "trap"))
		refuse();
	if (!strcmp(how, "overflow"))
		sink += descend(0);
	if (!strcmp(how, "handling")) {
		signal(SIGUSR1, await_kill);
		raise(SIGUSR1);
	}
	if (!strcmp(how, "killed"))
		sink += system("kill -SEGV $PPID");
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	pthread_create(&thread, NULL, keep_busy, NULL);
	pthread_create(&thread, NULL, doze, NULL);
	pthread_create(&thread, NULL, work, argv[1]);
	pthread_join(thread, NULL);
}
