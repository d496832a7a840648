#pragma once

#include <string>
#include <vector>

#include "comm/api/group_state.hpp"
#include "meshard/mesh.hpp"

// The groups that tensors work on. A group costs communicators and memory for good, so these take
// the world where it will do. Each is collective over its group at the first request.

namespace meshard::detail {

/// Local. A mesh of one rank of the other's context.
Mesh mesh_of_one(const Mesh& beside, int rank);

/// This rank's group along the axes, in their order. Without any, it is alone in it.
GroupState& group_along(const Mesh& mesh, const std::vector<std::string>& axes);

/// A group of the ranks that are in either mesh. Null if this rank is in neither.
GroupState* union_group(const Mesh& first, const Mesh& second);

}  // namespace meshard::detail
