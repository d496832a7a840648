#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "core/deadline.hpp"

namespace meshard::detail {

/// Learns whether lending a large buffer, which for private memory is one copy by the kernel, or
/// staging it through the cache is faster for a kind of call.
/// That depends on the CPU, on where the ranks run and on the size, by a factor of two either way.
/// So it tries each twice for each class of sizes, keeps the faster, and now and then tries the
/// other again. It compares best times, which a late peer cannot improve.
class CopyChoice {
  struct Record {
    unsigned calls = 0;
    /// Seconds for a byte, staged and lent.
    std::array<double, 2> best = {std::numeric_limits<double>::max(),
                                  std::numeric_limits<double>::max()};
  };

 public:
  /// One call's choice. A default-made one stages, and teaches nothing.
  class Trial {
   public:
    Trial() = default;

    [[nodiscard]] bool lends() const { return lends_; }

    void finish() const {
      if (best_ != nullptr) finish(Clock::now() - start_);
    }
    void finish(Seconds taken) const {
      *best_ = std::min(*best_, taken.count() / static_cast<double>(bytes_));
    }

   private:
    friend class CopyChoice;

    double* best_ = nullptr;
    Clock::time_point start_;
    std::size_t bytes_ = 0;
    bool lends_ = false;
  };

  Trial start(std::size_t bytes) {
    Record& record = records_[std::bit_width(bytes) / 2];
    const unsigned call = record.calls++;
    Trial trial;
    trial.lends_ =
        call < 4 ? call % 2 == 1 : (record.best[1] < record.best[0]) != (call % kRetryEvery == 0);
    trial.best_ = &record.best[trial.lends_ ? 1 : 0];
    trial.start_ = Clock::now();
    trial.bytes_ = bytes;
    return trial;
  }

 private:
  static constexpr unsigned kRetryEvery = 64;

  std::array<Record, 33> records_;
};

}  // namespace meshard::detail
