// Preloaded, it makes $POOR_FOLDER a file system with no locks that renames no folder.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name)*)dlsym(RTLD_NEXT, #name))

static int is_poor(const char* path) { return strstr(path, getenv("POOR_FOLDER")) == path; }

static int is_open_there(int descriptor) {
  char link[64], path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && is_poor(path);
}

static int refuse(void) {
  errno = ENOSYS;
  return -1;
}

int flock(int descriptor, int how) { return is_open_there(descriptor) ? refuse() : REAL(flock)(descriptor, how); }

int fcntl(int descriptor, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  int locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
  return locks && is_open_there(descriptor) ? refuse() : REAL(fcntl)(descriptor, command, argument);
}

int fcntl64(int descriptor, int command, ...) __attribute__((alias("fcntl")));

int rename(const char* from, const char* to) {
  struct stat status;
  return is_poor(from) && !lstat(from, &status) && S_ISDIR(status.st_mode) ? refuse() : REAL(rename)(from, to);
}
