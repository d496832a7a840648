#pragma once

#include "fsdp/model_spec.hpp"

namespace meshard::detail {

/// What each axis of the mesh does, for a whole model and for its parts. The lists that it gives
/// leave out axes of size 1, apart from `tensor_axes`.
class Roles {
 public:
  /// Refuses an axis without a role, or with two that exclude each other.
  explicit Roles(const ModelSpec& spec);

  /// How many ranks work on different data.
  [[nodiscard]] int data_size() const { return size_of(data_); }

  [[nodiscard]] int size_of(const Axes& axes) const;

  [[nodiscard]] Axes shard_axes(int unit) const;

  /// Along these, the shards' gradients are terms of a sum.
  [[nodiscard]] Axes sum_axes(int param) const;

  /// How often the reduction over the shard axes adds the same gradient.
  [[nodiscard]] int repeats(int param) const;

  /// Along these, ranks keep the same piece.
  [[nodiscard]] Axes copy_axes(int param) const;

  /// Those of the mesh on which passes see the parameter.
  [[nodiscard]] Axes tensor_axes(int param) const;

 private:
  template <class Condition>
  [[nodiscard]] Axes axes_where(const Condition& condition) const;

  const ModelSpec& spec_;
  Axes shard_;
  Axes data_;
};

}  // namespace meshard::detail
