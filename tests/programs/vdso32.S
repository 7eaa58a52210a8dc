/* A 32-bit program that asks the kernel for its pid twice and exits, all through its vDSO. */
	.globl _start
_start:
	/* Past the arguments and the environment to the auxiliary vector, where AT_SYSINFO is the way in. */
	mov (%esp), %eax
	lea 8(%esp,%eax,4), %esi
1:	lodsl
	test %eax, %eax
	jnz 1b
2:	lodsl
	xchg %eax, %ecx
	lodsl
	cmp $32, %ecx
	jne 2b
	mov %eax, %edi

	mov $20, %eax
	call *%edi
	mov $20, %eax
	call *%edi
	mov $1, %eax
	xor %ebx, %ebx
	call *%edi
