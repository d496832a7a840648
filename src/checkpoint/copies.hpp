#pragma once

#include "checkpoint/inventory.hpp"

namespace meshard::detail {

/// Collective. Where several meshes have a tensor of one name, refuses it unless the first two hold
/// the same values. Stages that each number their layers from 0 would otherwise lose all but one's.
void check_copies(const Group& group, const Inventory& inventory);

}  // namespace meshard::detail
