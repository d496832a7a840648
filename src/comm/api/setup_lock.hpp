#pragma once

#include <mutex>

#include "core/fail.hpp"

namespace meshard::detail {

/// Held while a thread makes groups or shared memory, which all ranks must make in the same order.
/// A second thread gets a `misuse` error instead of waiting: the two threads could get the lock in
/// different orders on different ranks, and deadlock.
class SetupLock {
 public:
  explicit SetupLock(std::recursive_mutex& mutex) : lock_(mutex, std::try_to_lock) {
    if (!lock_) {
      fail(ErrorCode::misuse,
           "two threads are making meshes, groups, buffers or models in one context; make those "
           "from one thread at a time, in the same order on all ranks");
    }
  }

 private:
  std::unique_lock<std::recursive_mutex> lock_;
};

}  // namespace meshard::detail
