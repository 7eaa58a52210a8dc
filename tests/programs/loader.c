/*
 * Loads each library in turn, so that the next can take its addresses, and calls its function 100 times.
 * Usage: loader LIBRARY FUNCTION...
 */
#include <dlfcn.h>
#include <time.h>

int main(int argc, char **argv)
{
	struct timespec now;

	for (int i = 1; i + 1 < argc; i += 2) {
		void *library = dlopen(argv[i], RTLD_NOW);
		int (*function)(int) = library ? dlsym(library, argv[i + 1]) : NULL;

		if (!function)
			return 1;
		for (int calls = 0; calls < 100;)
			calls = function(calls);
		dlclose(library);
	}
	/* Runs in the vDSO. */
	return clock_gettime(CLOCK_MONOTONIC, &now);
}
