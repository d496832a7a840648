#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace meshard {

/// How tensors of a state relate to tensors in files that are laid out differently. A load applies
/// a mapping, and a save undoes it. All ranks must give the same list of mappings.
///
///     // Joins three stored tensors of each layer.
///     {.state = {"h.{i}.qkv"}, .stored = {"h.{i}.q", "h.{i}.k", "h.{i}.v"}, .sizes = {9, 3, 3}}
///     // Stacks the experts of each layer along a new first dimension.
///     {.state = {"h.{i}.experts.w"}, .stored = {"h.{i}.experts.{e}.w"}}
///
/// A placeholder such as {i} stands for any text without a dot. A placeholder that only one side
/// has counts the slices of the other side's stacked tensor, from 0. One side must be a single
/// tensor, and the tensors of the other side are its parts.
///
/// A tensor takes the first mapping that matches its name. An optimizer's state follows the mapping
/// of its parameter.
struct Mapping {
  /// Names in the state. With several, a load splits the stored tensor.
  std::vector<std::string> state{};

  /// Names in the files, after LoadOptions::rename. With several, a load joins them in this order.
  /// If it is empty, the files use the state's name.
  std::vector<std::string> stored{};

  /// The dimension of the state's tensor that is joined, split or padded. The first dimension of a
  /// stack is not counted. -1 is the last dimension.
  int dim = 0;

  /// The parts' sizes along `dim`, or any numbers in the same ratio, such as numbers of heads. If
  /// it is empty, a join has equal parts, and a split takes the sizes of the state's tensors.
  std::vector<std::int64_t> sizes{};

  /// Interleaves the parts: the single tensor is so many groups, each with an equal share of every
  /// part. With 2, the parts q and k lie as q0 k0 q1 k1, which suits two tensor-parallel ranks.
  std::int64_t groups = 1;

  /// Whether the files have the last two dimensions swapped. A vector stays as it is.
  bool transpose = false;

  /// The size along `dim` in the files, if the state's tensor is padded at its end. A load sets the
  /// padding to zero, and a save drops the padding.
  std::optional<std::int64_t> unpadded_size{};

  /// The only section that the mapping applies to. If it is empty, the mapping applies to all.
  std::string section{};

  /// Whether the mapping may match no tensor. Otherwise that is an error, which catches typos.
  bool is_optional = false;
};

}  // namespace meshard
