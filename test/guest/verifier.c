/*
 * The init of a guest that does nothing but check its disks, and so can be migrated. It prints
 * "laps N" each time that every worker has been round its part of a disk, or "FAILED ...".
 *
 * What is read is checked only a lap later, and the CPU never writes to those buffers: a page that
 * the device filled without logging it shows up stale after a migration.
 *
 * usage: verifier DISK...   (after loading /modules/N.ko, for N from 0)
 */
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { WORKERS_PER_DISK = 3, BLOCKS = 32, BLOCK_BYTES = 16384, WORDS = BLOCK_BYTES / 8 };

static _Noreturn void fail(const char *what, const char *name)
{
	printf("FAILED to %s %s (errno %d)\n", what, name, errno);
	for (;;)
		pause();
}

static void *allocate(size_t bytes, int sharing)
{
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
			    sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	if (memory == MAP_FAILED)
		fail("allocate", "memory");
	return memory;
}

static void load_modules(void)
{
	for (unsigned i = 0;; i++) {
		char path[32];

		(void)snprintf(path, sizeof(path), "/modules/%u.ko", i);

		int fd = open(path, O_RDONLY);
		if (fd < 0)
			return;
		if (syscall(SYS_finit_module, fd, "", 0))
			fail("load", path);
		close(fd);
	}
}

static uint64_t word_of(uint64_t lap, off_t offset, unsigned index)
{
	return lap << 40 | ((uint64_t)offset + index);
}

static _Noreturn void work(const char *disk, unsigned part, _Atomic uint64_t *laps)
{
	uint64_t *source = allocate(BLOCK_BYTES, MAP_PRIVATE);
	uint64_t(*copies)[WORDS] = allocate((size_t)BLOCKS * BLOCK_BYTES, MAP_PRIVATE);
	int fd;

	while ((fd = open(disk, O_RDWR | O_DIRECT)) < 0)
		usleep(20000);
	for (uint64_t lap = 1;; *laps = lap++) {
		for (unsigned block = 0; block < BLOCKS; block++) {
			off_t offset = ((off_t)part * BLOCKS + block) * BLOCK_BYTES;

			for (unsigned i = 0; i < WORDS; i++) {
				if (lap > 1 && copies[block][i] != word_of(lap - 1, offset, i))
					fail("verify", disk);
				source[i] = word_of(lap, offset, i);
			}
			if (pwrite(fd, source, BLOCK_BYTES, offset) != BLOCK_BYTES)
				fail("write", disk);
			if (pread(fd, copies[block], BLOCK_BYTES, offset) != BLOCK_BYTES)
				fail("read", disk);
		}
	}
}

int main(int argc, char **argv)
{
	unsigned workers = (unsigned)(argc - 1) * WORKERS_PER_DISK;
	_Atomic uint64_t *laps = allocate(workers * sizeof(*laps), MAP_SHARED);

	(void)setvbuf(stdout, NULL, _IOLBF, 0);
	if (mount("none", "/dev", "devtmpfs", 0, NULL))
		fail("mount", "/dev");
	load_modules();
	for (unsigned i = 0; i < workers; i++) {
		if (!fork())
			work(argv[1 + i / WORKERS_PER_DISK], i % WORKERS_PER_DISK, &laps[i]);
	}
	for (unsigned long reported = 0;; usleep(20000)) {
		unsigned long least = laps[0];

		for (unsigned i = 1; i < workers; i++)
			least = laps[i] < least ? laps[i] : least;
		if (least > reported)
			printf("laps %lu\n", least);
		reported = least;
	}
}
