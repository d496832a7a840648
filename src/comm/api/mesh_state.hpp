#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/api/runtime.hpp"
#include "layout/mesh_shape.hpp"

namespace meshard::detail {

struct MeshState {
  std::shared_ptr<Runtime> runtime;
  /// Tells the groups of different meshes apart. A sub-mesh has its parent's, and so its groups.
  std::string identity;
  MeshShape shape;
  std::vector<int> ranks;
  std::optional<int> position;  ///< Nothing on a rank that is not in the mesh.

  /// Both refuse a rank that is not in the mesh.
  [[nodiscard]] int own_position() const;
  [[nodiscard]] std::vector<int> ranks_along(const std::vector<std::string>& axes) const;
};

}  // namespace meshard::detail
