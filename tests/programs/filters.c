/* Attaches eight socket filters in turn, each with another length, and sends five datagrams through each. */
#include "case.h"

#include <linux/filter.h>
#include <sys/socket.h>

int main(void)
{
	int ends[2], unused = 0;
	char byte;

	socketpair(AF_UNIX, SOCK_DGRAM, 0, ends);
	for (int round = 0; round < 8; round++) {
		struct sock_filter code[32] = { BPF_STMT(BPF_LD | BPF_W | BPF_LEN, 0) };
		struct sock_fprog filter = { 1, code };

		while (filter.len < 4 + round * 7 % 20)
			code[filter.len++] = (struct sock_filter)BPF_STMT(BPF_ALU | BPF_ADD | BPF_K, 1);
		code[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0xffff);
		if (setsockopt(ends[1], SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)))
			abort();
		for (int i = 0; i < 5; i++)
			if (write(ends[0], "x", 1) != 1 || read(ends[1], &byte, 1) != 1)
				abort();
		usleep(500000);
		setsockopt(ends[1], SOL_SOCKET, SO_DETACH_FILTER, &unused, sizeof(unused));
		usleep(300000);
	}
}
