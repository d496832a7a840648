#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

namespace meshard::detail {

/// A pool of the lists in which enqueued calls keep the start indices of their uneven slices. It
/// allocates only when more such calls are pending than ever before. One thread at a time may use
/// it.
class StartsPool {
 public:
  using Starts = std::vector<std::size_t>;

  explicit StartsPool(std::size_t length) : length_(length) {}

  /// The list returns to the pool when the last copy of the pointer is destroyed, on any thread.
  std::shared_ptr<Starts> take() {
    // Calls end in their order, so if any list is free, the oldest is.
    if (ring_.empty() || ring_[oldest_].use_count() > 1) grow(1);
    // Pairs with the release of the last copy, after which no one reads the list.
    std::atomic_thread_fence(std::memory_order_acquire);
    std::shared_ptr taken = ring_[oldest_];
    oldest_ = (oldest_ + 1) % ring_.size();
    return taken;
  }

  void reserve(std::size_t calls) {
    if (calls > ring_.size()) grow(calls - ring_.size());
  }

 private:
  void grow(std::size_t by) {
    const auto first = ring_.insert(ring_.begin() + static_cast<std::ptrdiff_t>(oldest_), by, {});
    std::generate_n(first, by, [&] { return std::make_shared<Starts>(length_); });
  }

  std::size_t length_;
  std::vector<std::shared_ptr<Starts>> ring_;
  std::size_t oldest_ = 0;
};

}  // namespace meshard::detail
