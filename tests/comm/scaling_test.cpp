// The plans for groups far larger than tests can start.

#include <gtest/gtest.h>

#include <bit>
#include <deque>
#include <map>
#include <random>

#include "comm/descriptors/tree_walk.hpp"
#include "comm/diagnostics/comparison_tree.hpp"
#include "comm/transports/shm/protocol_tuner.hpp"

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

using PerProtocol = std::array<int, 3>;

/// How many of 30 calls are staged, streamed and zero-copy, if each way takes so many seconds.
PerProtocol protocols_taken(detail::ProtocolTuner& tuner, std::size_t bytes, PerProtocol seconds,
                            bool may_zero_copy = true) {
  PerProtocol taken{};
  for (int call = 0; call < 30; ++call) {
    const detail::ProtocolTuner::Sample sample = tuner.start(bytes, may_zero_copy);
    const auto protocol = static_cast<std::size_t>(sample.protocol());
    ++taken[protocol];
    sample.finish(detail::Seconds(seconds[protocol]));
  }
  return taken;
}

TEST(ProtocolTuner, KeepsTheFastestWayForEachSize) {
  detail::ProtocolTuner tuner;
  EXPECT_EQ(protocols_taken(tuner, 1 << 20, {1, 2, 3}), (PerProtocol{26, 2, 2}));
  EXPECT_EQ(protocols_taken(tuner, 1 << 23, {3, 1, 2}), (PerProtocol{2, 26, 2}));
  EXPECT_EQ(protocols_taken(tuner, 1 << 26, {3, 2, 1}), (PerProtocol{2, 2, 26}));
  EXPECT_EQ(protocols_taken(tuner, 1 << 26, {3, 2, 1}, /*may_zero_copy=*/false),
            (PerProtocol{0, 30, 0}));
}

TEST(ProtocolTuner, LeavesAWayThatHasBecomeSlow) {
  detail::ProtocolTuner tuner;
  protocols_taken(tuner, 1 << 20, {1, 2, 3});
  EXPECT_EQ(protocols_taken(tuner, 1 << 20, {4, 2, 3}), (PerProtocol{3, 27, 0}));
}

TEST(ProtocolTuner, ReturnsToAWayThatHasBecomeFast) {
  detail::ProtocolTuner tuner;
  protocols_taken(tuner, 1 << 20, {4, 2, 3});
  for (int later = 0; later < 3; ++later) protocols_taken(tuner, 1 << 20, {1, 2, 3});
  EXPECT_EQ(protocols_taken(tuner, 1 << 20, {1, 2, 3}), (PerProtocol{29, 1, 0}));
}

/// How many members' signatures a message holds, and how many hops lie behind it.
struct Coverage {
  int members = 1;
  int hops = 0;

  void merge(const Coverage& other) {
    members += other.members;
    hops = std::max(hops, other.hops + 1);
  }
};

TEST(GpuComparisons, ReachEachMemberOnceInFewHopsAndMessages) {
  using detail::ComparisonTree;
  for (const auto& [size, most_hops] :
       {std::pair{2, 1}, {8, 1}, {9, 2}, {72, 3}, {73, 4}, {1000, 7}, {16384, 9}}) {
    SCOPED_TRACE(size);
    std::vector<ComparisonTree> trees;
    trees.reserve(size);
    for (int member = 0; member < size; ++member) trees.emplace_back(member, size, true);
    std::vector<Coverage> subtree(size);
    std::size_t messages = 0;
    for (int member = size - 1; member >= 0; --member) {
      for (const int child : trees[member].children) {
        EXPECT_EQ(trees[child].targets, std::vector{member});
        subtree[member].merge(subtree[child]);
      }
      const std::size_t sent = trees[member].children.size() + trees[member].targets.size();
      EXPECT_LE(sent, 15U);
      messages += sent;
    }
    EXPECT_LE(messages, (2U * size) + 40);
    std::vector<Coverage> result = subtree;
    for (int member = 0; member < size; ++member) {
      for (const int source : trees[member].sources) {
        if (trees[member].role == ComparisonTree::Role::top) {
          result[member].merge(subtree[source]);
        } else {
          result[member] = {result[source].members, result[source].hops + 1};
        }
      }
      ASSERT_EQ(result[member].members, size);
      ASSERT_LE(result[member].hops, most_hops);
    }
  }
}

TEST(GpuComparisons, WithoutAThreadNoMemberForwards) {
  for (const int size : {8, 9, 16384}) {
    for (int member = 0; member < size; ++member) {
      const detail::ComparisonTree tree(member, size, /*can_forward=*/false);
      ASSERT_TRUE(tree.children.empty());
      ASSERT_EQ(std::ranges::count(tree.sources, (member + size - 1) % size), 1);
      ASSERT_EQ(std::ranges::count(tree.targets, (member + 1) % size), 1);
    }
  }
}

}  // namespace
}  // namespace meshard::test
