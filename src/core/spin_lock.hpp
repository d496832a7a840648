#pragma once

#include <atomic>
#include <thread>

namespace meshard::detail {

/// A lock for short sections on the path of a call. Unlocking it is a plain store, where a mutex
/// needs an atomic exchange.
class SpinLock {
 public:
  [[nodiscard]] bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void lock() {
    while (!try_lock()) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace meshard::detail
