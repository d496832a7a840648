#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

namespace meshard::detail {

/// Lets ranks that share cores sleep until a flag in shared memory changes. Polling ranks would
/// take the cores from the few that have work. It only wakes them, and orders no other access. It
/// starts out zeroed. tests/models/doorbell.pml checks that no ring is missed.
struct Doorbell {
  /// Call this after changing the flag.
  void ring() {
    // With the fence in sleep_unless: either the sleeper sees the flag, or this sees the sleeper.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (std::atomic_ref(sleepers).load(std::memory_order_relaxed) == 0) return;
    // Release, so that a sleeper that reads the new count sees the flag.
    std::atomic_ref(rings).fetch_add(1, std::memory_order_release);
    syscall(SYS_futex, &rings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  /// Sleeps until the next ring, or for a few milliseconds, in which the rank answers no hang probe
  /// and advances no MPI message. `has_changed` reads the flag, and must not throw.
  template <class HasChanged>
  void sleep_unless(const HasChanged& has_changed) {
    constexpr timespec kLongestSleep{.tv_sec = 0, .tv_nsec = 10'000'000};
    std::atomic_ref(sleepers).fetch_add(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const std::uint32_t before = std::atomic_ref(rings).load(std::memory_order_acquire);
    if (!has_changed()) syscall(SYS_futex, &rings, FUTEX_WAIT, before, &kLongestSleep, nullptr, 0);
    std::atomic_ref(sleepers).fetch_sub(1, std::memory_order_relaxed);
  }

  std::uint32_t rings;
  std::uint32_t sleepers;
};

}  // namespace meshard::detail
