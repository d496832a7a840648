#pragma once

#include <utility>

#include "core/deadline.hpp"

namespace meshard::detail {

/// Times the waits of one call, for its deadline and for the counters. A wait is timed only after a
/// few polls, because reading the clock would slow a short call down. One thread at a time may use
/// it.
class WaitTimer {
 public:
  explicit WaitTimer(int untimed_polls) : untimed_polls_(untimed_polls) {}

  /// Call it after a poll that found nothing. Says whether the present wait has passed the limit.
  [[nodiscard]] bool has_expired(Seconds limit) {
    if (polls_ <= untimed_polls_) ++polls_;
    deadline_.set_limit(limit);
    return polls_ > untimed_polls_ && deadline_.expired();
  }

  void end_wait() {
    if (polls_ > untimed_polls_) {
      static_cast<void>(deadline_.expired());
      total_ += std::chrono::duration_cast<Clock::duration>(deadline_.waited());
      deadline_.restart();
    }
    polls_ = 0;
  }

  [[nodiscard]] Seconds present_wait() const { return deadline_.waited(); }
  [[nodiscard]] Clock::duration take_total() { return std::exchange(total_, {}); }

 private:
  Deadline deadline_{Seconds{}};
  Clock::duration total_{};
  int untimed_polls_;
  int polls_ = 0;
};

}  // namespace meshard::detail
