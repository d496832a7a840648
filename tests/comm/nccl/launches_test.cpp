// What a collective puts on the GPU, and in which order.

#include <set>

#include "comm/transports/nccl/api.hpp"
#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"
#include "support/variable.hpp"

namespace meshard::test {
namespace {

std::string names_of(const std::function<void()>& action) {
  std::string names;
  for (const sim::Launch& launch : sim::launches_of(action)) {
    names += (names.empty() ? "" : ", ") + launch.name;
  }
  return names;
}

class Launches : public testing::Test {
 protected:
  void SetUp() override { NEEDS_RANKS(size > 1); }

  /// Of an average over nodes with these labels.
  [[nodiscard]] std::string of_reduce_scatter(std::vector<int> nodes, DType from, DType to,
                                              SumOrder order) const {
    const Context context(MPI_COMM_WORLD, on_tested_device({.pretend_nodes = std::move(nodes)}));
    const Buffer input = context.allocate(std::size_t{100} * size, from);
    const Buffer output = context.allocate(100, to);
    return names_of(
        [&] { context.world().reduce_scatter(input, output, {.op = Op::avg, .order = order}); });
  }

  /// Whether a call of one group waits for the call before it, of another group on another stream.
  static bool second_follows_first(const Context& first, const Context& second) {
    // The second has its ranks in another order, and so has other communicators.
    const std::array groups = {first.world(), second.world().split(0, -second.rank())};
    const std::array values = {Array(first, 1, 1), Array(second, 1, 1)};
    const std::array streams = {first.make_stream("a"), second.make_stream("b")};
    const std::vector<sim::Launch> launches = sim::launches_of([&] {
      for (const int i : {0, 1}) groups[i].all_reduce(values[i], values[i], {{}, streams[i]});
    });
    return launches.at(1).follows(launches.at(0));
  }

  int rank = world_rank();
  int size = world_size();
};

TEST_F(Launches, AGatherCastsIntoItsSlotAndRunsInPlace) {
  const Context context(MPI_COMM_WORLD, on_tested_device());
  const Array<float> shard(context, 100);
  const Array<BFloat16> whole(context, std::size_t{100} * size);
  const Group world = context.world();
  EXPECT_EQ(names_of([&] { world.all_gather(shard, whole); }), "cast, ncclAllGather");
  EXPECT_EQ(names_of([&] { world.all_gather(whole.slice(std::size_t{100} * rank, 100), whole); }),
            "ncclAllGather");
}

TEST_F(Launches, EachOrderTakesItsWay) {
  using enum DType;
  using enum SumOrder;
  const std::string by_us = "ncclSend/ncclRecv, reduce";
  const std::string by_nccl = "ncclReduceScatter, reduce";
  EXPECT_EQ(of_reduce_scatter({}, bf16, f32, automatic), by_us);
  EXPECT_EQ(of_reduce_scatter({}, f16, f16, automatic), by_us);
  EXPECT_EQ(of_reduce_scatter({}, f32, f32, automatic), by_nccl);
  EXPECT_EQ(of_reduce_scatter({}, f32, f32, ordered), by_us);
  EXPECT_EQ(of_reduce_scatter({}, bf16, bf16, native), by_nccl);
  EXPECT_EQ(of_reduce_scatter({}, bf16, f32, native), "cast, " + by_nccl);
  EXPECT_EQ(of_reduce_scatter({0, 1, 2, 3, 4, 5}, bf16, bf16, automatic), "cast, " + by_nccl);
  if (size < 4) return;
  EXPECT_EQ(of_reduce_scatter({0, 1}, bf16, f32, automatic),
            "copy_boxes, " + by_us + ", " + by_nccl);
  EXPECT_EQ(of_reduce_scatter({0, 1}, bf16, f32, ordered), "copy_boxes, " + by_us + ", " + by_us);
}

TEST_F(Launches, OfAllGroupsAndContextsAreChained) {
  const Context context(MPI_COMM_WORLD, on_tested_device());
  EXPECT_TRUE(second_follows_first(context, context));
  EXPECT_TRUE(second_follows_first(context, Context(MPI_COMM_WORLD, on_tested_device())));
}

TEST_F(Launches, OverlapOnlyIfNcclOrdersThemOnAllRanks) {
  const auto chained = [](const char* setting, int version) {
    const Variable implicit("NCCL_LAUNCH_ORDER_IMPLICIT", setting);
    const ContextOptions options = on_tested_device();
    sim::configure({.nccl = version});
    const Context context(MPI_COMM_WORLD, options);
    return second_follows_first(context, context);
  };
  EXPECT_FALSE(chained("1", NCCL_VERSION(2, 26, 2)));
  EXPECT_TRUE(chained("1", NCCL_VERSION(2, 25, 1)));
  EXPECT_TRUE(chained(rank == 0 ? "0" : "1", NCCL_VERSION(2, 26, 2)));
}

// The rest shows that the simulator's NCCL would catch a fault.

TEST_F(Launches, NativeSumsChangeTheirOrderButAllRanksAgree) {
  NEEDS_RANKS(size > 2);
  const Context context(MPI_COMM_WORLD, on_tested_device());
  const Array<float> input(context, 50);
  const Array<float> output(context, 50);
  std::mt19937_64 random(rank);
  write(random_values(random, DType::f32, 50), input);
  std::set<std::vector<float>> results;
  for (int turn = 0; turn < 30; ++turn) {
    context.world().all_reduce(input, output, {.order = SumOrder::native});
    const std::vector<float> own = output.get();
    std::vector<float> of_first = own;
    MPI_Bcast(of_first.data(), 50, MPI_FLOAT, 0, MPI_COMM_WORLD);
    EXPECT_EQ(own, of_first);
    results.insert(own);
  }
  EXPECT_GT(results.size(), 1U);
}

TEST_F(Launches, WaitingForAnotherStreamHidesNoRace) {
  const sim::Findings findings;
  const Context context(MPI_COMM_WORLD, on_tested_device());
  const Array<float> sums(context, 5);
  const Array<double> copies(context, 5);
  const std::array streams = {context.make_stream("a"), context.make_stream("b")};
  context.world().all_reduce(sums, sums, {.stream = streams[0]});
  for (int turn = 0; turn < 5; ++turn) {
    streams[1].synchronize();
    MPI_Barrier(MPI_COMM_WORLD);
  }
  cast(sums, copies, {.stream = streams[1]});
  EXPECT_TRUE(mentions(findings.text(), {"a race: cast"}));
}

// On NCCL itself, since meshard would find these first.
TEST_F(Launches, RanksThatDisagreeAreCaught) {
  NEEDS_RANKS(size == 2);
  const Context context(MPI_COMM_WORLD, on_tested_device());
  const Buffer buffer = context.world().allocate(16, DType::f32);
  auto* const first = static_cast<float*>(buffer.view().data());
  const auto finding_for = [&](std::size_t offset, std::size_t count, ncclDataType_t type) {
    const sim::Findings findings;
    ncclUniqueId id{};
    ncclGetUniqueId(&id);
    MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    ncclComm_t comm = nullptr;
    ncclCommInitRankConfig(&comm, size, id, rank, &config);
    void* handle = nullptr;
    ncclCommRegister(comm, first, buffer.view().bytes(), &handle);
    if (rank == 0) ncclAllReduce(first, first, 8, ncclFloat32, ncclSum, comm, nullptr);
    if (rank == 1)
      ncclAllReduce(first + offset, first + offset, count, type, ncclSum, comm, nullptr);
    while (findings.text().empty()) std::ignore = cudaStreamQuery(nullptr);
    MPI_Barrier(MPI_COMM_WORLD);
    ncclCommAbort(comm);
    EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
    return findings.text();
  };
  EXPECT_TRUE(mentions(finding_for(0, 9, ncclFloat32), {"ranks disagree", "8 f32", "9 f32"}));
  EXPECT_TRUE(mentions(finding_for(0, 8, ncclInt32), {"ranks disagree", "8 f32", "8 i32"}));
  EXPECT_TRUE(mentions(finding_for(4, 8, ncclFloat32), {"ranks disagree", "+ 0", "+ 16"}));
}

}  // namespace
}  // namespace meshard::test
