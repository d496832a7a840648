#include "comm/routes.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace meshard::detail {

Routes::Routes(const Members& members)
    : carried_by(members.neighbours().size()), members_(members), place_(members.size()) {
  for (const std::vector<int>& node : members.nodes) {
    even = even && node.size() == members.nodes[0].size();
    for (const int member : node) {
      place_[member] = slices.size();
      slices.push_back(member);
    }
    // Its own slice, and a share of the other nodes', which are dealt out in turn.
    const std::size_t share = 1 + ceil_div(members.size() - node.size(), node.size());
    most_carried = std::max(most_carried, share);
    most_terms = std::max(most_terms, share * node.size());
  }
  for (const int slice : slices) {
    carried_by[members.index_on_node(carrier(members.node_of[members.self], slice))].push_back(
        slice);
  }
}

int Routes::carrier(int node, int slice) const {
  if (members_.node_of[slice] == node) return slice;
  const std::vector<int>& carriers = members_.nodes[node];
  return carriers[place_[slice] % carriers.size()];
}

}  // namespace meshard::detail
