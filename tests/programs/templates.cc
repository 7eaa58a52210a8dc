// Nearly all of this ends up in `main`. Most of the work is that of `Distance::operator()`, called from a lambda.
#include <algorithm>
#include <cstdio>
#include <vector>

#ifndef POINTS
#define POINTS 20000
#endif

namespace geometry {

template <typename Number> struct Distance {
	Number operator()(Number from, Number to) const
	{
		Number steps = 0;

		for (Number gap = from > to ? from - to : to - from; gap != 0; gap /= 3)
			steps += gap % 3;
		return steps;
	}
};

} // namespace geometry

__attribute__((noinline)) void at_found(long count) { std::printf("%ld\n", count); }

static inline __attribute__((always_inline)) void announce(long count)
{
	at_found(count);
	asm volatile("");
}

int main(int argc, char **)
{
	std::vector<unsigned> points(POINTS);
	unsigned seed = argc;

	std::generate(points.begin(), points.end(), [&] { return seed = seed * 1664525 + 1013904223; });
	announce(std::count_if(points.begin(), points.end(),
			       [=](unsigned point) { return geometry::Distance<unsigned>()(point, seed) > 20; }));
}
