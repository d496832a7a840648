#pragma once

#include "kernels/cuda/packs.cuh"
#include "kernels/segment.hpp"

namespace meshard::kernels::cuda {

/// A table of segments, as a kernel's argument.
class Segments {
 public:
  explicit Segments(ConstView table)
      : table_(static_cast<const Segment*>(table.data())),
        size_(table.count() / kWordsPerSegment) {}

  /// for_each_pack for the elements inside segments. Calls body(Width, index, segment).
  template <class T, class Body>
  __device__ void for_each(Thread thread, const T* anchor, std::size_t count, Body body) const {
    Segment segment;
    // Large segments hold many of a thread's packs, so most need no search.
    const auto lies_in_one = [&](std::size_t index, std::size_t width) {
      if (!holds(segment, index, width)) segment = last_up_to(index);
      return holds(segment, index, width);
    };
    for_each_pack(thread, anchor, count, [&](auto width, std::size_t index) {
      constexpr std::size_t kWidth = decltype(width)::value;
      if (lies_in_one(index, kWidth)) {
        body(width, index, segment);
        return;
      }
      for (std::size_t single = index; single < index + kWidth; ++single) {
        if (lies_in_one(single, 1)) body(Width<1>{}, single, segment);
      }
    });
  }

 private:
  __device__ static bool holds(const Segment& segment, std::size_t index, std::size_t width) {
    return index >= segment.begin && index + width <= segment.begin + segment.count;
  }

  /// The last segment that begins at or before the index, or else an empty one.
  [[nodiscard]] __device__ Segment last_up_to(std::size_t index) const {
    std::size_t low = 0;
    for (std::size_t high = size_; low < high;) {
      const std::size_t middle = (low + high) / 2;
      if (load(&table_[middle].begin) <= index) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low == 0 ? Segment{} : load(&table_[low - 1]);
  }

  const Segment* table_;
  std::size_t size_;
};

}  // namespace meshard::kernels::cuda
