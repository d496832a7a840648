#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <memory>

namespace meshard::detail {

/// Memory that a context's groups borrow for the length of a call, so that there is as much of it
/// as calls have run at once, however many groups there are. Its pages are touched at first use.
/// Guarded by the engine's lock.
class ScratchPool {
 public:
  struct Area {
    std::unique_ptr<std::byte[]> memory;  // NOLINT(*-c-arrays): a vector would touch it.
    std::size_t bytes = 0;
    bool in_use = false;  ///< It stays so if the call is given up, since MPI may still write to it.
  };

  /// An idle block, which it makes or enlarges if there is none that is large enough.
  Area& find(std::size_t bytes) {
    auto area = std::ranges::find_if(
        areas_, [&](const Area& each) { return !each.in_use && each.bytes >= bytes; });
    if (area != areas_.end()) return *area;
    area = std::ranges::find(areas_, false, &Area::in_use);
    return enlarge(area != areas_.end() ? *area : areas_.emplace_back(), bytes);
  }

  /// So that this many calls can run at once without allocating.
  void reserve(std::size_t calls, std::size_t bytes) {
    if (areas_.size() < calls) areas_.resize(calls);
    for (Area& area : areas_) {
      if (!area.in_use && area.bytes < bytes) enlarge(area, bytes);
    }
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t all = 0;
    for (const Area& area : areas_) all += area.bytes;
    return all;
  }

 private:
  static Area& enlarge(Area& area, std::size_t bytes) {
    area = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};  // NOLINT(*-c-arrays)
    return area;
  }

  std::deque<Area> areas_;
};

}  // namespace meshard::detail
