#pragma once

#include <atomic>

namespace meshard::detail {

/// Notices two threads inside an object that only one may use at a time. It stays in that state.
class SingleUser {
 public:
  /// Runs `body`, unless another thread is inside. Then both threads call `refuse`, which must
  /// throw: the second at once, and the first after its body, whose result cannot be trusted.
  template <class Body, class Refuse>
  void run(const Body& body, const Refuse& refuse) {
    // Acquire and release order the calls of threads that take turns without a lock of their own.
    if (has_raced() || is_busy_.exchange(true, std::memory_order_acquire)) {
      has_raced_.store(true, std::memory_order_relaxed);
      refuse();
    }
    try {
      body();
    } catch (...) {
      leave();
      throw;
    }
    leave();
    if (has_raced()) refuse();
  }

  [[nodiscard]] bool has_raced() const { return has_raced_.load(std::memory_order_relaxed); }

 private:
  // A plain store, since an atomic exchange would wait until the call's messages are visible.
  void leave() { is_busy_.store(false, std::memory_order_release); }

  std::atomic<bool> is_busy_ = false;
  std::atomic<bool> has_raced_ = false;
};

}  // namespace meshard::detail
