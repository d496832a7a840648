#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>

namespace meshard::detail {

/// Gives each of this rank's groups a range of MPI tags. Any thread may use it.
///
/// A group's members agree on a serial number that is higher than any they have used, and the range
/// follows from that number. So a range comes round again as late as it can.
class TagRanges {
 public:
  static constexpr int kTagsPerRange = 16;

  /// `highest_tag` is MPI's limit. Serial number 0 is the context's own, and has the first range.
  explicit TagRanges(int highest_tag)
      : ranges_((static_cast<std::uint64_t>(highest_tag) + 1) / kTagsPerRange - 1) {}

  /// The number of groups that a rank can be in at once.
  [[nodiscard]] std::uint64_t capacity() const { return ranges_; }

  [[nodiscard]] int first_tag(std::uint64_t serial) const {
    return serial == 0 ? 0 : static_cast<int>(1 + (serial % ranges_)) * kTagsPerRange;
  }

  /// How often the ranges have come round before this serial number.
  [[nodiscard]] std::uint64_t cycle(std::uint64_t serial) const { return serial / ranges_; }

  /// The lowest unused serial number from `lowest` on whose range is free, if any range is.
  [[nodiscard]] std::optional<std::uint64_t> first_free(std::uint64_t lowest) const {
    const std::lock_guard lock(mutex_);
    if (taken_.size() == ranges_) return std::nullopt;
    std::uint64_t serial = std::max(lowest, next_serial_);
    while (taken_.contains(serial % ranges_)) ++serial;
    return serial;
  }

  void take(std::uint64_t serial) {
    const std::lock_guard lock(mutex_);
    taken_.insert(serial % ranges_);
    next_serial_ = serial + 1;
  }

  void give_back(std::uint64_t serial) {
    const std::lock_guard lock(mutex_);
    taken_.erase(serial % ranges_);
  }

 private:
  std::uint64_t ranges_;
  mutable std::mutex mutex_;
  std::set<std::uint64_t> taken_;
  std::uint64_t next_serial_ = 1;
};

}  // namespace meshard::detail
