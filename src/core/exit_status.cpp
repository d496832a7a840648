#include "core/exit_status.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace meshard::detail {
namespace {

/// The process that must fail, or 0. The child of a fork inherits the handler, but is not that one.
std::atomic<pid_t> failing_process = 0;

// glibc lets a handler call exit: it goes on with the remaining handlers, and takes the new status.
// _Exit would lose what static objects and Fortran units have not yet written.
void replace_success(int status, void* /*argument*/) {
  if (status == EXIT_SUCCESS && failing_process.exchange(0) == getpid()) std::exit(EXIT_FAILURE);
}

}  // namespace

void fail_process_at_exit() noexcept {
  if (failing_process.exchange(getpid()) != getpid()) on_exit(replace_success, nullptr);
}

}  // namespace meshard::detail
