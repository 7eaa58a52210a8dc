// Functions that are left in awkward ways. As a rule, each is called 20 times, and only the 13th call takes 300 ms.
// Usage: exits ten|throws|tail|recursion|library|shared|reload
#include <dlfcn.h>
#include <string>
#include <unistd.h>

#define KEPT extern "C" __attribute__((noipa))

static volatile long sink;

KEPT void doze(long request)
{
	if (request == 12)
		usleep(300000);
	sink++;
}

// It leaves by the RET that its argument picks.
extern "C" void ten(long request);
asm(R"(
	.text
	.type ten, @function
ten:	push %rdi
	call doze
	pop %rax
	xor %edx, %edx
	mov $10, %ecx
	div %ecx
	.rept 9
	dec %edx
	jns 1f
	ret
1:
	.endr
	ret
	.size ten, . - ten
)");

KEPT void throws(long request)
{
	doze(request);
	if (request % 2 == 0)
		throw request;
}

KEPT int tail(long request) { return usleep(request == 12 ? 300000 : 1); }

#ifndef __PIE__
// This is only in the library.
KEPT void later(long request)
{
	doze(request);
	sink++;
}
#endif

// Only the outermost call of each three is slow.
KEPT void recursion(long request, int depth)
{
	if (depth)
		recursion(0, depth - 1);
	doze(request);
	sink++;
}

KEPT void common(long request) { sink += request; }
KEPT void hidden(long request) { sink -= request; }
static void (*volatile hidden_pointer)(long) = hidden;

// It leaves through a pointer, or else by the RET of `common`.
KEPT void shared(long request)
{
	if (request)
		common(request);
	else
		hidden_pointer(request);
}

KEPT void call(void (*function)(long), long request)
{
	function(request);
	sink++;
}

int main(int, char **argv)
{
	std::string how = argv[1];
	void (*later)(long) = nullptr;

	// Here no call is slow, although a probe fires long after one has begun.
	if (how == "shared") {
		call(shared, 0);
		usleep(300000);
		call(common, 0);
		return 0;
	}
	// Another library takes the place of the one with `later`, and then that one comes back and is called at once.
	if (how == "reload") {
		for (const char *name : { "later", "other" }) {
			void *library = dlopen((std::string("./") + name + ".so").c_str(), RTLD_NOW);
			sleep(3);
			call((void (*)(long))dlsym(library, name), name[0] == 'o' ? 12 : 0);
			dlclose(library);
		}
		call((void (*)(long))dlsym(dlopen("./later.so", RTLD_NOW), "later"), 0);
		sleep(1);
		return 0;
	}
	if (how == "library") {
		later = (void (*)(long))dlsym(dlopen("./later.so", RTLD_NOW), "later");
		sleep(3);
	}
	for (long request = 0; request < 20; request++) {
		try {
			if (how == "ten")
				ten(request);
			else if (how == "throws")
				throws(request);
			else if (how == "tail")
				tail(request);
			else if (how == "recursion")
				recursion(request, 2);
			else
				later(request);
		} catch (long) {
		}
		// A call that has ended unseen must not be charged with this.
		if (request == 2)
			usleep(1300000);
	}
}
