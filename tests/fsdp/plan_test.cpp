#include "fsdp/plan.hpp"

#include <gtest/gtest.h>

#include <random>

#include "support/errors.hpp"

namespace meshard::test {
namespace {

using detail::Blueprint;
using detail::Plan;

/// A large table that the last unit also uses, and four equal layers between.
Blueprint tied_model(const FsdpOptions& options) {
  Blueprint model(options);
  const int table = model.add_param(model.add_unit("embed", {}), "table", {6400});
  for (const char* name : {"a", "b", "c", "d"})
    model.add_param(model.add_unit(name, {}), "w", {640});
  model.tie(model.add_unit("head", {}), table);
  return model;
}

TEST(Plan, PiecesCoverEachParameterOnceAndNeverOverlap) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    Blueprint model({});
    for (const char* name : {"a", "b", "c"}) {
      const int unit = model.add_unit(name, {});
      for (auto left = random() % 4; left > 0; --left) {
        model.add_param(unit, std::to_string(left), {static_cast<std::int64_t>(random() % 300)});
      }
    }
    const Plan plan(model, 1 + static_cast<int>(random() % 9));
    std::vector<std::size_t> covered(plan.params.size());
    for (int rank = 0; rank < static_cast<int>(plan.ranks); ++rank) {
      std::size_t end = 0;
      for (int param = 0; param < std::ssize(plan.params); ++param) {
        const Plan::Piece piece = plan.piece(model, param, rank);
        if (piece.count == 0) continue;
        ASSERT_EQ(piece.param_offset, covered[param]);
        ASSERT_GE(piece.shard_offset, end);
        ASSERT_EQ(piece.shard_offset * sizeof(BFloat16) % 64, 0U);
        covered[param] += piece.count;
        end = piece.shard_offset + piece.count;
      }
      ASSERT_LE(end, plan.shard_count);
    }
    for (std::size_t param = 0; param < covered.size(); ++param) {
      ASSERT_EQ(covered[param], element_count(model.params()[param].shape));
    }
  }
}

TEST(Plan, ReshardedUnitsShareARingAndATiedOwnerHasItsOwnSlot) {
  const Blueprint model = tied_model({.precision = {DType::bf16, DType::f32}, .prefetch = 2});
  const Plan plan(model, 2);
  EXPECT_EQ(plan.gather_slots.counts, (std::vector<std::size_t>{640, 640, 640, 6400}));
  EXPECT_EQ(plan.grad_slots.counts, (std::vector<std::size_t>{640, 640, 6400}));
  EXPECT_EQ(plan.memory.shards, (6400U + 2560) / 2 * 4);
  EXPECT_EQ(plan.memory.gathered, (6400U + 1920) * 2);
  EXPECT_EQ(plan.memory.pass_grads, (6400U + 1280) * 4);
  EXPECT_TRUE(mentions(plan.describe(model),
                       {"unit \"embed\": 3200 elements a rank, gathered in slot 3", "ring of 3"}));
}

TEST(Plan, WithoutReshardingEachUnitHasASlot) {
  const Plan plan(tied_model({.reshard_after_forward = false}), 2);
  EXPECT_EQ(plan.gather_slots.counts, (std::vector<std::size_t>{6400, 640, 640, 640, 640}));
  EXPECT_EQ(Plan(tied_model({.prefetch = 1000}), 2).gather_slots.ring, 4);
}

}  // namespace
}  // namespace meshard::test
