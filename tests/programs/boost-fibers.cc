// Thousands of Boost.Context fibers of two kinds, and one of a third. The last prints how long each call of `audit`
// takes by its own clock.
#include <boost/context/fiber.hpp>
#include <chrono>
#include <cstdio>
#include <unistd.h>
#include <vector>

#define KEPT extern "C" __attribute__((noipa))

using boost::context::fiber;

constexpr int FIBERS = 2000, ROUNDS = 4;
static volatile long sink;

KEPT void at_reader() {}
KEPT void at_writer() {}
KEPT void at_auditor() {}
KEPT void at_scheduler() {}

KEPT void yield(fiber &scheduler)
{
	scheduler = std::move(scheduler).resume();
}

KEPT void handle(fiber &scheduler)
{
	yield(scheduler);
	sink = sink + 1;
}

KEPT void audit(fiber &scheduler)
{
	handle(scheduler);
	at_auditor();
	sink = sink + 1;
}

KEPT void reader(fiber &scheduler)
{
	for (int round = 1; round < ROUNDS; round++) {
		handle(scheduler);
		at_reader();
	}
	sink = sink + 1;
}

// It is still parked at the end, so it is unwound by an exception.
KEPT void writer(fiber &scheduler)
{
	for (;;) {
		handle(scheduler);
		at_writer();
	}
}

KEPT void auditor(fiber &scheduler)
{
	for (int round = 1; round < ROUNDS; round++) {
		auto start = std::chrono::steady_clock::now();
		audit(scheduler);
		printf("audit %ld\n", (long)(std::chrono::steady_clock::now() - start).count());
	}
}

int main()
{
	std::vector<fiber> fibers;
	for (int i = 0; i <= FIBERS; i++) {
		auto body = i == FIBERS ? auditor : i % 100 ? reader : writer;
		fibers.emplace_back([body](fiber &&scheduler) {
			body(scheduler);
			return std::move(scheduler);
		});
	}
	for (int round = 0; round < ROUNDS; round++) {
		for (fiber &each : fibers) {
			each = std::move(each).resume();
			at_scheduler();
		}
		usleep(30000 * round);
	}
}
