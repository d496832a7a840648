#include "fsdp/plan.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "fsdp/muon_plan.hpp"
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

/// Eight units of 65,536 elements on 16 ranks, with `per_node` of them on each node.
FsdpMemory memory_on_nodes(const FsdpOptions& options, Device device, int per_node = 4) {
  detail::Placement placement{.device = device};
  for (int rank = 0; rank < 16; ++rank) placement.nodes.push_back(rank / per_node);
  ModelSpec model({{{"dp", 16}}, 16}, 0, options, placement);
  for (int unit = 0; unit < 8; ++unit)
    model.add_param(model.add_unit(std::to_string(unit), {}), "w", {65536});
  return Plan(model).memory;
}

TEST(Plan, ANodeKeepsOneCopyOfWhatItsGathersCarried) {
  constexpr std::size_t kUnit = 65536;
  constexpr std::size_t kCodes = kUnit + (kUnit / 64);
  FsdpOptions options = {.precision = {DType::bf16}, .reshard_within_node = true};
  EXPECT_EQ(memory_on_nodes(options, Device::cuda).node_shards, 8 * kUnit * 2 / 4);
  EXPECT_EQ(memory_on_nodes(options, Device::cuda, 16).node_shards, 0U);
  // On the host, that copy is the gathered one.
  EXPECT_EQ(memory_on_nodes(options, Device::host).node_shards, 0U);
  EXPECT_EQ(memory_on_nodes(options, Device::host).gathered, 8 * kUnit * 2);
  options.precision.quantize = true;
  for (const Device device : {Device::host, Device::cuda}) {
    const FsdpMemory memory = memory_on_nodes(options, device);
    EXPECT_EQ(memory.node_shards, 8 * kCodes / 4);
    EXPECT_EQ(memory.staging, kCodes);
    EXPECT_EQ(memory.gathered, 2 * kUnit * 2);
  }
}

TEST(Plan, AnOffloadedModelKeepsOneShardAndOneGradientOnTheGpu) {
  const FsdpMemory plain = memory_on_nodes({}, Device::cuda);
  const FsdpMemory offloaded = memory_on_nodes({.offload = true}, Device::cuda);
  EXPECT_EQ(offloaded.offloaded, plain.shards + plain.shard_grads + plain.norms);
  EXPECT_EQ(offloaded.total(), plain.gathered + plain.pass_grads + (std::size_t{2} * 4096 * 4));
  EXPECT_EQ(memory_on_nodes({.offload = true}, Device::host), plain);
}

/// Llama 70B's matrices, for one position of a mesh with "rep" and "dp".
detail::MuonPlan muon_plan_on(int replicas, int shards, int position) {
  ModelSpec model({{{"rep", replicas}, {"dp", shards}}, replicas * shards}, position,
                  {.replicate = {"rep"}});
  std::vector<int> params;
  for (int layer = 0; layer < 80; ++layer) {
    const int unit = model.add_unit(std::to_string(layer), {});
    for (const std::int64_t rows : {8192, 1024, 1024, 8192, 28672, 28672, 28672})
      params.push_back(model.add_param(unit, std::to_string(params.size()), {rows, 8192}));
  }
  return {model, Plan(model), params};
}

TEST(MuonPlan, OwnersAreBalancedByCost) {
  for (const int ranks : {3, 8, 48}) {
    std::vector<double> costs(ranks);
    for (const detail::MuonPlan::Matrix& matrix : muon_plan_on(1, ranks, 0).matrices)
      costs[matrix.owner] += matrix.cost();
    EXPECT_LT(std::ranges::max(costs) * ranks / std::accumulate(costs.begin(), costs.end(), 0.0),
              1.05)
        << ranks;
  }
}

TEST(MuonPlan, ReplicasCostAnOwnerNoMemory) {
  const detail::MuonPlan plan = muon_plan_on(32, 512, 0);
  ASSERT_EQ(plan.owned.size(), 1U);
  EXPECT_EQ(plan.inbox_count, plan.owned[0].matrix.count());
  std::size_t sent_back = 0;
  for (const detail::MuonPlan::Peer& peer : plan.peers) sent_back += peer.in_inbox.count;
  EXPECT_EQ(sent_back, 32 * plan.inbox_count);
}

}  // namespace
}  // namespace meshard::test
