#include "comm/diagnostics/comparison_tree.hpp"

#include <gtest/gtest.h>

namespace meshard::test {
namespace {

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
