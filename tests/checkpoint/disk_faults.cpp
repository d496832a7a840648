#include "checkpoint/disk_faults.hpp"

#include <sys/stat.h>
#include <sys/types.h>

#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

namespace meshard::test {
namespace {

struct Trap {
  std::mutex mutex;
  int after = 0;
  int fault = 0;
  bool stays = false;
  std::string log;
} trap;

template <class Real>
auto unless_trapped(const char* name, const Real& real) -> decltype(real()) {
  std::unique_lock lock(trap.mutex);
  const int left = trap.after--;
  const bool fails = trap.fault != 0 && (trap.stays ? left <= 0 : left == 0);
  if (trap.fault != 0) trap.log += name + std::string(fails ? "! " : " ");
  const int fault = trap.fault;
  lock.unlock();
  if (!fails) return real();
  if (fault == kKill) raise(SIGKILL);
  errno = fault;
  return -1;
}

}  // namespace

void arm_fault(int after, int fault, bool stays) {
  const std::lock_guard lock(trap.mutex);
  trap.after = after;
  trap.fault = fault;
  trap.stays = stays;
}

std::string disarm_fault() {
  const std::lock_guard lock(trap.mutex);
  trap.fault = 0;
  return std::exchange(trap.log, {});
}

}  // namespace meshard::test

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,bugprone-macro-parentheses)
#define TRAP(Result, name, parameters, arguments)                                         \
  extern "C" Result __real_##name parameters;                                             \
  extern "C" Result __wrap_##name parameters {                                            \
    return meshard::test::unless_trapped(#name, [&] { return __real_##name arguments; }); \
  }

TRAP(int, open, (const char* path, int flags, mode_t mode), (path, flags, mode))
TRAP(ssize_t, pwrite, (int file, const void* data, size_t bytes, off_t at), (file, data, bytes, at))
TRAP(int, ftruncate, (int file, off_t bytes), (file, bytes))
TRAP(int, fsync, (int file), (file))
TRAP(int, mkdir, (const char* path, mode_t mode), (path, mode))
TRAP(int, rename, (const char* from, const char* to), (from, to))
TRAP(int, unlink, (const char* path), (path))
TRAP(int, rmdir, (const char* path), (path))

extern "C" int __real_close(int file);
extern "C" int __wrap_close(int file) {
  // A file without a name is the context's shared memory, and no part of a save.
  struct stat status{};
  if (fstat(file, &status) == 0 && status.st_nlink == 0) return __real_close(file);
  return meshard::test::unless_trapped("close", [&] { return __real_close(file); });
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,bugprone-macro-parentheses)
