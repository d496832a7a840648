#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "comm/descriptors/call.hpp"

// The one place that chooses an algorithm for a call. MESHARD_LOG=debug shows each choice.

namespace meshard::detail {

enum class Algorithm : std::uint8_t {
  local_copy,      ///< A group of one rank.
  point_to_point,  ///< host/point_to_point.cpp, or ncclSend and ncclRecv.

  // Host memory on one node: intra_node/
  node_barrier,
  node_gather,                 ///< Each rank reads the slices of the others.
  node_scatter,                ///< Each rank reads its own part of the others' slices.
  node_reduce_whole,           ///< Each rank that needs the result adds up all of it.
  node_reduce_slices,          ///< Each rank adds up its own slice.
  node_reduce_scatter_gather,  ///< Each rank adds up a slice, and reads the others' sums.

  // Host memory across nodes: inter_node/
  leader_tree,          ///< The data travels with the signatures, between the node leaders.
  pipeline,             ///< Each rank owns a slice, which moves in overlapping steps.
  pairwise_all_to_all,  ///< A message for each rank of another node.

  // GPU memory: gpu/
  nccl_move,         ///< Any collective that does not reduce.
  nccl_sum,          ///< NCCL adds, in the input's dtype where that is safe.
  nccl_sum_widened,  ///< NCCL adds 16-bit floats after a cast to f32.
  ordered_sum,       ///< meshard's kernel adds, in the host's order.
  ordered_in_node,   ///< The same in each node. NCCL adds across nodes of equal size.
};

std::string_view name_of(Algorithm algorithm);

/// What the choice depends on, besides the call. It is equal on all ranks of a group.
struct GroupShape {
  int ranks = 1;
  int nodes = 1;
  /// The most data that fits in a message between the nodes' leaders.
  std::size_t leader_tree_bytes = 0;
};

/// Ranks whose signatures match get the same answer.
Algorithm select_algorithm(const Call& call, const GroupShape& group);

}  // namespace meshard::detail
