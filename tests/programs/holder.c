/* Holds a KVM virtual machine, and prints its pid and, on perf's clock, the times before and after making it and
 * ending it. Usage: holder MILLISECONDS */
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <x86intrin.h>

static unsigned long now(const struct perf_event_mmap_page *page)
{
	return page->time_zero + ((unsigned __int128)__rdtsc() * page->time_mult >> page->time_shift);
}

int main(int argc, char **argv)
{
	struct perf_event_attr attr = { .type = PERF_TYPE_SOFTWARE, .size = sizeof(attr), .config = PERF_COUNT_SW_DUMMY };
	void *page = mmap(NULL, 4096, PROT_READ, MAP_SHARED, syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0), 0);
	int kvm = open("/dev/kvm", O_RDWR);

	if (page == MAP_FAILED || kvm < 0)
		err(1, "cannot start");
	unsigned long before = now(page);
	int vm = ioctl(kvm, KVM_CREATE_VM, 0);
	unsigned long made = now(page);
	usleep(1000 * atoi(argv[1]));
	unsigned long held = now(page);
	if (close(vm))
		err(1, "there was no virtual machine");
	printf("%d %lu %lu %lu %lu\n", getpid(), before, made, held, now(page));
	return 0;
}
