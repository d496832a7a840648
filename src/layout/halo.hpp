#pragma once

#include <map>
#include <string>
#include <vector>

#include "layout/distribution.hpp"
#include "meshard/ghosts.hpp"

// Which cells stand for which in a tensor with ghost cells.

namespace meshard::detail {

/// With an entry for each dimension in both lists. Refuses ghost cells that cannot be right.
Ghosts resolve_ghosts(const Ghosts& given, const Shape& shape);

/// For example, "ghost cells [1, 1], periodic [1, 0], with corners".
std::string describe_ghosts(const Ghosts& ghosts);

/// The shape of a part with its ghost cells. An empty part has none.
Shape with_ghosts(Shape part, const Ghosts& ghosts);

/// What a rank exchanges with one other, in an order on which the two agree. Offsets are indices of
/// the whole tensor, so those of ghost cells can lie outside it.
struct HaloBoxes {
  std::vector<Box> owned;   ///< This rank's elements that the other has as ghost cells.
  std::vector<Box> ghosts;  ///< This rank's ghost cells that stand for the other's elements.
};

/// By context rank, which may be this rank's own. `ghosts` is resolved. Its time grows with the
/// neighbors, and not with the mesh.
std::map<int, HaloBoxes> halo_of(const Distribution& distribution, const Ghosts& ghosts, int rank);

}  // namespace meshard::detail
