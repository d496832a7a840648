#pragma once

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/topology.hpp"

namespace meshard::detail {

/// Collective over the context. Says whether the network between the nodes is as quick as RDMA
/// is, by timing round trips between the first two nodes. With one node, MPI moves data through
/// memory, which counts as quick.
bool has_fast_network(const GroupChannel& channel, const WaitPolicy& waits, Bootstrap& everyone,
                      const Topology& topology);

}  // namespace meshard::detail
