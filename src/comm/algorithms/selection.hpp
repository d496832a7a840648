#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "comm/descriptors/call.hpp"

// The one place that chooses an algorithm for a call. MESHARD_LOG=debug shows each choice, and
// MESHARD_ALGORITHMS overrides it.

namespace meshard::detail {

enum class Algorithm : std::uint8_t {
  local_copy,      ///< A group of one rank.
  point_to_point,  ///< host/point_to_point.cpp, or ncclSend and ncclRecv.
  composed,        ///< composer.cpp builds it from other collectives.

  // Host memory on one node: intra_node/
  node_eager,                  ///< One round. Each rank that needs a sum adds up all of it.
  node_gather,                 ///< Each rank reads the slices of the others.
  node_scatter,                ///< Each rank reads its own part of the others' slices.
  node_chain,                  ///< Each rank adds its input to the sums of the rank before.
  node_reduce_whole,           ///< The root adds up all of the result.
  node_reduce_slices,          ///< Each rank adds up its own slice.
  node_reduce_scatter_gather,  ///< Each rank adds up a slice, and reads the others' sums.
  node_scan,                   ///< Each rank adds up the inputs of the ranks before it.

  // Host memory across nodes: inter_node/
  pair_exchange,  ///< Two ranks swap one message, with the data behind the signature.
  leader_tree,    ///< The data travels with the signatures, between the node leaders.
  bruck,          ///< An all_to_all whose slices are forwarded together, in log2(ranks) steps.
  pairwise,       ///< Each slice goes straight to its one receiver.
  pipeline,       ///< Each node owns a share, which moves in overlapping steps.

  // How the ranks of a node learn that all have posted a round. A group keeps its choice.
  flat_flags,  ///< Each reads the flags of all others.
  flag_tree,   ///< transports/shm/flag_tree.hpp

  // GPU memory: gpu/
  nccl_move,         ///< Any collective that does not reduce.
  nccl_sum,          ///< NCCL adds, in the input's dtype where that is safe.
  nccl_sum_widened,  ///< NCCL adds 16-bit floats after a cast to f32.
  ordered_sum,       ///< meshard's kernel adds, in the host's order.
  ordered_in_node,   ///< The same in each node. NCCL adds across nodes of equal size.
};

std::string_view name_of(Algorithm algorithm);

/// By Algorithm: whether the user prefers it.
using Preferences = std::bitset<static_cast<std::size_t>(Algorithm::flag_tree) + 1>;

/// Reads ContextOptions::algorithms, and refuses a name that cannot be preferred.
Preferences parse_preferences(std::string_view names);

/// What the choice depends on, besides the call. It is equal on all ranks of a group.
struct GroupShape {
  int ranks = 1;
  /// On the host, each rank of a group without shared memory counts as a node.
  int nodes = 1;

  // The rest is for the host.
  int most_on_a_node = 1;
  int fewest_on_a_node = 1;
  /// False without shared memory, where only a rank that has all terms can add them in order.
  bool nodes_add = true;
  /// Whether the ranks outnumber the cores. Only a group on one node may ask.
  bool shares_cores = false;
  std::size_t chunk_bytes = 0;
  /// On one node: the most data that a rank stages in a round. Across nodes: the most that fits in
  /// a message of the first step.
  std::size_t step_bytes = 0;
  Preferences preferred{};
};

/// Ranks whose signatures match get the same answer.
Algorithm select_algorithm(const Call& call, const GroupShape& group);

/// Whether a node with so many members, in so many NUMA domains, uses a flag_tree.
bool selects_flag_tree(std::size_t members, std::size_t domains, const Preferences& preferred);

}  // namespace meshard::detail
