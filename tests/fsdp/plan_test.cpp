#include "fsdp/plan.hpp"

#include <gtest/gtest.h>

#include <random>

#include "support/errors.hpp"

namespace meshard::test {
namespace {

using detail::ModelSpec;
using detail::Plan;

ModelSpec on_ranks(int ranks, const FsdpOptions& options = {}) {
  return {{{{"dp", ranks}}, ranks}, 0, options};
}

/// A large table that the last unit also uses, and four equal layers between.
ModelSpec tied_model(const FsdpOptions& options, int ranks = 2) {
  ModelSpec model = on_ranks(ranks, options);
  const int table = model.add_param(model.add_unit("embed", {}), "table", {6400});
  for (const char* name : {"a", "b", "c", "d"})
    model.add_param(model.add_unit(name, {}), "w", {640});
  model.tie(model.add_unit("head", {}), table);
  return model;
}

TEST(Plan, PiecesCoverEachParameterOnceAndNeverOverlap) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 9);
    ModelSpec model = on_ranks(ranks);
    for (const char* name : {"a", "b", "c"}) {
      const int unit = model.add_unit(name, {});
      for (auto left = random() % 4; left > 0; --left) {
        model.add_param(unit, std::to_string(left), {static_cast<std::int64_t>(random() % 300)},
                        {.trainable = random() % 3 > 0});
      }
    }
    const Plan plan(model);
    std::vector<std::size_t> covered(plan.params.size());
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<std::size_t> ends(plan.buckets.size());
      for (int param = 0; param < std::ssize(plan.params); ++param) {
        const Plan::Piece piece = plan.piece(model, param, rank);
        const int bucket = plan.params[param].bucket;
        if (piece.count == 0) continue;
        ASSERT_EQ(piece.part_offset, covered[param]);
        ASSERT_GE(piece.shard_offset, ends[bucket]);
        ASSERT_EQ(piece.shard_offset * sizeof(BFloat16) % 64, 0U);
        covered[param] += piece.count;
        ends[bucket] = piece.shard_offset + piece.count;
        ASSERT_LE(ends[bucket], plan.buckets[bucket].shard_count);
      }
    }
    for (std::size_t param = 0; param < covered.size(); ++param) {
      ASSERT_EQ(covered[param], element_count(model.params()[param].shape));
    }
  }
}

TEST(Plan, ReshardedUnitsShareARingAndATiedOwnerHasItsOwnSlot) {
  const ModelSpec model = tied_model({.precision = {DType::bf16, DType::f32}, .prefetch = 2});
  const Plan plan(model);
  EXPECT_EQ(plan.memory.shards, (6400U + 2560) / 2 * 4);
  EXPECT_EQ(plan.memory.gathered, (6400U + 1920) * 2);
  EXPECT_EQ(plan.memory.pass_grads, (6400U + 1280) * 4);
  EXPECT_TRUE(mentions(plan.describe(model),
                       {"unit \"embed\": 3200 elements a rank of [dp]", "prefetch 2"}));
}

TEST(Plan, WithoutReshardingEachUnitHasASlotAndWithoutShardingNone) {
  EXPECT_EQ(Plan(tied_model({.reshard_after_forward = false})).memory.gathered, (6400U + 2560) * 4);
  EXPECT_EQ(Plan(tied_model({.prefetch = 1000})).memory.gathered, (6400U + 2560) * 4);
  EXPECT_EQ(Plan(tied_model({.replicate = {"dp"}})).memory.gathered, 0U);
}

TEST(Plan, ThePrefetchFollowsFromTheBudget) {
  const std::size_t least = Plan(tied_model({.prefetch = 0})).memory.total();
  EXPECT_EQ(Plan(tied_model({.memory_budget = least + 2559})).prefetch, 0);
  EXPECT_EQ(Plan(tied_model({.memory_budget = least + 5120})).prefetch, 2);
  EXPECT_EQ(Plan(tied_model({.prefetch = 1, .memory_budget = 2 * least})).prefetch, 1);
  EXPECT_TRUE(refused({"needs", std::to_string(least), "raise the budget", "unit \"embed\""},
                      [&] { Plan(tied_model({.memory_budget = least - 1})); }));
}

TEST(Plan, APolicyComesFromTheParameterThenItsUnitThenTheModel) {
  using enum DType;
  ModelSpec model = on_ranks(2, {.precision = {.param = bf16}});
  const int unit = model.add_unit("u", {.precision = {.reduce = bf16}});
  model.add_param(unit, "w", {64});
  model.add_param(unit, "norm", {64}, {.precision = {.param = f32}});
  model.add_param(unit, "base", {64}, {.precision = {.stored = bf16}, .trainable = false});
  EXPECT_EQ(model.params()[0].policy, (ResolvedPrecision{bf16, bf16, f32, bf16}));
  EXPECT_EQ(model.params()[1].policy, (ResolvedPrecision{f32, f32, f32, bf16}));
  const FsdpMemory memory = Plan(model).memory;
  EXPECT_EQ(memory.shards, 32U * (4 + 4 + 2));
  EXPECT_EQ(memory.shard_grads, 32U * (2 + 2));
  EXPECT_EQ(memory.pass_grads, 64U * (2 + 4));
  EXPECT_TRUE(refused({"\"u.x\"", "stored dtype is i8"},
                      [&] { model.add_param(unit, "x", {}, {.precision = {.stored = i8}}); }));
}

}  // namespace
}  // namespace meshard::test
