#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <utility>

namespace meshard::detail {

/// The unused stretches of some memory. Stretches that touch are merged. Any thread may use it.
class FreeList {
 public:
  /// From the shortest stretch that is long enough. Null if there is none.
  std::byte* take(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto best = stretches_.end();
    for (auto stretch = stretches_.begin(); stretch != stretches_.end(); ++stretch) {
      if (stretch->second < bytes) continue;
      if (best == stretches_.end() || stretch->second < best->second) best = stretch;
    }
    if (best == stretches_.end()) return nullptr;
    const auto [begin, length] = *best;
    stretches_.erase(best);
    if (length > bytes) stretches_.emplace(begin + bytes, length - bytes);
    return begin;
  }

  void give(std::byte* begin, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (const auto after = stretches_.find(begin + bytes); after != stretches_.end()) {
      bytes += after->second;
      stretches_.erase(after);
    }
    if (auto before = stretches_.lower_bound(begin); before != stretches_.begin()) {
      --before;
      if (before->first + before->second == begin) {
        before->second += bytes;
        return;
      }
    }
    stretches_.emplace(begin, bytes);
  }

  /// Takes all stretches if they add up to `bytes`, and otherwise none.
  std::map<std::byte*, std::size_t> take_all_if(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    std::size_t all = 0;
    for (const auto& [begin, length] : stretches_) all += length;
    if (all < bytes) return {};
    return std::exchange(stretches_, {});
  }

 private:
  std::mutex mutex_;
  std::map<std::byte*, std::size_t> stretches_;
};

}  // namespace meshard::detail
