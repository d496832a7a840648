#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/deadline.hpp"

namespace meshard::detail {

/// Paces a polling loop: it spins briefly, then yields, then sleeps.
class Backoff {
 public:
  /// Spinning only delays a peer that needs this core, so crowded nodes do not spin.
  explicit Backoff(bool may_spin) : max_spins_(may_spin ? kSpins : 0) {}

  [[nodiscard]] bool spinning() const { return polls_ < max_spins_; }

  void pause() {
    if (spinning()) {
      ++polls_;
      relax();
      return;
    }
    const Clock::time_point now = Clock::now();
    if (polls_ == max_spins_) {
      ++polls_;
      since_ = now;
    }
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
