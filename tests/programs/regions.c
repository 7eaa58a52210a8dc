/*
 * Usage: regions [control CTL ACK]
 * Three threads each call `region` 50 times, with much other work between. Each call makes 100 of `inside`, and sleeps.
 * With `control`, one thread makes 50 calls, and has ptscope enabled for all but the first 10 and the last 10.
 */
#include "case.h"

KEPT void inside(void) { sink++; }
KEPT void outside(void) { sink++; }

KEPT void region(void)
{
	for (int call = 0; call < 100; call++)
		inside();
	usleep(100);
	sink++;
}

KEPT void step(void)
{
	for (int call = 0; call < 20000; call++)
		outside();
	inside();
	region();
	sink++;
}

static void *work(void *unused)
{
	for (int call = 0; call < 50; call++)
		step();
	return unused;
}

static void command(int commands, int acks, const char *text)
{
	char answer[5];

	if (write(commands, text, strlen(text)) < 0 || read(acks, answer, 5) != 5 || strcmp(answer, "ack\n"))
		exit(9);
}

int main(int argc, char **argv)
{
	pthread_t threads[2];

	if (argc == 4) {
		int commands = open(argv[2], O_WRONLY), acks = open(argv[3], O_RDONLY);

		for (int call = 0; call < 50; call++) {
			if (call % 10 == 0)
				command(commands, acks, call == 10 ? "enable\n" : call == 40 ? "disable" : "ping\n");
			step();
		}
		return 0;
	}
	for (int index = 0; index < 2; index++)
		pthread_create(&threads[index], NULL, work, NULL);
	work(NULL);
	for (int index = 0; index < 2; index++)
		pthread_join(threads[index], NULL);
}
