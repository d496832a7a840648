#pragma once

#include <array>
#include <atomic>

#include "core/deadline.hpp"
#include "meshard/counters.hpp"
#include "meshard/device.hpp"

namespace meshard::detail {

/// A group's counts of calls, bytes and time spent waiting. Each counter has one writer at a time,
/// and any thread may read it. All accesses are relaxed, except those to the count of kept waits,
/// which publishes the waits.
class GroupCounters {
 public:
  static constexpr std::uint64_t kWaitsKept = 1024;

  /// For a GPU's call that no events have timed. The ring then holds kUnknownWait.
  static constexpr Clock::duration kNotTimed{-1};
  static constexpr std::uint32_t kUnknownWait = UINT32_MAX;

  void count_calls(std::uint64_t calls, std::uint64_t bytes) {
    grow(calls_, calls);
    grow(bytes_, bytes);
  }

  /// With `keep`, the wait is also stored in a ring for find_lateness. All ranks must pass the same
  /// `keep` for a call, so that the call has the same index on all of them.
  void count_wait(Device device, Clock::duration waited, bool keep) {
    Waits& waits = waits_[static_cast<std::size_t>(device)];
    const bool is_known = waited != kNotTimed;
    const auto nanoseconds = static_cast<std::uint64_t>(waited / std::chrono::nanoseconds(1));
    if (is_known) grow(waits.nanoseconds, nanoseconds);
    if (!keep) return;
    const std::uint64_t index = waits.kept.load(std::memory_order_relaxed);
    const auto microseconds =
        static_cast<std::uint32_t>(std::min<std::uint64_t>(nanoseconds / 1000, kUnknownWait - 1));
    waits.microseconds[index % kWaitsKept].store(is_known ? microseconds : kUnknownWait,
                                                 std::memory_order_relaxed);
    waits.kept.store(index + 1, std::memory_order_release);
  }

  /// The application has asked for the waits, so they are worth timing.
  void mark_read() { were_read_.store(true, std::memory_order_relaxed); }
  [[nodiscard]] bool were_read() const { return were_read_.load(std::memory_order_relaxed); }

  [[nodiscard]] Counters counters() const {
    return {.calls = calls_.load(std::memory_order_relaxed),
            .bytes = bytes_.load(std::memory_order_relaxed),
            .time_waited =
                std::chrono::nanoseconds(waits_[0].nanoseconds.load(std::memory_order_relaxed) +
                                         waits_[1].nanoseconds.load(std::memory_order_relaxed))};
  }

  [[nodiscard]] std::uint64_t waits_kept(Device device) const {
    // Acquire pairs with count_wait, so that the waits below this index can be read.
    return waits_[static_cast<std::size_t>(device)].kept.load(std::memory_order_acquire);
  }

  [[nodiscard]] std::uint32_t microseconds_waited(Device device, std::uint64_t index) const {
    return waits_[static_cast<std::size_t>(device)].microseconds[index % kWaitsKept].load(
        std::memory_order_relaxed);
  }

 private:
  using Counter = std::atomic<std::uint64_t>;

  struct Waits {
    Counter nanoseconds = 0;
    Counter kept = 0;
    std::array<std::atomic<std::uint32_t>, kWaitsKept> microseconds{};
  };

  /// A load and a store, because the locked instruction of fetch_add would slow down a short call.
  static void grow(Counter& counter, std::uint64_t by) {
    counter.store(counter.load(std::memory_order_relaxed) + by, std::memory_order_relaxed);
  }

  Counter calls_ = 0;
  Counter bytes_ = 0;
  std::array<Waits, 2> waits_;
  std::atomic<bool> were_read_ = false;
};

}  // namespace meshard::detail
