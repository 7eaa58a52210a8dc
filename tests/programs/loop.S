/* Executes exactly 3 * ROUNDS + 9 instructions, one of them a repeated string instruction. */
	.globl _start
	.type _start, @function
_start:
	lea -64(%rsp), %rdi
	mov $50, %ecx
	rep stosb
	mov $ROUNDS, %ecx
	call spin
	mov $60, %eax
	xor %edi, %edi
	syscall
	.size _start, . - _start

	.type spin, @function
spin:
	add $1, %rax
	dec %rcx
	jnz spin
	ret
	.size spin, . - spin

	.section .note.GNU-stack, "", @progbits
