// What a call, and a launch of a graph, cost the host; and what the simulator finds in a graph.

#include "comm/transports/nccl/api.hpp"
#include "device/training.hpp"
#include "simulator/simulator.hpp"
#include "support/files.hpp"

namespace meshard::test {
namespace {

class HostCost : public testing::Test {
 protected:
  void SetUp() override { NEEDS_RANKS(world_size() > 1); }

  static void sum_and_exchange(const Context& context, View values) {
    const Group world = context.world();
    const int rank = world.rank();
    world.all_reduce(values, values);
    world.exchange(values.slice(0, 1), (rank + 1) % world.size(), values.slice(1, 1),
                   (rank + world.size() - 1) % world.size());
  }
};

TEST_F(HostCost, OfAConnectedCallIncludesNoThreadWhereDeadlinesCanBeKeptWithout) {
  const auto threads_of = [](int nccl, ProgressMode progress) {
    const ContextOptions options = on_tested_device({.timeout = kTimeout, .progress = progress});
    sim::configure({.nccl = nccl});
    const Context context(MPI_COMM_WORLD, options);
    const Array<float> values(context, 2);
    const auto calls_on_other_threads = [&] {
      return std::ranges::count_if(
          sim::launches_of([&] { sum_and_exchange(context, values); }),
          [](const sim::Launch& launch) { return launch.thread != std::this_thread::get_id(); });
    };
    const int before = sim::counts().nccl_threads;
    const auto first = calls_on_other_threads();
    const int started = sim::counts().nccl_threads - before;
    // A first call may wait for its peers, so the caller does not make it.
    EXPECT_TRUE(started > 0 || (first == 2 && calls_on_other_threads() == 0));
    return started;
  };
  EXPECT_EQ(threads_of(NCCL_VERSION(2, 28, 9), ProgressMode::automatic),
            NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7) ? 0 : 2);
  EXPECT_EQ(threads_of(NCCL_VERSION(2, 28, 3), ProgressMode::automatic), 2);
  EXPECT_EQ(threads_of(NCCL_VERSION(2, 28, 9), ProgressMode::caller), 2);
}

TEST_F(HostCost, IncludesTimedEventsOnlyIfSomeoneReadsThem) {
  const auto timed_records = [](const ContextOptions& options, bool reads_counters) {
    const Context context(MPI_COMM_WORLD, on_tested_device(options));
    const Array<float> values(context, 2);
    if (reads_counters) std::ignore = context.world().counters();
    const int before = sim::counts().timed_records;
    context.world().all_reduce(values, values);
    return sim::counts().timed_records - before;
  };
  EXPECT_EQ(timed_records({}, false), 0);
  EXPECT_EQ(timed_records({}, true), 2);
  EXPECT_EQ(timed_records({.gpu_timing = true}, false), 2);
  EXPECT_EQ(timed_records({.gpu_timing = false}, true), 0);
  const Scratch folder;
  EXPECT_EQ(timed_records({.trace = folder.path() / "trace.json"}, false), 2);
}

TEST_F(HostCost, ARankThatAloneTimesItsCallsMakesNoOtherLookLate) {
  const Context context(MPI_COMM_WORLD, on_tested_device());
  const Array<float> values(context, 2);
  if (context.rank() == 0) std::ignore = context.world().counters();
  for (int call = 0; call < 3; ++call) context.world().all_reduce(values, values);
  EXPECT_EQ(context.world().lateness().most_often_last, std::nullopt);
}

TEST_F(HostCost, OfAGraphsLaunchIsNoAllocationNoWaitAndOnlyTheUploadOfANewRate) {
  const Context context(MPI_COMM_WORLD, on_tested_device());
  Training training(context, flat_mesh(context), {.precision = {DType::bf16}});
  const Graph graph = context.capture(training.stream, "step", [&] { training.step(); });
  graph.launch();
  const sim::Counts before = sim::counts();
  for (int launch = 0; launch < 3; ++launch) graph.launch();
  training.optimizer->set_learning_rate(0.5);
  graph.launch();
  EXPECT_EQ(sim::counts().kernels, before.kernels + 1);
  EXPECT_EQ(sim::counts().allocations, before.allocations);
  EXPECT_EQ(sim::counts().host_waits, before.host_waits);
}

TEST(SimulatedGraph, ShowsALearningRateThatHasGoneStale) {
  const Context context(MPI_COMM_WORLD, on_tested_device());
  const Mesh mesh = flat_mesh(context);
  const auto equals_ordinary_steps = [&](bool drops_the_new_rate) {
    Training ordinary(context, mesh);
    Training captured(context, mesh);
    const Graph graph = context.capture(captured.stream, "step", [&] { captured.step(); });
    for (const double rate : {0.1, 0.01}) {
      for (Training* each : {&ordinary, &captured}) each->optimizer->set_learning_rate(rate);
      ordinary.step();
      sim::drop_kernels([&](const std::string& name) {
        return drops_the_new_rate && rate != 0.1 && name == "upload";
      });
      graph.launch();
      sim::drop_kernels(nullptr);
    }
    return captured.shards() == ordinary.shards();
  };
  EXPECT_TRUE(equals_ordinary_steps(false));
  EXPECT_FALSE(equals_ordinary_steps(true));
}

}  // namespace
}  // namespace meshard::test
