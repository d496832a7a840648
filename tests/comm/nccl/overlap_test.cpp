// Which stages of a long sum, and which collectives of a step, may run at the same time.

#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"
#include "support/variable.hpp"

namespace meshard::test {
namespace {

using LaunchList = std::vector<sim::Launch>;

LaunchList named(LaunchList launches, std::string_view name) {
  std::erase_if(launches, [&](const sim::Launch& each) { return each.name != name; });
  return launches;
}

bool are_unordered(const sim::Launch& first, const sim::Launch& second) {
  return !first.follows(second) && !second.follows(first);
}

/// Whether each piece's launch in `earlier` is unordered against that of the piece `distance`
/// later.
testing::AssertionResult overlap_by(std::size_t distance, const LaunchList& earlier,
                                    const LaunchList& later) {
  if (earlier.size() != later.size() || earlier.size() <= distance + 1)
    return testing::AssertionFailure() << earlier.size() << " and " << later.size() << " pieces";
  for (std::size_t piece = 0; piece + distance < later.size(); ++piece) {
    if (!are_unordered(earlier[piece], later[piece + distance]))
      return testing::AssertionFailure() << "piece " << piece << " is ordered";
  }
  return testing::AssertionSuccess();
}

class Overlap : public testing::Test {
 protected:
  /// What a long reduce-scatter of bf16 launches on so many nodes. It also checks the sums.
  [[nodiscard]] LaunchList of_a_long_sum(int nodes, bool peers) const {
    ContextOptions options = on_tested_device({.timeout = kTimeout, .gpu_peers = peers});
    for (int each = 0; each < size; ++each) options.pretend_nodes.push_back(each * nodes / size);
    sim::configure({.gpus = size});
    const Context context(MPI_COMM_WORLD, options);
    const Group world = context.world();
    const std::size_t slice = (peers ? 24'000 : 80'000 / size);
    const Buffer gradients = world.allocate(slice * size, DType::bf16, {.symmetric = true});
    const Buffer sums = context.allocate(slice, DType::f32);
    write(std::vector<double>(slice * size, rank), gradients);
    const LaunchList launches = sim::launches_of([&] { world.reduce_scatter(gradients, sums); });
    EXPECT_TRUE(holds(sums, std::vector<double>(slice, size * (size - 1) / 2.0)));
    return launches;
  }

  /// The node's sums, without the kernels that finish the network's.
  static LaunchList node_sums_in(const LaunchList& launches) {
    LaunchList sums = named(launches, "reduce");
    const int stream = sums.at(0).stream;
    std::erase_if(sums, [&](const sim::Launch& each) { return each.stream != stream; });
    return sums;
  }

  int rank = world_rank();
  int size = world_size();
};

TEST_F(Overlap, OfTheNetworkWithTheNextPiecesReadOfPeerMemory) {
  NEEDS_RANKS(size >= 4 && size % 2 == 0);
  const LaunchList launches = of_a_long_sum(2, /*peers=*/true);
  EXPECT_TRUE(
      overlap_by(1, named(launches, "ncclReduceScatter"), named(launches, "reduce_from_peers")));
  EXPECT_EQ(named(launches, "barrier").size(), 2U);
  EXPECT_TRUE(named(launches, "copy_boxes").empty());
}

TEST_F(Overlap, OfAllThreeStagesWhereNcclOrdersItsLaunches) {
  NEEDS_RANKS(size >= 4 && size % 2 == 0);
  const Variable implicit("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  const LaunchList launches = of_a_long_sum(2, /*peers=*/false);
  const LaunchList inside = named(launches, "ncclSend/ncclRecv");
  const LaunchList network = named(launches, "ncclReduceScatter");
  EXPECT_TRUE(overlap_by(1, network, inside));
  EXPECT_TRUE(overlap_by(2, network, inside));
  EXPECT_TRUE(overlap_by(1, network, node_sums_in(launches)));
  EXPECT_TRUE(overlap_by(1, node_sums_in(launches), inside));
  // One transfer to each peer of the node and one from it, on the node's own communicator.
  EXPECT_EQ(std::ssize(inside.at(0).footprints), 2 * ((size / 2) - 1));
  EXPECT_EQ(inside.at(0).nccl_ranks, size / 2);
}

TEST_F(Overlap, OfOnlyTheSumWhereNcclDoesNot) {
  NEEDS_RANKS(size >= 4 && size % 2 == 0);
  const LaunchList launches = of_a_long_sum(2, /*peers=*/false);
  const LaunchList inside = named(launches, "ncclSend/ncclRecv");
  EXPECT_FALSE(overlap_by(1, named(launches, "ncclReduceScatter"), inside));
  EXPECT_TRUE(overlap_by(1, node_sums_in(launches), inside));
}

TEST_F(Overlap, OfTheSumWithTheNextExchangeOnOneNode) {
  NEEDS_RANKS(size > 1);
  const LaunchList launches = of_a_long_sum(1, /*peers=*/false);
  EXPECT_TRUE(overlap_by(1, named(launches, "reduce"), named(launches, "ncclSend/ncclRecv")));
}

TEST_F(Overlap, OfTheReplicasSumWithTheNextGatherWhereNcclOrdersItsLaunches) {
  NEEDS_RANKS(size == 4);
  const auto overlaps = [&](const char* setting) {
    const Variable implicit("NCCL_LAUNCH_ORDER_IMPLICIT", setting);
    const Context context(MPI_COMM_WORLD,
                          on_tested_device({.timeout = kTimeout, .pretend_nodes = {0, 0, 1, 1}}));
    const Stream compute = context.make_stream("compute");
    Fsdp model(Mesh(context, {{"nodes", 2}, {"local", 2}}), {.shard = {"local"},
                                                             .replicate = {"nodes"},
                                                             .precision = {DType::bf16},
                                                             .stream = compute});
    std::vector<Unit> units;
    for (const char* name : {"a", "b", "c", "d"})
      std::ignore = units.emplace_back(model.add_unit(name)).add("w", {600});
    model.build();
    const LaunchList launches = sim::launches_of([&] {
      for (int unit = 3; unit >= 0; --unit) units[unit].backward([](const Pass& /*pass*/) {});
      model.finish_backward();
    });
    // The gathers of the last two units come before the first sum, and the third is issued next.
    return are_unordered(named(launches, "ncclAllReduce").at(0),
                         named(launches, "ncclAllGather").at(2));
  };
  EXPECT_TRUE(overlaps("1"));
  EXPECT_FALSE(overlaps("0"));
}

}  // namespace
}  // namespace meshard::test
