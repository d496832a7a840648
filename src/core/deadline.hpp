#pragma once

#include <algorithm>
#include <chrono>

namespace meshard::detail {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Bounds one wait. It counts only time in which someone was polling: a job that was suspended,
/// or work that nobody advanced while the caller computed, has not waited for a peer.
class Deadline {
 public:
  explicit Deadline(Seconds limit) : limit_(limit) {}

  /// Call after each poll that found nothing.
  [[nodiscard]] bool expired() {
    const Clock::time_point now = Clock::now();
    if (polled_) waited_ += std::min<Seconds>({now - last_poll_, kLongestGap, limit_ / 4});
    polled_ = true;
    last_poll_ = now;
    return waited_ > limit_;
  }

  void restart() {
    polled_ = false;
    waited_ = {};
  }

  void set_limit(Seconds limit) { limit_ = limit; }

  [[nodiscard]] Seconds limit() const { return limit_; }
  [[nodiscard]] Seconds waited() const { return waited_; }

 private:
  static constexpr Seconds kLongestGap{1.0};

  Seconds limit_;
  Seconds waited_{};
  Clock::time_point last_poll_;
  bool polled_ = false;
};

}  // namespace meshard::detail
