#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/deadline.hpp"

namespace meshard::detail {

/// For a background thread, which may share its core with compute, and so naps where a caller would
/// spin. A nap is a small share of the wait so far, or a link would run dry between two messages.
inline Clock::duration nap_after(Clock::duration waited) {
  using namespace std::chrono_literals;
  return std::clamp<Clock::duration>(waited / 16, 50us, 2ms);
}

/// Paces a polling loop: it spins briefly, then yields, then sleeps.
class Backoff {
 public:
  /// Spinning only delays a peer that needs this core, so crowded nodes do not spin.
  explicit Backoff(bool may_spin) : max_spins_(may_spin ? kSpins : 0) {}

  /// Whether the next pause may also do other business. Not the first few, since MPI may itself
  /// yield in each call, and a rank that shares its core would then miss every other turn.
  [[nodiscard]] bool has_time_to_spare() const { return polls_ == max_spins_ + kYieldsAlone; }

  void pause() {
    if (polls_ < max_spins_) {
      ++polls_;
      relax();
      return;
    }
    const Clock::time_point now = Clock::now();
    if (polls_ == max_spins_) since_ = now;
    polls_ = std::min(polls_ + 1, max_spins_ + kYieldsAlone);
    // A nap is a small share of the time waited so far, which bounds what it can add.
    const Clock::duration waited = now - since_;
    if (waited < kYieldFor) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, kLongestNap));
    }
  }

  void reset() { polls_ = 0; }

 private:
  static constexpr int kSpins = 256;
  static constexpr int kYieldsAlone = 8;
  static constexpr std::chrono::milliseconds kYieldFor{2};
  static constexpr std::chrono::milliseconds kLongestNap{1};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  int max_spins_;
  int polls_ = 0;
  Clock::time_point since_;
};

}  // namespace meshard::detail
