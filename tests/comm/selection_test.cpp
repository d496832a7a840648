#include "comm/algorithms/selection.hpp"

#include <gtest/gtest.h>

#include "scale/calls.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

using detail::GroupShape;

constexpr std::size_t kKiB = 1024;

GroupShape shape_of(int nodes, int on_a_node) {
  return {.ranks = nodes * on_a_node,
          .nodes = nodes,
          .most_on_a_node = on_a_node,
          .fewest_on_a_node = on_a_node,
          .chunk_bytes = 64 * kKiB,
          .step_bytes = 64 * kKiB};
}

std::string_view choice(const GroupShape& shape, Collective collective, std::size_t slice_bytes) {
  std::vector<int> buffer(shape.ranks * slice_bytes / sizeof(int));
  detail::Call call =
      call_on(collective, 0, shape.ranks, slice_bytes / sizeof(int), buffer, buffer);
  call.sign(0, shape.ranks, {});
  return name_of(select_algorithm(call, shape));
}

TEST(Selection, FollowsTheSizeAndTheGroup) {
  using enum Collective;
  EXPECT_EQ(choice(shape_of(1, 2), all_reduce, 8), "node_eager");
  EXPECT_EQ(choice(shape_of(1, 2), all_reduce, 64 * kKiB), "node_eager");
  EXPECT_EQ(choice(shape_of(1, 3), all_reduce, 8 * kKiB), "node_reduce_scatter_gather");
  EXPECT_EQ(choice(shape_of(1, 4), all_gather, 32 * kKiB), "node_eager");
  EXPECT_EQ(choice(shape_of(1, 2), all_reduce, 1024 * kKiB), "node_reduce_scatter_gather");
  EXPECT_EQ(choice(shape_of(1, 16), all_reduce, 1024 * kKiB), "node_chain");
  EXPECT_EQ(choice(shape_of(1, 2), reduce, 64 * kKiB), "node_reduce_whole");
  EXPECT_EQ(choice(shape_of(1, 4), reduce_scatter, 64 * kKiB), "node_reduce_slices");
  EXPECT_EQ(choice(shape_of(1, 4), all_gather, 64 * kKiB), "node_gather");
  EXPECT_EQ(choice(shape_of(1, 4), all_to_all, 64 * kKiB), "node_scatter");
  EXPECT_EQ(choice(shape_of(2, 1), all_reduce, 8), "pair_exchange");
  EXPECT_EQ(choice(shape_of(16, 8), all_reduce, 8), "leader_tree");
  EXPECT_EQ(choice(shape_of(16, 8), all_reduce, 64 * kKiB), "pipeline");
  EXPECT_EQ(choice(shape_of(16, 8), all_to_all, 8), "bruck");
  EXPECT_EQ(choice(shape_of(16, 8), all_to_all, kKiB), "pairwise");
}

TEST(Selection, TakesAPreferredAlgorithmOnlyForCallsThatItCanRun) {
  GroupShape shape = shape_of(1, 2);
  shape.preferred = detail::parse_preferences("node_chain,bruck");
  EXPECT_EQ(choice(shape, Collective::all_reduce, 8), "node_chain");
  EXPECT_EQ(choice(shape, Collective::all_to_all, 8), "node_eager");
  EXPECT_TRUE(refused({"MESHARD_ALGORITHMS", "\"ring\"", "node_chain"},
                      [] { detail::parse_preferences("bruck,ring"); }));
}

TEST(Selection, OfAFlagTreeFollowsTheDomains) {
  EXPECT_FALSE(detail::selects_flag_tree(16, 1, {}));
  EXPECT_TRUE(detail::selects_flag_tree(16, 2, {}));
  EXPECT_TRUE(detail::selects_flag_tree(17, 1, {}));
  EXPECT_FALSE(detail::selects_flag_tree(128, 8, detail::parse_preferences("flat_flags")));
}

}  // namespace
}  // namespace meshard::test
