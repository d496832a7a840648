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
  MeshShape(std::vector<Axis> axes, int positions);

  [[nodiscard]] const std::vector<Axis>& axes() const { return axes_; }
  [[nodiscard]] int size(std::string_view axis) const { return axes_[index_of(axis)].size; }
  [[nodiscard]] int coordinate(int position, std::string_view axis) const;

  /// The positions that differ from `position` only along `axes`, row-major in that order.
  [[nodiscard]] std::vector<int> slice(int position, const std::vector<std::string>& axes) const;

 private:
  [[nodiscard]] std::size_t index_of(std::string_view axis) const;
  [[nodiscard]] int stride(std::string_view axis) const;

  std::vector<Axis> axes_;
};

}  // namespace meshard::detail
