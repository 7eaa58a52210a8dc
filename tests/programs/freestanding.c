/*
 * The program in tests/recordings. It uses no library and never runs the vDSO, so that its recordings hold only code of
 * our own. Usage: freestanding HOW
 *   family  three threads call `counted` 10, 20 and 30 times; three signals are handled; a child runs ./loop
 *   named   calls generated code 100 times, and names it `looper` in /tmp/perf-PID.map
 *   dumped  calls `first` 100 times and then `second` 50 times, both at one address, and describes them in a jitdump
 *   stop    calls `before`, `hidden` and `after` 100 times each, with ptscope, its parent, told to stop for `hidden`
 *   flood   calls `before` 100 times, and then `counted` a million times while ptscope cannot drain the buffer
 *   crash   calls `before` 100 times, loops a million times, calls `after` 100 times, and dies in `fatal`
 */
#include <asm/signal.h>
#include <asm/unistd.h>
#include <linux/fcntl.h>
#include <linux/futex.h>
#include <linux/mman.h>
#include <linux/sched.h>
#include <linux/time.h>
#include <stdint.h>

#define VISIBLE __attribute__((noipa))
#define SYSCALL(name, ...) system_call(__NR_##name, (const long[6]){ __VA_ARGS__ })

enum { THREADS = 3, PAGE = 4096, MANY = 1000000 };

/* nop; ret. And: mov $5, %ecx; 1: dec %ecx; jnz 1b; ret, which is twelve instructions. */
static const char BRIEF[] = "\x90\xc3", LOOP[] = "\xb9\x05\0\0\0\xff\xc9\x75\xfc\xc3";
static char *const GENERATED = (char *)0x10000000000;

asm(".text\n"
    ".globl _start\n"
    ".type _start, @function\n"
    "_start:\n"
    "	mov 16(%rsp), %rdi\n"
    "	call run\n"
    "	xor %edi, %edi\n"
    "	mov $231, %eax\n" /* exit_group */
    "	syscall\n"
    ".size _start, . - _start\n"

    ".type restore, @function\n"
    "restore:\n"
    "	mov $15, %eax\n" /* rt_sigreturn */
    "	syscall\n"
    ".size restore, . - restore\n"

    ".type start_thread, @function\n"
    "start_thread:\n"
    "	mov %rcx, %r10\n"
    "	mov $56, %eax\n" /* clone */
    "	syscall\n"
    "	test %eax, %eax\n"
    "	jz 1f\n"
    "	ret\n"
    "1:	mov %r8, %rdi\n"
    "	call worker\n"
    "	xor %edi, %edi\n"
    "	mov $60, %eax\n" /* exit */
    "	syscall\n"
    ".size start_thread, . - start_thread\n");

void restore(void);
/* Takes the arguments of clone(2), and has the new thread run `worker(calls)`. */
void start_thread(long flags, void *stack, volatile int *parent_tid, volatile int *child_tid, long calls);

static inline __attribute__((always_inline)) long system_call(long number, const long arguments[6])
{
	register long r10 asm("r10") = arguments[3];
	register long r8 asm("r8") = arguments[4];
	register long r9 asm("r9") = arguments[5];

	asm volatile("syscall"
		     : "+a"(number)
		     : "D"(arguments[0]), "S"(arguments[1]), "d"(arguments[2]), "r"(r10), "r"(r8), "r"(r9)
		     : "rcx", "r11", "memory");
	return number;
}

/* Each of these is one instruction. */
VISIBLE void counted(void) {}
VISIBLE void handled(void) {}
VISIBLE void before(void) {}
VISIBLE void hidden(void) {}
VISIBLE void after(void) {}

VISIBLE void repeat(void (*function)(void), long calls)
{
	while (calls--)
		function();
}

/* Whoever records creates the file once the recording holds what it should. */
static inline __attribute__((always_inline)) void wait_for_file(const char *path)
{
	struct timespec pause = { .tv_nsec = 50000000 };

	while (SYSCALL(access, (long)path))
		SYSCALL(nanosleep, (long)&pause);
}

VISIBLE void worker(long calls)
{
	repeat(counted, calls);
}

VISIBLE void threads(void)
{
	static _Alignas(16) char stacks[THREADS][PAGE];
	static volatile int tids[THREADS];
	long flags = CLONE_VM | CLONE_SIGHAND | CLONE_THREAD | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;

	for (int i = 0; i < THREADS; i++)
		start_thread(flags, stacks[i] + PAGE, &tids[i], &tids[i], 10 * (i + 1));
	for (int i = 0; i < THREADS; i++)
		for (int tid; (tid = tids[i]);)
			SYSCALL(futex, (long)&tids[i], FUTEX_WAIT, tid);
}

VISIBLE void on_signal(int signal)
{
	handled();
}

VISIBLE void signals(void)
{
	struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESTORER, .sa_restorer = restore };

	SYSCALL(rt_sigaction, SIGUSR1, (long)&action, 0, sizeof(sigset_t));
	for (int i = 0; i < 3; i++)
		SYSCALL(tkill, SYSCALL(gettid), SIGUSR1);
}

VISIBLE void child(void)
{
	const char *arguments[] = { "./loop", 0 };

	if (SYSCALL(fork) == 0)
		SYSCALL(execve, (long)arguments[0], (long)arguments);
	SYSCALL(wait4, -1);
}

static char *append(char *end, const char *text)
{
	while (*text)
		*end++ = *text++;
	return end;
}

/* Creates the file whose name is our pid between `prefix` and `suffix`. */
static long create(const char *prefix, const char *suffix)
{
	char path[64];
	char *end = append(path, prefix);
	long pid = SYSCALL(getpid);
	long scale = 1;

	while (scale * 10 <= pid)
		scale *= 10;
	for (; scale; scale /= 10)
		*end++ = '0' + pid / scale % 10;
	*append(end, suffix) = 0;
	return SYSCALL(open, (long)path, O_RDWR | O_CREAT | O_TRUNC, 0644);
}

static void map_generated(void)
{
	long protection = PROT_READ | PROT_WRITE | PROT_EXEC;

	SYSCALL(mmap, (long)GENERATED, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1);
}

static void generate(const char *code, long size)
{
	for (long i = 0; i < size; i++)
		GENERATED[i] = code[i];
}

VISIBLE void named(void)
{
	static const char line[] = "10000000000 a looper\n";

	SYSCALL(write, create("/tmp/perf-", ".map"), (long)line, sizeof(line) - 1);
	map_generated();
	generate(LOOP, sizeof(LOOP) - 1);
	repeat((void (*)(void))GENERATED, 100);
	wait_for_file("looper");
}

/* Writes a JIT_CODE_LOAD record, and the code that it describes. */
static void load(long dump, const char *name, long name_size, const char *code, long size)
{
	static uint64_t index;
	struct timespec now;
	uint64_t pid = SYSCALL(getpid);

	SYSCALL(clock_gettime, CLOCK_MONOTONIC, (long)&now);
	uint64_t record[] = { (56 + name_size + size) << 32, now.tv_sec * 1000000000 + now.tv_nsec, pid << 32 | pid,
			      (uintptr_t)GENERATED, (uintptr_t)GENERATED, size, index++ };
	SYSCALL(write, dump, (long)record, sizeof(record));
	SYSCALL(write, dump, (long)name, name_size);
	SYSCALL(write, dump, (long)code, size);
	generate(code, size);
	wait_for_file(name);
}

VISIBLE void dumped(void)
{
	uint32_t header[10] = { 0x4a695444, 1, sizeof(header), 62, 0, SYSCALL(getpid) };
	long dump = create("jit-", ".dump");

	SYSCALL(write, dump, (long)header, sizeof(header));
	SYSCALL(mmap, 0, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, dump);
	map_generated();
	load(dump, "first", sizeof("first"), BRIEF, sizeof(BRIEF) - 1);
	repeat((void (*)(void))GENERATED, 100);
	load(dump, "second", sizeof("second"), LOOP, sizeof(LOOP) - 1);
	repeat((void (*)(void))GENERATED, 50);
}

VISIBLE void wait_until_stopped(void)
{
	wait_for_file("stopped");
}

VISIBLE void wait_until_resumed(void)
{
	wait_for_file("resumed");
}

VISIBLE void stop(void)
{
	repeat(before, 100);
	SYSCALL(kill, SYSCALL(getppid), SIGUSR1);
	wait_until_stopped();
	repeat(hidden, 100);
	SYSCALL(kill, SYSCALL(getppid), SIGUSR1);
	wait_until_resumed();
	repeat(after, 100);
}

VISIBLE void flood(void)
{
	repeat(before, 100);
	SYSCALL(kill, SYSCALL(getppid), SIGSTOP);
	repeat(counted, MANY);
	SYSCALL(kill, SYSCALL(getppid), SIGCONT);
}

VISIBLE void fatal(void)
{
	__builtin_trap();
}

VISIBLE void crash(void)
{
	repeat(before, 100);
	for (int i = 0; i < MANY; i++)
		asm volatile("");
	repeat(after, 100);
	fatal();
}

static int is(const char *left, const char *right)
{
	while (*left && *left == *right) {
		left++;
		right++;
	}
	return *left == *right;
}

VISIBLE void run(const char *how)
{
	if (is(how, "family")) {
		threads();
		signals();
		child();
	} else if (is(how, "named")) {
		named();
	} else if (is(how, "dumped")) {
		dumped();
	} else if (is(how, "stop")) {
		stop();
	} else if (is(how, "flood")) {
		flood();
	} else if (is(how, "crash")) {
		crash();
	}
}
