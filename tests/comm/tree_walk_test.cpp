#include "comm/descriptors/tree_walk.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <deque>
#include <map>

namespace meshard::test {
namespace {

using detail::TreeStep;

std::string tree_of(int first, int count) {
  std::vector<std::string> level;
  for (int node = first; node < first + count; ++node) level.push_back(std::to_string(node));
  while (level.size() > 1) {
    std::vector<std::string> above;
    for (std::size_t left = 0; left < level.size(); left += 2) {
      above.push_back(left + 1 < level.size() ? "(" + level[left] + " " + level[left + 1] + ")"
                                              : level[left]);
    }
    level = above;
  }
  return level[0];
}

/// All nodes walk in lock step, with brackets for additions.
class Walkers {
 public:
  explicit Walkers(int nodes) : done_(nodes), sent_(nodes) {
    for (int node = 0; node < nodes; ++node) {
      steps_.push_back(detail::tree_walk(node, nodes));
      held.push_back(std::to_string(node));
    }
  }

  /// Says whether any node had a step left.
  bool tick() {
    bool any = false;
    for (std::size_t node = 0; node < held.size(); ++node) {
      if (done_[node] == steps_[node].size()) continue;
      any = true;
      const TreeStep& step = steps_[node][done_[node]];
      if (step.sends && !sent_[node]) mail_[{node, step.peer}].push_back(held[node]);
      sent_[node] = true;
    }
    for (std::size_t node = 0; node < held.size(); ++node) {
      if (done_[node] < steps_[node].size()) receive(node);
    }
    return any;
  }

  std::vector<std::string> held;

 private:
  void receive(std::size_t node) {
    using enum TreeStep::Arrival;
    const TreeStep& step = steps_[node][done_[node]];
    if (step.arrival != none) {
      std::deque<std::string>& box = mail_[{step.peer, node}];
      if (box.empty()) return;
      if (step.arrival == left) held[node] = "(" + box[0] + " " + held[node] + ")";
      if (step.arrival == right) held[node] = "(" + held[node] + " " + box[0] + ")";
      if (step.arrival == whole) held[node] = box[0];
      box.pop_front();
    }
    ++done_[node];
    sent_[node] = false;
  }

  std::vector<std::vector<TreeStep>> steps_;
  std::vector<std::size_t> done_;
  std::vector<bool> sent_;
  std::map<std::pair<std::size_t, std::size_t>, std::deque<std::string>> mail_;
};

TEST(TreeWalk, GivesAllNodesTheOneTreeInLogarithmicSteps) {
  std::vector<unsigned> counts = {127, 128, 129, 1000, 1025};
  for (unsigned nodes = 1; nodes <= 70; ++nodes) counts.push_back(nodes);
  for (const unsigned nodes : counts) {
    Walkers walkers(static_cast<int>(nodes));
    const int levels = static_cast<int>(std::bit_width(nodes - 1));
    int ticks = 0;
    while (ticks <= 2 * levels && walkers.tick()) ++ticks;
    EXPECT_LE(ticks, std::has_single_bit(nodes) ? levels : 2 * levels) << nodes << " nodes";
    EXPECT_EQ(walkers.held, std::vector(nodes, tree_of(0, static_cast<int>(nodes))));
  }
}

}  // namespace
}  // namespace meshard::test
