/* `linger` sleeps for 2.5 s, and then until the file `saved` exists. */
#include "case.h"

KEPT void linger(void)
{
	sleep(2);
	do
		usleep(500000);
	while (access("saved", F_OK));
	sink++;
}

int main(void)
{
	linger();
}
