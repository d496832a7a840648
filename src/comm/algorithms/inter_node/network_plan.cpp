#include "comm/algorithms/inter_node/network_plan.hpp"

#include <algorithm>

#include "comm/transports/shm/node_layout.hpp"

namespace meshard::detail {
namespace {

// In chunks, which have 64 KiB by default.
constexpr std::size_t kWorkspaceChunks = 16;     // A member's part of a shared window.
constexpr std::size_t kMostChunksOfANode = 512;  // Of private memory.

// With many nodes, a window grows beyond its members' workspaces, so that rows stay long.
constexpr std::size_t kMostWorkspacesForNodes = 16;
// With hundreds of nodes, a window grows up to this size, so that no row is shorter than
// NodeLayout::least_piece_bytes.
constexpr std::size_t kLargestWindow = std::size_t{256} << 20;

constexpr std::size_t kLeastFirstStep = 128;

// With larger chunks, some messages would have more bytes than an int can count.
constexpr std::size_t kLargestChunk = std::size_t{8} << 20;

}  // namespace

NetworkPlan::NetworkPlan(const Members& members, std::size_t chunk_bytes, bool has_fast_network)
    : messages(has_fast_network, std::min(chunk_bytes, kLargestChunk)),
      fewest_on_a_node(std::ranges::min(members.nodes, {}, &std::vector<int>::size).size()),
      most_on_a_node(std::ranges::max(members.nodes, {}, &std::vector<int>::size).size()),
      longest_row(messages.longest * fewest_on_a_node * (has_fast_network ? 1 : 2)) {
  chunk_bytes = std::min(chunk_bytes, kLargestChunk);
  const std::size_t nodes = members.nodes.size();
  const std::size_t workspace = kWorkspaceChunks * chunk_bytes;
  const std::size_t most_private = kMostChunksOfANode * chunk_bytes;
  const std::size_t rows = nodes * kRowsInAWindow;
  window_bytes = std::max(
      {most_on_a_node == 1
           ? std::min(rows * longest_row, most_private)
           : workspace * std::max(fewest_on_a_node, std::min(nodes, kMostWorkspacesForNodes)),
       std::min(rows * NodeLayout::least_piece_bytes(chunk_bytes), kLargestWindow),
       rows * kCacheLine});
  cell_bytes = std::min(
      messages.longest,
      std::max(round_down(most_private / most_on_a_node / (2 * kPairwiseMessages), kCacheLine),
               NodeLayout::least_piece_bytes(chunk_bytes)));
  // No more than select_algorithm would send along the tree, and no more than fits in a slot.
  const std::size_t most_selected =
      (chunk_bytes + (nodes / fewest_on_a_node * chunk_bytes / 4)) / 2;
  const std::size_t in_a_slot = window_bytes / most_on_a_node / NodeLayout::kSlots;
  first_step_bytes = std::max(
      members.size() == 2
          ? messages.longest_copied
          : std::min({most_selected, workspace, in_a_slot - std::min(in_a_slot, kCacheLine)}),
      kLeastFirstStep);
}

}  // namespace meshard::detail
