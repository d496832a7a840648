#pragma once

#include <span>
#include <string>

#include "checkpoint/mappings/tiling.hpp"

// What to tell a user whose files have other shapes than the state needs.

namespace meshard::detail {

/// For a mapped tensor. `found` has the shapes of all its stored tensors, in the tiling's order.
std::string advise_on_mapping(const PartTiling& tiling, std::span<const Shape> found);

/// For a tensor without a mapping. Empty if no mapping would make it fit.
std::string advise_on_shape(const Shape& needed, const Shape& found);

}  // namespace meshard::detail
