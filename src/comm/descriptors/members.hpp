#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "comm/descriptors/call.hpp"
#include "comm/descriptors/topology.hpp"

namespace meshard::detail {

/// The ranks of a group, and their nodes. A "member" is a rank in the group's own numbering. It
/// never changes once it is made, so any thread may read it.
struct Members {
  Members(std::string group_name, std::vector<int> context_ranks, const Topology& topology);

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  /// The members on this rank's node, including this rank, in ascending order.
  [[nodiscard]] const std::vector<int>& local_members() const { return nodes[node_of[self]]; }

  [[nodiscard]] std::size_t most_on_a_node() const {
    return std::ranges::max_element(nodes, {}, &std::vector<int>::size)->size();
  }

  /// The context rank of the member at this index of local_members().
  [[nodiscard]] int rank_of_local(int index) const { return ranks[local_members()[index]]; }

  /// The index in local_members() of a member on this node.
  [[nodiscard]] int index_on_node(int member) const {
    return static_cast<int>(std::ranges::lower_bound(local_members(), member) -
                            local_members().begin());
  }

  /// The members on this node in each NUMA domain, by their indices in local_members().
  [[nodiscard]] std::vector<std::vector<int>> domains() const;

  /// The same group, if each member were alone on a node.
  [[nodiscard]] Members one_to_a_node() const;

  /// The group as errors name it: `group "dp" (3 ranks)`.
  [[nodiscard]] const std::string& describe() const { return label; }

  /// The start of every error about a call: who, what, on which group and stream, and from where.
  [[nodiscard]] std::string describe(const Call& call, const CallSite& site) const;

  std::string name;
  std::string label;
  std::string self_label;               ///< This rank, as errors name it.
  std::vector<int> ranks;               ///< By member: its context rank.
  int self = 0;                         ///< This rank's member number.
  std::vector<std::vector<int>> nodes;  ///< Each node's members; both in ascending order.
  std::vector<int> node_of;             ///< By member: an index into `nodes`.
  std::vector<int> local_ranks;  ///< For each of local_members(): its local rank on the node.
  std::vector<Place> places;     ///< For each of local_members().
  int local_index = 0;           ///< This rank's index in local_members().
};

}  // namespace meshard::detail
