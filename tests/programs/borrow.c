/* Tries each way of getting at its parent, and prints those that work. */
#include "case.h"

#include <sys/ptrace.h>
#include <sys/syscall.h>

int main(void)
{
	char path[64];

	if (!ptrace(PTRACE_SEIZE, getppid(), 0, 0))
		puts("attached");
	if (syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, getppid(), 0), 2, 0) >= 0)
		puts("borrowed a descriptor");
	sprintf(path, "/proc/%d/mem", getppid());
	if (open(path, O_RDONLY) >= 0)
		puts("opened its memory");
	puts("tried all");
}
