#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/deadline.hpp"

namespace meshard::detail {

/// How long a background thread sleeps between polls. It may share its core with compute, so it
/// does not spin. The sleep is a small fraction of the wait so far, so that the network does not go
/// idle between two messages.
inline Clock::duration nap_after(Clock::duration waited) {
  using namespace std::chrono_literals;
  return std::clamp<Clock::duration>(waited / 16, 50us, 2ms);
}

/// Paces a polling loop: it spins briefly, then yields, then sleeps. Each loop has its own Backoff.
class Backoff {
 public:
  /// Pass false where ranks share cores: spinning would only delay a peer that needs this core.
  explicit Backoff(bool may_spin) : max_spins_(may_spin ? kSpins : 0) {}

  /// Whether the wait is long enough to also check for aborts and hang probes. The first few yields
  /// skip those checks: MPI may itself yield in each call, and a rank that shares its core would
  /// then poll its own work only on every other time slice.
  [[nodiscard]] bool may_do_other_work() const { return polls_ == max_spins_ + kPlainYields; }

  void pause() {
    if (polls_ < max_spins_) {
      ++polls_;
      relax();
      return;
    }
    const Clock::time_point now = Clock::now();
    if (polls_ == max_spins_) since_ = now;
    polls_ = std::min(polls_ + 1, max_spins_ + kPlainYields);
    // Sleeping for a fraction of the time waited so far bounds the latency that the sleep adds.
    const Clock::duration waited = now - since_;
    if (waited < (max_spins_ > 0 ? kYieldOnOwnCore : kYieldOnSharedCore)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, kLongestNap));
    }
  }

  void reset() { polls_ = 0; }

 private:
  static constexpr int kSpins = 256;
  static constexpr int kPlainYields = 8;
  // MPI moves a long message only while it is polled, and waking a core takes up to 0.3 ms.
  static constexpr std::chrono::milliseconds kYieldOnOwnCore{50};
  static constexpr std::chrono::milliseconds kYieldOnSharedCore{2};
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
