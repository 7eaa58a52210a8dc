/* For --gc-sections: functions that the linker drops, and whose DWARF at address 0 reaches over all live code. */
#define DEAD(name) void name(void) { asm volatile(".fill 20000, 1, 0x90"); asm volatile("nop"); }

DEAD(dead_1)
DEAD(dead_2)
DEAD(dead_3)
DEAD(dead_4)
DEAD(dead_5)

#include "inlined-mix.c"
