#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <vector>

#include "device/device.hpp"

namespace meshard::detail {

/// What a wait is for: the work that was put on a stream up to some time. By default, none.
struct AwaitedWork {
  cudaStream_t stream = nullptr;
  Clock::time_point until = Clock::time_point::min();
};

/// The checks of a GPU's streams. A wait runs only those of the work that it waited for, whatever
/// else has finished, so ranks that make the same calls get an error from the same call.
/// Any thread may use it.
class DeferredChecks {
 public:
  void add(cudaStream_t stream, std::shared_ptr<DeferredCheck> check) {
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_, [](const Entry& entry) {
      return entry.check.use_count() == 1 && entry.check->is_settled();
    });
    entries_.push_back({stream, std::move(check)});
  }

  void run(const AwaitedWork& awaited) {
    const std::lock_guard lock(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.stream == awaited.stream) entry.check->check(awaited.until);
    }
  }

  void run_all() {
    const std::lock_guard lock(mutex_);
    for (const Entry& entry : entries_) entry.check->check(Clock::now());
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    entries_.clear();
  }

 private:
  struct Entry {
    cudaStream_t stream;
    std::shared_ptr<DeferredCheck> check;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace meshard::detail
