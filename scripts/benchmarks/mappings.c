/* Maps its own text 1,000 more times, says so, and spins. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

int main(void)
{
	int file = open("/proc/self/exe", O_RDONLY);

	for (int i = 0; i < 1000; i++)
		*(volatile char *)mmap(NULL, 16 * 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 4096);
	write(1, "\n", 1);
	for (;;)
		;
}
