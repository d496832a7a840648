#pragma once

#include "checkpoint/inventory.hpp"

namespace meshard::detail {

/// Collective. Afterwards, all ranks that hold an element of the inventory hold the same value, so
/// a save may take any of them. It compares checksums, moves no data, and throws if two differ.
/// With Replicas::take_first, it first removes the boxes of all but each mesh's first replica.
void settle_replicas(const Group& group, Inventory& inventory, Replicas replicas);

}  // namespace meshard::detail
