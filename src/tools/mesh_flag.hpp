#pragma once

#include <algorithm>

#include "core/fail.hpp"
#include "layout/mesh_shape.hpp"

namespace meshard::tools {

/// Without a job, no size can be inferred.
inline detail::MeshShape parse_sized_mesh(const std::string& text) {
  constexpr int kMostRanks = 1 << 20;
  const std::vector<Axis> axes = parse_axes(text);
  std::int64_t size = 1;
  for (const Axis& axis : axes) {
    if (axis.size == kRest)
      detail::refuse(R"(the axis "{0}" needs a size here, as in "{0}=4")", axis.name);
    size *= std::max(axis.size, 1);
    if (size > kMostRanks)
      detail::refuse("the mesh {} has too many ranks; the most is {}", text, kMostRanks);
  }
  return {axes, static_cast<int>(size)};
}

}  // namespace meshard::tools
