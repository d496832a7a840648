#pragma once

#include <vector>

namespace meshard::detail {

/// One step of a node's walk. What a node holds always stands for a run of neighbouring nodes.
struct TreeStep {
  enum class Arrival {
    none,
    left,   ///< The run just before this node's.
    right,  ///< The run just after it.
    whole,  ///< The result for all nodes.
  };

  int peer = 0;
  bool sends = false;
  Arrival arrival = Arrival::none;
};

/// How a node takes part in joining all nodes' values in a binary tree, adjacent pairs first, so
/// that each ends with the result. It takes from log2(nodes) to twice as many steps.
inline std::vector<TreeStep> tree_walk(int node, int nodes) {
  using enum TreeStep::Arrival;
  // Blocks of this many nodes are so many that each has a partner at every level above them.
  int block = 1;
  for (int blocks = nodes; (blocks & (blocks - 1)) != 0; blocks = (blocks + 1) / 2) block *= 2;

  std::vector<TreeStep> steps;
  int reach = 1;
  for (; reach < block && node % (2 * reach) == 0; reach *= 2) {
    if (node + reach < nodes) steps.push_back({node + reach, false, right});
  }
  if (reach < block) {
    steps.push_back({node - reach, true, none});
    steps.push_back({node - reach, false, whole});
  } else {
    for (int stride = block; stride < nodes; stride *= 2) {
      steps.push_back({node ^ stride, true, (node & stride) != 0 ? left : right});
    }
  }
  for (reach /= 2; reach > 0; reach /= 2) {
    if (node + reach < nodes) steps.push_back({node + reach, true, none});
  }
  return steps;
}

}  // namespace meshard::detail
