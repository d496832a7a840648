#pragma once

#include <atomic>
#include <cstdint>

namespace meshard::detail {

/// Notices two threads inside an object that only one may use at a time. It stays in that state.
class SingleUser {
 public:
  /// Runs `body`, unless another thread is inside. Then both threads call `refuse`, which must
  /// throw: the second at once, and the first after its body, whose result cannot be trusted.
  template <class Body, class Refuse>
  void run(const Body& body, const Refuse& refuse) {
    // Acquire and release order the calls of threads that take turns without a lock of their own.
    if (State idle = State::idle;
        !state_.compare_exchange_strong(idle, State::busy, std::memory_order_acquire)) {
      state_.store(State::raced, std::memory_order_relaxed);
      refuse();
    }
    try {
      body();
    } catch (...) {
      leave();
      throw;
    }
    if (!leave()) refuse();
  }

  [[nodiscard]] bool has_raced() const {
    return state_.load(std::memory_order_relaxed) == State::raced;
  }

 private:
  enum class State : std::uint8_t { idle, busy, raced };

  bool leave() {
    State busy = State::busy;
    return state_.compare_exchange_strong(busy, State::idle, std::memory_order_release,
                                          std::memory_order_relaxed);
  }

  std::atomic<State> state_ = State::idle;
};

}  // namespace meshard::detail
