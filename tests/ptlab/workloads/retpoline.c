// SPDX-License-Identifier: GPL-2.0-or-later
/* Makes 1000 calls through a retpoline, whose RET never goes where its CALL predicts. */

static void leaf(void)
{
}

static void (*volatile pointer)(void) = leaf;

__attribute__((indirect_branch("thunk"))) int main(void)
{
	for (int i = 0; i < 1000; i++)
		pointer();
	return 0;
}
