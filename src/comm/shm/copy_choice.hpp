#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "core/deadline.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// Learns the fastest way for a kind of call to pass a large buffer to its neighbours.
/// That depends on the CPU, on where the ranks run and on the size, by a factor of two either way.
/// So it tries each twice for each class of sizes, keeps the fastest, and now and then tries the
/// others again. A way counts with the best of its last few times: one late peer does not spoil
/// that, and yet it follows ranks that are moved to other cores.
class CopyChoice {
 public:
  enum class Way : std::uint8_t {
    staged,
    /// Staged past the cache. Between cores that share none, writing to memory is faster than
    /// taking each line of a slot back from its last reader.
    streamed,
    lent,  ///< For private memory, that is one copy by the kernel.
  };

 private:
  struct Times {
    static constexpr float kNever = std::numeric_limits<float>::max();

    unsigned count = 0;
    std::array<float, 3> per_byte = {kNever, kNever, kNever};  ///< A ring, in seconds.

    [[nodiscard]] float best() const { return std::ranges::min(per_byte); }
  };

 public:
  /// One call's choice. A default-made one stages, and teaches nothing.
  class Trial {
   public:
    Trial() = default;

    [[nodiscard]] Way way() const { return way_; }

    /// How to write to slots.
    [[nodiscard]] kernels::host::Stores stores() const {
      return way_ == Way::streamed ? kernels::host::Stores::streaming
                                   : kernels::host::Stores::cached;
    }

    /// Around the wait for the peers' arrival, which says nothing about the way.
    void pause() {
      if (times_ != nullptr) taken_ += Clock::now() - start_;
    }
    void resume() {
      if (times_ != nullptr) start_ = Clock::now();
    }

    void finish() const {
      if (times_ != nullptr) finish(taken_ + (Clock::now() - start_));
    }
    void finish(Seconds taken) const {
      // It has to win clearly, since its readers and the node's memory pay a part of its cost.
      if (way_ == Way::streamed) taken *= 1.25;
      times_->per_byte[times_->count++ % times_->per_byte.size()] =
          static_cast<float>(taken.count() / static_cast<double>(bytes_));
    }

   private:
    friend class CopyChoice;

    Times* times_ = nullptr;
    Clock::time_point start_;
    Clock::duration taken_{};
    std::size_t bytes_ = 0;
    Way way_ = Way::staged;
  };

  Trial start(std::size_t bytes, bool may_lend) {
    Record& record = records_[std::bit_width(bytes) / 2];
    const std::size_t way = record.choose(may_lend ? 3 : 2);
    Trial trial;
    trial.way_ = static_cast<Way>(way);
    trial.times_ = &record.by_way[way];
    trial.bytes_ = bytes;
    trial.resume();
    return trial;
  }

 private:
  static constexpr unsigned kRetryEvery = 32;

  struct Record {
    unsigned calls = 0;
    std::array<Times, 3> by_way;

    /// Tries follow from the count of calls alone, so that all members make the same one at once.
    std::size_t choose(unsigned ways) {
      const unsigned call = calls++;
      if (call < 2 * ways) return call % ways;
      if (call % kRetryEvery == 0) return call / kRetryEvery % ways;
      return std::ranges::min_element(by_way.begin(), by_way.begin() + ways, {}, &Times::best) -
             by_way.begin();
    }
  };

  std::array<Record, 33> records_;
};

}  // namespace meshard::detail
