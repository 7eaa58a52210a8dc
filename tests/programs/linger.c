/* `linger` sleeps for 2.5 s, which is longer than a trigger waits before it saves an open call. */
#include "case.h"

KEPT void linger(void) { sleep(2); usleep(500000); sink++; }

int main(void)
{
	linger();
}
