#pragma once

#include <cstdint>
#include <map>
#include <optional>

namespace meshard::detail {

/// The free ranges of one arena. Adjacent ranges are merged. One thread at a time may use it.
class FreeList {
 public:
  /// Best fit: takes the bytes from the shortest range that is long enough, and returns their
  /// offset.
  std::optional<std::uint64_t> take(std::uint64_t bytes) {
    auto best = ranges_.end();
    for (auto range = ranges_.begin(); range != ranges_.end(); ++range) {
      if (range->second < bytes) continue;
      if (best == ranges_.end() || range->second < best->second) best = range;
    }
    if (best == ranges_.end()) return std::nullopt;
    const auto [offset, length] = *best;
    ranges_.erase(best);
    if (length > bytes) ranges_.emplace(offset + bytes, length - bytes);
    return offset;
  }

  void give(std::uint64_t offset, std::uint64_t bytes) {
    if (const auto after = ranges_.find(offset + bytes); after != ranges_.end()) {
      bytes += after->second;
      ranges_.erase(after);
    }
    if (auto before = ranges_.lower_bound(offset); before != ranges_.begin()) {
      --before;
      if (before->first + before->second == offset) {
        before->second += bytes;
        return;
      }
    }
    ranges_.emplace(offset, bytes);
  }

 private:
  std::map<std::uint64_t, std::uint64_t> ranges_;  ///< By offset: the length.
};

}  // namespace meshard::detail
