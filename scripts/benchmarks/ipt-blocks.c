/*
 * The benchmark's baseline: counts a raw trace's instructions with libipt's block decoder.
 * Usage: ipt-blocks TRACE [FILE OFFSET SIZE ADDRESS]...
 */
#include <err.h>
#include <fcntl.h>
#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

static void check(int status, const char *what)
{
	if (status < 0)
		errx(EXIT_FAILURE, "%s: %s", what, pt_errstr(pt_errcode(status)));
}

int main(int argc, char **argv)
{
	struct pt_config config;
	struct stat trace;
	int fd = argc > 1 ? open(argv[1], O_RDONLY) : -1;

	if (fd < 0 || fstat(fd, &trace))
		errx(EXIT_FAILURE, "usage: ipt-blocks TRACE [FILE OFFSET SIZE ADDRESS]...");
	pt_config_init(&config);
	config.begin = mmap(NULL, trace.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
	config.end = config.begin + trace.st_size;

	struct pt_block_decoder *decoder = config.begin == MAP_FAILED ? NULL : pt_blk_alloc_decoder(&config);
	struct pt_image_section_cache *cache = pt_iscache_alloc(NULL);

	if (!decoder || !cache)
		errx(EXIT_FAILURE, "cannot create a decoder");
	/* Keeps every section mapped, and its block cache with it: libipt at its fastest. */
	check(pt_iscache_set_limit(cache, UINT64_MAX), "cache");
	for (char **map = argv + 2; map + 3 < argv + argc; map += 4) {
		int section = pt_iscache_add_file(cache, map[0], strtoull(map[1], NULL, 0),
						  strtoull(map[2], NULL, 0), strtoull(map[3], NULL, 0));

		check(section, map[0]);
		check(pt_image_add_cached(pt_blk_get_image(decoder), cache, section, NULL), map[0]);
	}

	uint64_t count = 0;
	int status = pt_blk_sync_forward(decoder);

	while (status >= 0) {
		struct pt_event event;
		struct pt_block block = { 0 };

		status = status & pts_event_pending ? pt_blk_event(decoder, &event, sizeof(event)) :
						      pt_blk_next(decoder, &block, sizeof(block));
		count += block.ninsn;
	}
	check(status == -pte_eos ? 0 : status, "decoding");
	printf("%" PRIu64 "\n", count);
	return EXIT_SUCCESS;
}
