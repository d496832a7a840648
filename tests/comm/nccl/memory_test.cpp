// What NCCL holds for a context's groups, by the simulator's charges.

#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

class GpuMemory : public testing::Test {
 protected:
  [[nodiscard]] std::size_t nccl_bytes() const {
    return sim::counts().nccl_bytes - before.nccl_bytes;
  }
  [[nodiscard]] int communicators() const {
    return sim::counts().live_communicators - before.live_communicators;
  }

  void expect_sum(const Group& group) const {
    const Array one(context, 1, 1);
    group.all_reduce(one, one);
    EXPECT_EQ(one.get()[0], group.size());
  }

  sim::Counts before = sim::counts();
  Context context{MPI_COMM_WORLD, on_tested_device()};
  Group world = context.world();
  int rank = context.rank();
  int size = context.size();
};

TEST_F(GpuMemory, OfFsdpOnEightRanksStaysUnderOneAndAHalfGigabytes) {
  NEEDS_RANKS(size == 8);
  Fsdp model(Mesh(context, {{"dp", kRest}}), {.precision = {DType::bf16}});
  const Unit unit = model.add_unit("u");
  const Param weight = unit.add("w", {4096});
  model.build();
  AdamW optimizer(model);
  const int connected_by_build = sim::counts().connections;
  unit.forward([](const Pass& /*pass*/) {});
  unit.backward(
      [&](const Pass& pass) { cast(pass.value(weight), pass.grad_to_overwrite(weight)); });
  model.finish_backward();
  EXPECT_EQ(model.clip_grad_norm(1).get(), 0);
  optimizer.step();
  expect_sum(world);
  EXPECT_EQ(sim::counts().connections, connected_by_build);

  // The rings, 8 channels for each of 7 peers, and two communicators.
  EXPECT_EQ(nccl_bytes(), (512 + (7 * 8 * 12) + (2 * 16)) * kMiB);
  // The tests' staging memory is small. The default is added, with the half of it that build()
  // borrows.
  const std::size_t staging = ContextOptions().gpu_staging_bytes * 3 / 2;
  EXPECT_LT(nccl_bytes() + sim::counts().allocated_bytes - before.allocated_bytes + staging,
            1'500'000'000U);
}

TEST_F(GpuMemory, GroupsOfEqualRanksShareCommunicatorsThatConnectAtFirstUse) {
  NEEDS_RANKS(size > 1);
  const std::array groups = {Mesh(context, {{"dp", kRest}}).group("dp"), world.duplicate(),
                             world.split(0), context.make_group(world.ranks())};
  EXPECT_EQ(communicators(), 2);
  EXPECT_EQ(nccl_bytes(), 32 * kMiB);
  for (const Group& group : groups) expect_sum(group);
  EXPECT_EQ(nccl_bytes(), (32 + 512) * kMiB);
}

TEST_F(GpuMemory, AfterConnectAnEnqueuedCallConnectsNothing) {
  NEEDS_RANKS(size > 1);
  const Array<BFloat16> whole(context, std::size_t{64} * size);
  const Array<float> shard(context, 64);
  world.connect();
  const int connections = sim::counts().connections;
  const Group copy = world.duplicate();
  copy.reduce_scatter(whole, shard);
  copy.all_gather(shard, whole);
  copy.all_reduce(shard, shard);
  EXPECT_EQ(sim::counts().connections, connections);
}

TEST_F(GpuMemory, OfDroppedGroupsIsFreedOnceAllTheirRanksHaveDroppedThem) {
  NEEDS_RANKS(size >= 4);
  const auto rotated = [&](int by) { return world.split(0, (rank + by) % size); };
  const auto halves = [&](int by) { return world.split((rank + by) % size < 2 ? 0 : 1); };
  Group kept = rotated(1);
  if (rank != 0) kept = {};
  int most = 0;
  for (int turn = 0; turn < 3 * size; ++turn) {
    expect_sum(turn % 2 == 0 ? halves(turn / 2) : rotated(2 + (turn % (size - 2))));
    most = std::max(most, communicators());
  }
  // The world, the kept group, the present one, and those that one of the ranks still caches.
  EXPECT_LE(most, 2 * 7);
  EXPECT_EQ(sim::counts().aborts, before.aborts);
  // Had any rank freed it, making it again would hang.
  expect_sum(rotated(1));
}

TEST_F(GpuMemory, OfGroupsWhoseRanksNeverMeetAgainIsReportedAndFreedByAnEmptySplit) {
  NEEDS_RANKS(size == 6);
  testing::internal::CaptureStderr();
  for (int peer = 1; peer < size; ++peer) {
    if (rank != 0 && rank != peer) continue;
    std::ignore = context.make_group({0, peer});
    std::ignore = context.make_group({peer, 0});
  }
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_TRUE(rank != 0 || mentions(log, {"8 dropped groups still hold", "split(kNobody)"}));
  std::ignore = world.split(kNobody);
  // The world, and the last two.
  EXPECT_EQ(communicators(), rank == 0 || rank == size - 1 ? 2 * 3 : 2);
}

TEST_F(GpuMemory, ThatOnePartLacksFailsASplitOrAMeshOnAllRanks) {
  NEEDS_RANKS(size == 4);
  const std::array<std::function<void()>, 2> attempts = {
      [&] { std::ignore = world.split(rank % 2); }, [&] { Mesh(context, {{"a", 2}, {"b", 2}}); }};
  for (const std::function<void()>& attempt : attempts) {
    if (rank == 3) sim::inject("ncclMemAlloc", 1);
    EXPECT_TRUE(fails(ErrorCode::out_of_memory, {"cannot allocate"}, attempt));
  }
  expect_sum(Mesh(context, {{"a", 2}, {"b", 2}}).group("a"));
}

TEST_F(GpuMemory, GroupsThatShareCommunicatorsAndAreCalledInAnotherOrderAreAMismatch) {
  NEEDS_RANKS(size == 2);
  sim::configure({.mismatch = sim::Mismatch::wrong_data});
  const std::array groups = {world.duplicate(), world.duplicate()};
  const Array one(context, 1, 1);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"different groups of the same ranks", "one order"},
                    [&] { groups.at(rank).all_reduce(one, one); }));
}

}  // namespace
}  // namespace meshard::test
