#include "comm/algorithms/gpu/slice_leaders.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace meshard::detail {

SliceLeaders::SliceLeaders(const Members& members)
    : slices_led_by(members.local_members().size()), members_(members), place_(members.size()) {
  for (const std::vector<int>& node : members.nodes) {
    even = even && node.size() == members.nodes[0].size();
    for (const int member : node) {
      place_[member] = slices.size();
      slices.push_back(member);
    }
    // A member leads its own slice. The other nodes' slices are assigned round-robin.
    const std::size_t led = 1 + ceil_div(members.size() - node.size(), node.size());
    most_led = std::max(most_led, led);
    most_terms = std::max(most_terms, led * node.size());
  }
  for (const int slice : slices) {
    slices_led_by[members.index_on_node(leader(members.node_of[members.self], slice))].push_back(
        slice);
  }
}

int SliceLeaders::leader(int node, int slice) const {
  if (members_.node_of[slice] == node) return slice;
  const std::vector<int>& leaders = members_.nodes[node];
  return leaders[place_[slice] % leaders.size()];
}

}  // namespace meshard::detail
