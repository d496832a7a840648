#pragma once

#include <vector>

namespace meshard::detail {

/// One step of a participant in a tree reduction. The value that a participant holds always covers
/// a range of consecutive participants.
struct TreeStep {
  enum class Arrival {
    none,
    left,   ///< The value of the range just before this participant's range.
    right,  ///< The value of the range just after it.
    whole,  ///< The result for all participants.
  };

  int peer = 0;
  bool sends = false;
  Arrival arrival = Arrival::none;
};

/// The steps of participant `node` of `nodes` in an all-reduce that combines the values in a binary
/// tree, adjacent pairs first. It takes from log2(nodes) to twice as many steps. The participants
/// are a group's nodes in LeaderExchange, and its members in Bootstrap.
///
/// The participants form blocks. Each block reduces to its first participant, those exchange by
/// recursive doubling, and each passes the result back down its block. Of 6 participants, the
/// blocks are 0-3 and 4-5: 0 and 4 exchange.
inline std::vector<TreeStep> tree_walk(int node, int nodes) {
  using enum TreeStep::Arrival;
  // The smallest block size for which the number of blocks is a power of two.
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
