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
/// is that number modulo the number of ranges. So a range is reused as late as possible: with 2,047
/// ranges, serial number 5 has the same tags as 2,052.
class TagRanges {
 public:
  static constexpr int kTagsPerRange = 16;

  /// `highest_tag` is MPI's limit. Serial number 0 is the context's own, and has the first range.
  explicit TagRanges(int highest_tag)
      : ranges_(((static_cast<std::uint64_t>(highest_tag) + 1) / kTagsPerRange) - 1) {}

  /// The number of groups that a rank can be in at once.
  [[nodiscard]] std::uint64_t capacity() const { return ranges_; }

  [[nodiscard]] int first_tag(std::uint64_t serial) const {
    return serial == 0 ? 0 : static_cast<int>(1 + (serial % ranges_)) * kTagsPerRange;
  }

  /// How many times the serial numbers have wrapped around the ranges before this one.
  [[nodiscard]] std::uint64_t cycle(std::uint64_t serial) const { return serial / ranges_; }

  /// The lowest serial number that is at least `lowest`, is above all that this rank has used, and
  /// has a free range. Empty if all ranges are taken.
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
