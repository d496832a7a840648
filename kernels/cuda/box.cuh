#pragma once

#include "kernels/box_copy.hpp"
#include "kernels/cuda/divider.cuh"
#include "kernels/cuda/packs.cuh"

namespace meshard::kernels::cuda {

/// A BoxCopy that finds an element without a division.
struct Box {
  struct Dimension {
    Divider inner;  ///< By the extent of the next faster dimension, or by the length of a row.
    BoxCopy::Offsets stride;
  };

  static Box of(const BoxCopy& copy, bool has_aligned_packs) {
    Box box{
        copy.start,       copy.begin, copy.begin + copy.count, {}, static_cast<unsigned>(copy.dims),
        has_aligned_packs};
    for (unsigned dim = 0; dim < box.dims; ++dim) {
      box.outer.at[dim] = {Divider::by(dim == 0 ? copy.row_length : copy.outer[dim - 1].extent),
                           {copy.outer[dim].input_stride, copy.outer[dim].output_stride}};
    }
    return box;
  }

  /// Turns the indices of elements into their offsets.
  template <std::size_t kCount>
  [[nodiscard]] __device__ Pack<BoxCopy::Offsets, kCount> locate(
      Pack<std::uint64_t, kCount> indices) const {
    Pack<BoxCopy::Offsets, kCount> places;
    for (std::size_t each = 0; each < kCount; ++each) {
      const std::uint64_t column =
          dims == 0 ? indices.at[each] : outer.at[0].inner.divide(indices.at[each]);
      places.at[each] = {start.input + column, start.output + column};
    }
    for (unsigned dim = 0; dim < dims; ++dim) {
      for (std::size_t each = 0; each < kCount; ++each) {
        const std::uint64_t index =
            dim + 1 == dims ? indices.at[each] : outer.at[dim + 1].inner.divide(indices.at[each]);
        places.at[each].input += index * outer.at[dim].stride.input;
        places.at[each].output += index * outer.at[dim].stride.output;
      }
    }
    return places;
  }

  BoxCopy::Offsets start;
  std::uint64_t begin;
  std::uint64_t end;
  Pack<Dimension, detail::kMostDimensions> outer;
  unsigned dims;
  /// Whether each pack lies in one row, and is aligned on both sides.
  bool has_aligned_packs;
};

}  // namespace meshard::kernels::cuda
