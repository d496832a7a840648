#pragma once

#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// Collective over all ranks of a context.
Topology discover_topology(Bootstrap& everyone, const std::vector<int>& pretend_nodes);

}  // namespace meshard::detail
