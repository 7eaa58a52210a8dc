// SPDX-License-Identifier: GPL-2.0-or-later
/* A kernel module with a function in each of three sections. Writing N to its parameter calls them N, 2N and 3N times. */
#include <linux/module.h>

#define JOIN(prefix, name) prefix##_##name
#define NAMED(prefix, name) JOIN(prefix, name)
#define FUNCTION(name, where) \
	static noinline __attribute__((noipa, section(where))) void NAMED(PREFIX, name)(void) { asm volatile("nop"); }

FUNCTION(hot, ".text")
FUNCTION(rare, ".text.unlikely")
FUNCTION(apart, ".mine")

static int run(const char *text, const struct kernel_param *parameter)
{
	unsigned int count;

	if (kstrtouint(text, 10, &count))
		return -EINVAL;
	for (unsigned int call = 0; call < 3 * count; call++) {
		if (call < count)
			NAMED(PREFIX, hot)();
		if (call < 2 * count)
			NAMED(PREFIX, rare)();
		NAMED(PREFIX, apart)();
	}
	return 0;
}

static const struct kernel_param_ops operations = { .set = run };
module_param_cb(run, &operations, NULL, 0200);

static int __init start(void)
{
	NAMED(PREFIX, hot)();
	return 0;
}

static void __exit stop(void)
{
	NAMED(PREFIX, rare)();
}

module_init(start);
module_exit(stop);
MODULE_DESCRIPTION("Functions in several sections");
MODULE_LICENSE("GPL");
