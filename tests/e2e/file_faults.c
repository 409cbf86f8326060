// Preloaded into ortopt by test_atomic.py, to stop it at a chosen operation on files.
//
//   FAULT_LOG   a file that gets a line for each operation: its name, and the path that it acts on
//   FAULT_AT    the number of the operation to stop at, from 0
//   FAULT_KIND  "kill", or "full": from there on, all that needs space fails
//   FAULT_BARE  if set, the file system has no hard links, extended attributes or reservations
//   CUT_FILE    a file that is cut to half its size just before read number CUT_AT, from 0
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { kNeedsSpace = 1, kOptional = 2 };

// Returns whether the operation fails. It acts on `path`, or if that is null on `fd`.
static int Fails(const char* name, const char* path, int fd, int traits) {
  static atomic_long count;
  const long index = count++;
  if (getenv("FAULT_LOG")) {
    char link[64], target[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (!path && readlink(link, target, sizeof target - 1) < 0) abort();
    FILE* log = fopen(getenv("FAULT_LOG"), "a");
    fprintf(log, "%s %s\n", name, path ? path : target);
    fclose(log);
  }
  if (getenv("FAULT_AT") && index >= atol(getenv("FAULT_AT"))) {
    if (strcmp(getenv("FAULT_KIND"), "kill") == 0) raise(SIGKILL);
    if (traits & kNeedsSpace) return errno = ENOSPC, 1;
  }
  return getenv("FAULT_BARE") && (traits & kOptional) ? (errno = EOPNOTSUPP, 1) : 0;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define FORWARD(name, path, fd, traits, ...) return Fails(#name, path, fd, traits) ? -1 : REAL(name)(__VA_ARGS__)

int open(const char* path, int flags, ...) {
  if (!(flags & O_CREAT)) return REAL(open)(path, flags);
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = va_arg(arguments, mode_t);
  va_end(arguments);
  FORWARD(open, path, -1, kNeedsSpace, path, flags, mode);
}

ssize_t pread(int fd, void* bytes, size_t size, off_t offset) {
  static atomic_long count;
  const char* path = getenv("CUT_FILE");
  struct stat status;
  if (path && count++ == atol(getenv("CUT_AT")) && (stat(path, &status) || truncate(path, status.st_size / 2))) abort();
  return REAL(pread)(fd, bytes, size, offset);
}

ssize_t pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  FORWARD(pwrite, NULL, fd, kNeedsSpace, fd, bytes, size, offset);
}

int fallocate(int fd, int mode, off_t offset, off_t size) {
  FORWARD(fallocate, NULL, fd, kNeedsSpace | kOptional, fd, mode, offset, size);
}

int setxattr(const char* path, const char* name, const void* value, size_t size, int flags) {
  FORWARD(setxattr, path, -1, kNeedsSpace | kOptional, path, name, value, size, flags);
}

int fsync(int fd) { FORWARD(fsync, NULL, fd, kNeedsSpace, fd); }
int mkdir(const char* path, mode_t mode) { FORWARD(mkdir, path, -1, kNeedsSpace, path, mode); }
int link(const char* from, const char* to) { FORWARD(link, to, -1, kNeedsSpace | kOptional, from, to); }
int rename(const char* from, const char* to) { FORWARD(rename, from, -1, kNeedsSpace, from, to); }
int chmod(const char* path, mode_t mode) { FORWARD(chmod, path, -1, 0, path, mode); }
int unlink(const char* path) { FORWARD(unlink, path, -1, 0, path); }
int unlinkat(int folder, const char* path, int flags) { FORWARD(unlinkat, path, -1, 0, folder, path, flags); }
int remove(const char* path) { FORWARD(remove, path, -1, 0, path); }
int rmdir(const char* path) { FORWARD(rmdir, path, -1, 0, path); }
