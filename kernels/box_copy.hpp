#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/arithmetic.hpp"
#include "kernels/on_both.hpp"

namespace meshard::kernels {

/// Where a box lies in an array, in elements.
struct Placing {
  std::int64_t start = 0;
  std::span<const std::int64_t> strides;
};

/// A box in two arrays, as rows that are contiguous in both, and the stretch of its elements that a
/// kernel works on.
struct BoxCopy {
  struct Dimension {
    std::uint64_t extent;
    std::uint64_t input_stride;
    std::uint64_t output_stride;
  };

  struct Offsets {
    std::uint64_t input;
    std::uint64_t output;
  };

  /// All of a box that is not empty, in the fewest dimensions.
  static BoxCopy of(std::span<const std::int64_t> shape, Placing input, Placing output);

  /// The same for the real and imaginary parts of complex numbers.
  [[nodiscard]] BoxCopy in_halves() const;

  /// The same for only one of those parts in each array: 0 for the real, and 1 for the imaginary.
  [[nodiscard]] BoxCopy of_halves(std::uint64_t in_input, std::uint64_t in_output) const;

  /// From the output to the input.
  [[nodiscard]] BoxCopy reversed() const;

  /// Copies a stretch of the input's elements to the start of a dense array instead.
  [[nodiscard]] BoxCopy packing(std::uint64_t first, std::uint64_t length) const;

  [[nodiscard]] MESHARD_ON_BOTH Offsets row_at(std::uint64_t row) const {
    Offsets place = start;
    for (std::uint64_t dim = 0; dim < dims; ++dim) {
      const std::uint64_t index = dim + 1 < dims ? row % outer[dim].extent : row;
      if (dim + 1 < dims) row /= outer[dim].extent;
      place.input += index * outer[dim].input_stride;
      place.output += index * outer[dim].output_stride;
    }
    return place;
  }

  /// Of the box's first element. They wrap where only a later stretch of it lies in the array.
  Offsets start{};
  std::uint64_t row_length = 1;
  std::uint64_t dims = 0;
  /// The fastest first.
  Dimension outer[detail::kMostDimensions]{};  // NOLINT(*-c-arrays): std::array is host code.
  std::uint64_t begin = 0;
  std::uint64_t count = 0;
};

/// Calls body(Offsets, rows, length) for bands that make up the stretch: rows of one length, which
/// lie the strides of the first outer dimension apart.
template <class Body>
[[gnu::always_inline]] inline void for_each_band(const BoxCopy& box, const Body& body) {
  const std::uint64_t end = box.begin + box.count;
  for (std::uint64_t index = box.begin; index < end;) {
    const std::uint64_t row = index / box.row_length;
    const std::uint64_t column = index % box.row_length;
    const std::uint64_t length = std::min(box.row_length - column, end - index);
    const std::uint64_t rows =
        length < box.row_length || box.dims == 0
            ? 1
            : std::min((end - index) / length, box.outer[0].extent - (row % box.outer[0].extent));
    const BoxCopy::Offsets place = box.row_at(row);
    body(BoxCopy::Offsets{place.input + column, place.output + column}, rows, length);
    index += rows * length;
    // Whole bands along the second outer dimension are found without a division.
    if (box.dims < 2 || rows != box.outer[0].extent) continue;
    BoxCopy::Offsets next = place;
    for (std::uint64_t left = box.outer[1].extent - 1 - (row / rows % box.outer[1].extent);
         left > 0 && end - index >= rows * length; --left, index += rows * length) {
      next = {next.input + box.outer[1].input_stride, next.output + box.outer[1].output_stride};
      body(next, rows, length);
    }
  }
}

/// Boxes that are copied in rounds, a step of each at a time.
struct BoxTable {
  /// The side on which a round's pieces lie one after the other, from element 0 on.
  enum class Packed : std::uint8_t { neither, input, output };

  struct Entry {
    BoxCopy all;
    std::uint64_t step = 0;

    [[nodiscard]] std::uint64_t count_in(std::size_t round) const {
      return std::min(step, all.count - std::min(all.count, round * step));
    }
  };

  /// Calls body(BoxCopy) for each of the round's pieces.
  template <class Body>
  void for_each_piece(std::size_t round, const Body& body) const {
    std::uint64_t before = 0;
    for (const Entry& entry : entries) {
      if (entry.count_in(round) == 0) continue;
      BoxCopy piece = entry.all;
      piece.begin += round * entry.step;
      piece.count = entry.count_in(round);
      if (packed == Packed::input) piece.start.input = before - piece.begin;
      if (packed == Packed::output) piece.start.output = before - piece.begin;
      before += piece.count;
      body(piece);
    }
  }

  std::vector<Entry> entries;
  Packed packed = Packed::neither;
};

}  // namespace meshard::kernels
