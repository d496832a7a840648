#pragma once

#include <vector>

#include "meshard/state_dict.hpp"

namespace meshard::detail {

/// How parts make up a single tensor, and so where each element of the state lies in the files.
/// A mapping copies nothing: it describes the state's memory as strided boxes of stored tensors.
///
/// Parts are numbered slice after slice. Shapes and `dim` are in the state's order of dimensions,
/// unless their name says "stored".
struct PartTiling {
  /// A box of one of the stored tensors, in the state's memory.
  struct Tile {
    std::size_t stored = 0;
    StateEntry entry;
  };

  /// The shape of all stored tensors that are this part of a slice, or of the single one.
  [[nodiscard]] Shape stored_shape(std::size_t stored) const;

  /// Cuts what this rank holds of a tensor of the state. `number` is that tensor's number among the
  /// parts of a split, and else 0.
  [[nodiscard]] std::vector<Tile> cut(const StateEntry& entry, std::size_t number) const;

  /// What this rank holds of the tensor's padding.
  [[nodiscard]] std::vector<StateEntry> padding_of(const StateEntry& entry) const;

  bool splits = false;  ///< The parts are in the state.
  bool is_stacked = false;
  /// One number, such as an optimizer's count of steps, which all parts have a copy of.
  bool is_shared_scalar = false;
  bool transposes = false;  ///< Only if a slice has two dimensions or more.
  std::int64_t slices = 1;
  Shape slice{};  ///< Of the single tensor, with its padding, but without a stack's dimension.
  std::size_t dim = 0;
  std::vector<std::int64_t> sizes{};  ///< Of a slice's parts, along `dim`.
  std::int64_t groups = 1;
};

/// With its last two sizes swapped, if it has two.
Shape transposed_shape(Shape shape);

}  // namespace meshard::detail
