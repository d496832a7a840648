#pragma once

#include <cstdint>
#include <map>
#include <optional>

namespace meshard::detail {

/// The unused stretches of one arena, by their offsets. Stretches that touch are merged.
class FreeList {
 public:
  /// Takes the bytes from the shortest stretch that is long enough, if there is one.
  std::optional<std::uint64_t> take(std::uint64_t bytes) {
    auto best = stretches_.end();
    for (auto stretch = stretches_.begin(); stretch != stretches_.end(); ++stretch) {
      if (stretch->second < bytes) continue;
      if (best == stretches_.end() || stretch->second < best->second) best = stretch;
    }
    if (best == stretches_.end()) return std::nullopt;
    const auto [offset, length] = *best;
    stretches_.erase(best);
    if (length > bytes) stretches_.emplace(offset + bytes, length - bytes);
    return offset;
  }

  void give(std::uint64_t offset, std::uint64_t bytes) {
    if (const auto after = stretches_.find(offset + bytes); after != stretches_.end()) {
      bytes += after->second;
      stretches_.erase(after);
    }
    if (auto before = stretches_.lower_bound(offset); before != stretches_.begin()) {
      --before;
      if (before->first + before->second == offset) {
        before->second += bytes;
        return;
      }
    }
    stretches_.emplace(offset, bytes);
  }

 private:
  std::map<std::uint64_t, std::uint64_t> stretches_;
};

}  // namespace meshard::detail
