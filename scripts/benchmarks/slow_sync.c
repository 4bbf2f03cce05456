/* An LD_PRELOAD library that adds SYNC_US microseconds to every fsync and fdatasync, to simulate a slower disk. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

static int sync_after_delay(const char *name, int descriptor) {
  usleep(atoi(getenv("SYNC_US")));
  return ((int (*)(int))dlsym(RTLD_NEXT, name))(descriptor);
}

int fsync(int descriptor) { return sync_after_delay("fsync", descriptor); }
int fdatasync(int descriptor) { return sync_after_delay("fdatasync", descriptor); }
