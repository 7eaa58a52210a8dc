// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * A hypervisor whose guest runs outer, middle and inner, and exits to the host within inner.
 * Usage: guests VCPUS [anonymous]. The first virtual CPU makes ROUNDS rounds, and the second twice as many.
 * PADDING moves the code. With `anonymous`, the guest runs a copy of its code in memory of no file.
 * With USER_MODE it runs in ring 3 until its tenth exit, and the machine is kept for a second.
 */
#define main lab_main
#include "../ptlab/workloads/kvm-guest.c"
#undef main
#include <pthread.h>
#include <string.h>

static _Alignas(PAGE) char stacks[2][PAGE], copy[PAGE];

static GUEST void inner(void)
{
	asm volatile(".rept %c0; nop; .endr; outl %%eax, %1; nop" ::"i"(PADDING), "N"(REPORT_PORT));
}

static GUEST void middle(void)
{
	inner();
	inner();
	asm volatile("nop");
}

static GUEST void outer(void)
{
	middle();
	asm volatile("nop");
}

static GUEST void begin(long rounds)
{
	while (rounds--)
		outer();
	asm volatile("hlt");
}

static int kvm, vm;
static uintptr_t entry = (uintptr_t)begin;

static void *drive(void *argument)
{
	long index = (long)argument;
	int vcpu = CONTROL(vm, KVM_CREATE_VCPU, argument);
	struct kvm_run *run = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, vcpu, 0);
	struct kvm_regs regs = { .rip = entry, .rsp = (uintptr_t)stacks[index + 1] - 8, .rdi = ROUNDS << index, .rflags = 2 };

	offer_all_features(kvm, vcpu);
	enter_long_mode(vcpu);
#ifdef USER_MODE
	struct kvm_sregs sregs;

	pml4[0] |= 4, pdpt[0] |= 4;
	for (int i = 0; i < ENTRIES; i++)
		directory[i] |= 4;
	CONTROL(vcpu, KVM_GET_SREGS, &sregs);
	sregs.cs.dpl = sregs.ss.dpl = 3;
	sregs.cs.selector |= 3, sregs.ss.selector |= 3;
	CONTROL(vcpu, KVM_SET_SREGS, &sregs);
	regs.rflags |= 3 << 12; /* IOPL */
	CONTROL(vcpu, KVM_SET_REGS, &regs);
	for (int exits = 0; exits < 10; exits++)
		CONTROL(vcpu, KVM_RUN, NULL);
	if (run->exit_reason != KVM_EXIT_IO)
		errx(EXIT_FAILURE, "exit reason %u", run->exit_reason);
	return (void *)(long)sleep(1);
#endif
	CONTROL(vcpu, KVM_SET_REGS, &regs);
	do
		CONTROL(vcpu, KVM_RUN, NULL);
	while (run->exit_reason == KVM_EXIT_IO);
	if (run->exit_reason != KVM_EXIT_HLT)
		errx(EXIT_FAILURE, "exit reason %u", run->exit_reason);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t second;

	kvm = open("/dev/kvm", O_RDWR);
	vm = CONTROL(kvm, KVM_CREATE_VM, NULL);
	share_memory(vm);
	if (argc > 2)
		entry = (uintptr_t)memcpy(copy, "\x90\xf4", 2);
	if (atoi(argv[1]) > 1)
		pthread_create(&second, NULL, drive, (void *)1);
	drive(NULL);
	return atoi(argv[1]) > 1 ? pthread_join(second, NULL) : 0;
}
