// Control flow that does not simply nest. Each `at_*` function is called from one known stack.
#include <setjmp.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define FUNCTION extern "C" __attribute__((noipa))
// Keeps the call before it from becoming a jump.
#define NO_TAIL() __asm__ volatile("")
#define PROBE(name) FUNCTION void name() { NO_TAIL(); }

PROBE(at_tail_end) PROBE(at_after_tail) PROBE(at_after_ping_pong) PROBE(at_bottom) PROBE(at_after_deep)
PROBE(at_after_longjmp) PROBE(at_ambiguous) PROBE(at_resolved) PROBE(at_cleanup) PROBE(at_caught)
PROBE(at_handler) PROBE(at_after_signal) PROBE(at_timer) PROBE(at_after_timer) PROBE(at_after_escape)
PROBE(at_left) PROBE(at_right) PROBE(at_scheduler) PROBE(at_child) PROBE(at_end)

FUNCTION void tail_second() { at_tail_end(); }
FUNCTION void tail_first() { tail_second(); }
FUNCTION void pong(int n);
FUNCTION void ping(int n) { if (n) pong(n - 1); }
FUNCTION void pong(int n) { if (n) ping(n - 1); }

FUNCTION void tails()
{
	tail_first();
	at_after_tail();
	ping(3000);
	at_after_ping_pong();
	NO_TAIL();
}

FUNCTION void recurse(int depth)
{
	depth ? recurse(depth - 1) : at_bottom();
	NO_TAIL();
}

FUNCTION void dive(int depth)
{
	if (depth)
		dive(depth - 1);
	NO_TAIL();
}

FUNCTION void recursion()
{
	recurse(2);
	dive(3000);
	at_after_deep();
	NO_TAIL();
}

static jmp_buf landing;

FUNCTION void jump_inner() { longjmp(landing, 1); }
FUNCTION void jump_outer() { jump_inner(); NO_TAIL(); }

FUNCTION void jumps()
{
	for (volatile int round = 0; round < 20; round++) {
		if (!setjmp(landing))
			jump_outer();
		at_after_longjmp();
	}
}

// The trace cannot say which of this function's frames the jump comes down in.
FUNCTION void jump_recursive(int depth)
{
	if (depth == 2 && setjmp(landing))
		at_ambiguous();
	else
		depth ? jump_recursive(depth - 1) : jump_inner();
	NO_TAIL();
}

FUNCTION void ambiguous_jump()
{
	jump_recursive(3);
	at_resolved();
	NO_TAIL();
}

namespace hazard {
struct Guard {
	~Guard() { at_cleanup(); }
};

__attribute__((noipa)) void thrower(int value) { if (value) throw value; }
}

FUNCTION void unwound()
{
	hazard::Guard guard;
	hazard::thrower(1);
}

FUNCTION void exceptions()
{
	try {
		unwound();
	} catch (int) {
		at_caught();
	}
}

static volatile sig_atomic_t ticks;
static sigjmp_buf escape;

FUNCTION void on_signal(int) { at_handler(); NO_TAIL(); }
FUNCTION void on_timer(int) { at_timer(); ticks = 1; }
FUNCTION void on_fault(int) { siglongjmp(escape, 1); }
FUNCTION void wait_for_timer() { while (!ticks); }
FUNCTION void fault(volatile int *pointer) { *pointer = 0; }

FUNCTION void signals()
{
	signal(SIGUSR1, on_signal);
	kill(getpid(), SIGUSR1);
	at_after_signal();

	itimerval once = { {}, { 0, 300000 } };
	signal(SIGALRM, on_timer);
	setitimer(ITIMER_REAL, &once, nullptr);
	wait_for_timer();
	at_after_timer();

	signal(SIGSEGV, on_fault);
	if (!sigsetjmp(escape, 1))
		fault(nullptr);
	at_after_escape();
	NO_TAIL();
}

static ucontext_t scheduler, fibers[2];

FUNCTION void yield(int fiber) { swapcontext(&fibers[fiber], &scheduler); NO_TAIL(); }
FUNCTION void left_fiber() { for (int i = 0; i < 3; i++) { yield(0); at_left(); } }
FUNCTION void right_fiber() { for (int i = 0; i < 3; i++) { yield(1); at_right(); } }

FUNCTION void coroutines()
{
	static char stacks[2][1 << 16];

	for (int fiber = 0; fiber < 2; fiber++) {
		getcontext(&fibers[fiber]);
		fibers[fiber].uc_stack = { stacks[fiber], 0, sizeof(stacks[fiber]) };
		fibers[fiber].uc_link = &scheduler;
		makecontext(&fibers[fiber], fiber ? right_fiber : left_fiber, 0);
	}
	for (int turn = 0; turn < 8; turn++) {
		swapcontext(&scheduler, &fibers[turn % 2]);
		at_scheduler();
	}
}

FUNCTION void forks()
{
	if (fork() == 0) {
		at_child();
		_exit(0);
	}
	wait(nullptr);
	NO_TAIL();
}

int main()
{
	tails();
	recursion();
	jumps();
	ambiguous_jump();
	exceptions();
	signals();
	coroutines();
	forks();
	at_end();
	return 0;
}
