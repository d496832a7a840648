#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "meshard/axis.hpp"

namespace meshard::detail {

/// "dp=3,tp=2".
std::string describe_axes(const std::vector<Axis>& axes);

/// The arithmetic of a mesh. A position is a row-major index over its axes.
class MeshShape {
 public:
  /// Resolves kRest, and refuses axes that do not make `positions` positions.
  /// `listed` says whether those are the ranks of a list, and not the world.
  MeshShape(std::vector<Axis> axes, int positions, bool listed = false);

  [[nodiscard]] const std::vector<Axis>& axes() const { return axes_; }

  [[nodiscard]] int positions() const { return size(0) * stride(0); }

  /// Refuses an unknown axis.
  [[nodiscard]] int index_of(std::string_view axis) const;

  [[nodiscard]] int size(int axis) const { return axes_[axis].size; }
  [[nodiscard]] int size(std::string_view axis) const { return size(index_of(axis)); }

  /// What a step along the axis adds to a position.
  [[nodiscard]] int stride(int axis) const { return strides_[axis]; }

  [[nodiscard]] int coordinate(int position, int axis) const {
    return position / stride(axis) % size(axis);
  }
  [[nodiscard]] int coordinate(int position, std::string_view axis) const {
    return coordinate(position, index_of(axis));
  }

  /// The positions that differ from `position` only along `axes`, row-major in that order.
  [[nodiscard]] std::vector<int> slice(int position, const std::vector<std::string>& axes) const;

 private:
  std::vector<Axis> axes_;
  std::vector<int> strides_;
};

}  // namespace meshard::detail
