// Functions whose symbols are far from what the source calls them. It needs no library.
#define KEPT __attribute__((noipa))

static volatile long sink;

namespace shape {
template <class T> struct box {
	KEPT T area(T side) const { return side * side; }
	void grow() { sink = sink + 3; }
};
template <class T> KEPT T twice(T value) { return 2 * value; }
KEPT __attribute__((abi_tag("v2"))) void tagged(char const *) {}
KEPT void never_run() {}
} // namespace shape

static inline void only_inlined() { sink = sink + 1; }

// `shortcut` shares the second half of `whole`.
asm(".text\n"
    ".type whole, @function\nwhole: nop\n1: nop\nret\n.size whole, .-whole\n"
    ".type shortcut, @function\nshortcut: jmp 1b\n.size shortcut, .-shortcut\n");
extern "C" void shortcut();

extern "C" void _start()
{
	for (int i = 0; i < 3; i++) {
		shape::box<int>().area(i);
		shape::box<int>().grow();
		shape::twice(i);
		shape::twice(long(i));
		shape::twice(long(i));
		shape::tagged("");
		only_inlined();
		shortcut();
	}
	asm("mov $60, %eax; xor %edi, %edi; syscall");
}
