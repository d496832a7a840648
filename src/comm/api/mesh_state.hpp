#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/api/communicator.hpp"
#include "layout/mesh_shape.hpp"
#include "meshard/mesh.hpp"

namespace meshard::detail {

struct MeshGroups;

/// The state behind a Mesh handle. It does not change once the handle exists, so any thread may
/// read it.
struct MeshState {
  std::shared_ptr<Environment> environment;
  std::shared_ptr<MeshGroups> groups;  ///< Equal meshes and their sub-meshes share them.
  MeshShape shape;
  std::vector<int> ranks;
  std::optional<int> position;  ///< Nothing on a rank that is not in the mesh.

  /// Both refuse a rank that is not in the mesh.
  [[nodiscard]] int own_position() const;
  [[nodiscard]] std::vector<int> ranks_along(const std::vector<std::string>& axes) const;
};

/// Local. A mesh of one rank, in the context of `beside`.
Mesh mesh_of_one(const Mesh& beside, int rank);

/// This rank's group along the axes, in their order, which lives as long as the mesh. Without axes,
/// the rank is alone in it. The first request for several axes is collective over the group.
Communicator& group_along(const Mesh& mesh, const std::vector<std::string>& axes);

/// Collective over the ranks that are in either mesh. Returns a group of those ranks, and null on
/// all other ranks.
std::shared_ptr<Communicator> union_group(const Mesh& first, const Mesh& second);

}  // namespace meshard::detail
