/*
 * Preloaded into ptscope, this fills its rings with recorded trace at a rate that the lab cannot reach.
 * It stands in for the kernel's side of the rings alone; it is a load generator, and no test of recording.
 *
 * $RINGS is a folder with `online`, `present`, `intel_pt/`, and for each CPU a file `cpuN`:
 *     BYTES_PER_SECOND ROUNDS TRACE
 *     ADDRESS SIZE OFFSET FILE         (for each mapping)
 * If ptscope has set two breakpoints, they sample a short call each millisecond.
 * Whatever the kernel would do on an event's own CPU takes $RINGS_CALL microseconds.
 * The thread of each event that is opened is added to `opened` there.
 * When all rounds are fed it writes `fed` there (bytes, seconds, times that a ring was full) and sends SIGINT.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <intel-pt.h>
#include <linux/perf_event.h>
#include <linux/poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

#define REAL(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))
enum { MAX_CPUS = 256, MAX_FDS = 4096, PT_TYPE = 8, FIRST_PID = 5000000 };
/* An event is a file in memory, of this size. The broker opens it and the worker uses it, so it describes itself. */
enum { SPAN = (1 << 30) + 12345, DESCRIPTION_OFFSET = 1 << 30 };

struct trace {
	char path[4096];
	uint8_t *bytes;
	/* Where its TSC packets are, and where its PSBs are, the end last. */
	size_t size, *stamps, stamp_count, *cuts, cut_count;
};

static struct ring {
	struct perf_event_mmap_page *page;
	struct trace *trace;
	double rate, enabled_at;
	size_t rounds, cut, stamp;
	/* As in the kernel, the drain is woken each time that the head has moved by the watermark. */
	uint64_t watermark, woken_at;
	int wakeup;
} rings[MAX_CPUS];
static int cpus, is_started;

static struct event {
	enum { UNSEEN, OTHER_FILE, EVENT } kind;
	int type, cpu;
	uint64_t watermark;
	/* A breakpoint's is its address. */
	uint64_t id;
} events[MAX_FDS];
static uint64_t entry_probe, exit_probe;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static struct trace *load(const char *path)
{
	static struct trace traces[MAX_CPUS];
	struct trace *trace = traces;
	struct pt_packet packet;
	struct stat status;

	while (trace->bytes && strcmp(trace->path, path))
		trace++;
	if (trace->bytes)
		return trace;
	int fd = open(strcpy(trace->path, path), O_RDONLY);
	if (fd < 0 || fstat(fd, &status))
		err(1, "%s", path);
	trace->size = status.st_size;
	trace->bytes = mmap(NULL, trace->size, PROT_READ, MAP_PRIVATE, fd, 0);
	trace->stamps = malloc(trace->size);
	trace->cuts = malloc(trace->size);

	struct pt_config config = { .size = sizeof(config), .begin = trace->bytes, .end = trace->bytes + trace->size };
	struct pt_packet_decoder *decoder = pt_pkt_alloc_decoder(&config);
	pt_pkt_sync_set(decoder, 0);
	for (size_t at = 0; pt_pkt_next(decoder, &packet, sizeof(packet)) > 0; at += packet.size) {
		if (packet.type == ppt_tsc)
			trace->stamps[trace->stamp_count++] = at;
		if (packet.type == ppt_psb)
			trace->cuts[trace->cut_count++] = at;
	}
	trace->cuts[trace->cut_count] = trace->size;
	return trace;
}

static void put(uint8_t *area, size_t size, uint64_t at, const void *bytes, size_t length)
{
	size_t first = size - at % size < length ? size - at % size : length;

	memcpy(area + at % size, bytes, first);
	memcpy(area, (const uint8_t *)bytes + first, length - first);
}

static uint64_t thread_of(int cpu)
{
	/* A real process can stand in, so that the recorder takes it to be running. */
	if (getenv("RINGS_PID"))
		return atol(getenv("RINGS_PID")) * 0x100000001;
	return (FIRST_PID + cpu) * 0x100000001;
}

static void publish(int cpu, uint32_t type, uint64_t *words, size_t size)
{
	struct perf_event_mmap_page *page = rings[cpu].page;

	words[0] = type | (uint64_t)PERF_RECORD_MISC_USER << 32 | size << 48;
	put((uint8_t *)page + 4096, page->aux_offset - 4096, page->data_head, words, size);
	__atomic_store_n(&page->data_head, page->data_head + size, __ATOMIC_RELEASE);
}

static void record(int cpu, uint32_t type, const void *body, size_t size)
{
	uint64_t words[600];

	memcpy(words + 1, body, size);
	memcpy(words + 1 + size / 8, (uint64_t[]){ thread_of(cpu), __rdtsc(), cpu, 1 }, 32);
	publish(cpu, type, words, size + 40);
}

/* Ten registers and the top of the stack follow, and are all zero. */
static void sample(int cpu, uint64_t probe)
{
	uint64_t words[20] = { 0, probe, probe, thread_of(cpu), __rdtsc(), cpu, PERF_SAMPLE_REGS_ABI_64 };

	publish(cpu, PERF_RECORD_SAMPLE, words, sizeof(words));
}

static void start(int cpu)
{
	struct ring *ring = &rings[cpu];
	uint64_t map[8 + 512] = { thread_of(cpu) };
	char path[4096];

	sprintf(path, "%s/cpu%d", getenv("RINGS"), cpu);
	FILE *plan = fopen(path, "r");
	if (!plan || fscanf(plan, "%lf %zu %[^\n]", &ring->rate, &ring->rounds, path) != 3)
		errx(1, "there is no plan for CPU %d", cpu);
	ring->trace = load(path);
	/* Real rings do not come to their watermarks together. */
	ring->woken_at = -(ring->watermark * cpu / cpus);
	/* The kernel's rings are there from the start. */
	if (ring->rate)
		memset((char *)ring->page + ring->page->aux_offset, 0, ring->page->aux_size);
	while (fscanf(plan, "%lu %lu %lu %[^\n]", map + 1, map + 2, map + 3, (char *)(map + 8)) == 4) {
		struct stat status;

		stat((char *)(map + 8), &status);
		map[5] = status.st_ino;
		map[7] = PROT_READ | PROT_EXEC;
		record(cpu, PERF_RECORD_MMAP2, map, 64 + (strlen((char *)(map + 8)) + 8) / 8 * 8);
	}
	fclose(plan);
	record(cpu, PERF_RECORD_ITRACE_START, map, 8);
}

/* Publishes whole PSB periods up to `due` bytes in all, stamped with the present. Returns whether the ring was full. */
static int feed(int cpu, double due)
{
	struct ring *ring = &rings[cpu];
	struct perf_event_mmap_page *page = ring->page;
	struct trace *trace = ring->trace;
	uint8_t *area = (uint8_t *)page + page->aux_offset;
	uint64_t first = page->aux_head, head = first;
	int is_full = 0;

	while (ring->rounds && head < due) {
		size_t from = trace->cuts[ring->cut], to = trace->cuts[ring->cut + 1];

		is_full = head + to - from - __atomic_load_n(&page->aux_tail, __ATOMIC_ACQUIRE) >= page->aux_size - 1;
		if (is_full)
			break;
		put(area, page->aux_size, head, trace->bytes + from, to - from);
		for (; ring->stamp < trace->stamp_count && trace->stamps[ring->stamp] < to; ring->stamp++)
			put(area, page->aux_size, head + trace->stamps[ring->stamp] - from + 1, &(uint64_t){ __rdtsc() }, 7);
		head += to - from;
		if (++ring->cut == trace->cut_count)
			ring->cut = ring->stamp = 0, ring->rounds--;
	}
	if (head != first) {
		record(cpu, PERF_RECORD_AUX, (uint64_t[]){ first, head - first, 0 }, 24);
		__atomic_store_n(&page->aux_head, head, __ATOMIC_RELEASE);
	}
	if (head - ring->woken_at >= ring->watermark) {
		ring->woken_at = head;
		eventfd_write(ring->wakeup, 1);
	}
	return is_full;
}

static void *fill(void *unused)
{
	size_t left = 1, bytes = 0, full = 0, calls = 0;
	char path[4096];

	pthread_setname_np(pthread_self(), "feeder");
	double started = now();
	while (left) {
		usleep(rings[0].rate ? 1000 : 999999);
		left = bytes = 0;
		if (entry_probe != exit_probe) {
			sample(calls % cpus, entry_probe);
			sample(calls++ % cpus, exit_probe);
		}
		for (int cpu = 0; cpu < cpus; cpu++) {
			if (rings[cpu].enabled_at)
				full += feed(cpu, rings[cpu].rate * (now() - rings[cpu].enabled_at));
			left += rings[cpu].rounds;
			bytes += rings[cpu].page->aux_head;
		}
	}
	sprintf(path, "%s/fed", getenv("RINGS"));
	FILE *file = fopen(path, "w");
	fprintf(file, "%zu %f %zu\n", bytes, now() - started, full);
	fclose(file);
	kill(getpid(), SIGINT);
	return NULL;
}

long syscall(long number, ...)
{
	static typeof(syscall) *real;
	long argument[6];
	va_list list;

	va_start(list, number);
	for (int index = 0; index < 6; index++)
		argument[index] = va_arg(list, long);
	va_end(list);
	real = real ?: REAL(syscall);
	if (number != SYS_perf_event_open)
		return real(number, argument[0], argument[1], argument[2], argument[3], argument[4], argument[5]);

	struct perf_event_attr *attr = (void *)argument[0];
	struct event event = { EVENT, attr->type, argument[2], attr->aux_watermark, attr->bp_addr };
	struct perf_event_mmap_page page = { .cap_user_time_zero = 1, .time_mult = 1 };
	int fd = memfd_create("event", MFD_CLOEXEC);
	if (ftruncate(fd, SPAN) || pwrite(fd, &page, sizeof(page), 0) < 0 ||
	    pwrite(fd, &event, sizeof(event), DESCRIPTION_OFFSET) < 0)
		err(1, "cannot make an event");

	char path[4096];
	sprintf(path, "%s/opened", getenv("RINGS"));
	FILE *opened = fopen(path, "a");
	fprintf(opened, "%d\n", (int)argument[1]);
	fclose(opened);
	return fd;
}

static void adopt(int fd)
{
	struct event *event = &events[fd];

	if (pread(fd, event, sizeof(*event), DESCRIPTION_OFFSET) < 0)
		err(1, "cannot read an event");
	if (event->type == PT_TYPE) {
		rings[event->cpu].page = mmap(NULL, SPAN, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
		rings[event->cpu].watermark = event->watermark;
		rings[event->cpu].wakeup = eventfd(0, EFD_CLOEXEC);
	}
	if (event->type == PERF_TYPE_BREAKPOINT && event->cpu >= 0) {
		entry_probe = entry_probe ?: event->id;
		exit_probe = event->id;
	}
}

static int is_event(int fd)
{
	struct stat status;

	if (fd < 0 || fd >= MAX_FDS)
		return 0;
	if (events[fd].kind == UNSEEN) {
		events[fd].kind = OTHER_FILE;
		if (!fstat(fd, &status) && status.st_size == SPAN)
			adopt(fd);
	}
	return events[fd].kind == EVENT;
}

__attribute__((constructor)) static void count_cpus(void)
{
	char path[4096];

	while (sprintf(path, "%s/cpu%d", getenv("RINGS"), cpus), !access(path, F_OK))
		cpus++;
}

int close(int fd)
{
	if (fd >= 0 && fd < MAX_FDS)
		events[fd].kind = UNSEEN;
	return syscall(SYS_close, fd);
}

static void call_other_cpu(void)
{
	if (getenv("RINGS_CALL"))
		usleep(atoi(getenv("RINGS_CALL")));
}

ssize_t read(int fd, void *buffer, size_t size)
{
	if (is_event(fd))
		call_other_cpu();
	return syscall(SYS_read, fd, buffer, size);
}

static void enable(struct ring *ring)
{
	pthread_t thread;

	if (!is_started++) {
		/* An event is adopted when it is first used, and this may be the first use of any. */
		for (int fd = 0; fd < MAX_FDS; fd++)
			if (fcntl(fd, F_GETFD) >= 0)
				is_event(fd);
		for (int cpu = 0; cpu < cpus; cpu++)
			start(cpu);
		pthread_create(&thread, NULL, fill, NULL);
	}
	ring->enabled_at = ring->enabled_at ?: now();
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list list;

	va_start(list, request);
	void *argument = va_arg(list, void *);
	va_end(list);
	if (!is_event(fd))
		return syscall(SYS_ioctl, fd, request, argument);
	if (request == PERF_EVENT_IOC_ID)
		*(uint64_t *)argument = events[fd].id;
	if (request == PERF_EVENT_IOC_ENABLE || request == PERF_EVENT_IOC_DISABLE || request == PERF_EVENT_IOC_PERIOD)
		call_other_cpu();
	if (request == PERF_EVENT_IOC_ENABLE && events[fd].type == PT_TYPE)
		enable(&rings[events[fd].cpu]);
	return 0;
}

/* Each event is replaced by its ring's eventfd. */
int poll(struct pollfd *fds, unsigned long count, int timeout)
{
	struct pollfd real[count + 1];
	eventfd_t value;

	for (unsigned long index = 0; index < count; index++) {
		real[index] = fds[index];
		if (is_event(fds[index].fd))
			real[index].fd = rings[events[fds[index].fd].cpu].wakeup;
	}
	int ready = syscall(SYS_poll, real, count, timeout);
	for (unsigned long index = 0; index < count; index++) {
		fds[index].revents = real[index].revents;
		if (real[index].revents && is_event(fds[index].fd))
			eventfd_read(real[index].fd, &value);
	}
	return ready;
}

static const char *redirect(const char *path)
{
	static __thread char moved[4096];
	const char *rest = strstr(path, "/devices/intel_pt") ?: strstr(path, "/cpu/online") ?: strstr(path, "/cpu/present");

	if (strstr(path, "/tracing/events/ptscope_"))
		return "/sys/kernel/tracing/id";
	return rest ? sprintf(moved, "%s%s", getenv("RINGS"), strchr(rest + 1, '/')), moved : path;
}

int open64(const char *path, int flags, ...)
{
	va_list list;

	va_start(list, flags);
	int mode = va_arg(list, int);
	va_end(list);
	return syscall(SYS_openat, AT_FDCWD, redirect(path), flags, mode);
}

DIR *opendir(const char *path)
{
	return REAL(opendir)(redirect(path));
}

/* The broker maps nothing but events. */
ssize_t readlink(const char *path, char *target, size_t size)
{
	ssize_t length = syscall(SYS_readlink, path, target, size);

	if (length > 0 && memmem(target, length, "/memfd:event", 12))
		return snprintf(target, size, "anon_inode:[perf_event]");
	return length;
}
