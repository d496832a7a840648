#pragma once

#include <vector>

#include "comm/members.hpp"
#include "comm/mpi/setup_channel.hpp"

namespace meshard::detail {

/// Collective over all ranks of a context.
Topology discover_topology(SetupChannel& everyone, const std::vector<int>& pretend_nodes);

}  // namespace meshard::detail
