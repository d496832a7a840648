// Errors of CUDA and NCCL, and ranks that stay away. Some tests wait for a deadline.

#include <cmath>

#include "comm/transports/nccl/api.hpp"
#include "meshard/cuda.hpp"
#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"
#include "support/variable.hpp"

namespace meshard::test {
namespace {

constexpr std::chrono::seconds kBrief{2};

/// Whatever happens, no communicator may stay behind, except one that was revoked under a graph.
class GpuFaults : public testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(sim::counts().live_communicators, left_to_graphs); }

  static Context start(ProgressMode progress = ProgressMode::automatic) {
    return Context(MPI_COMM_WORLD, on_tested_device({.timeout = kBrief, .progress = progress}));
  }

  static inline int left_to_graphs = 0;
  bool is_last = world_rank() == world_size() - 1;
};

TEST_F(GpuFaults, AFailedCallFailsEveryLaterOne) {
  struct Fault {
    std::string call;
    int status;
    ErrorCode code;
    std::string text;
  };
  const std::vector<Fault> faults = {
      {"cudaLaunchKernel", cudaErrorLaunchFailure, ErrorCode::cuda, "launching the kernel cast"},
      {"cudaStreamWaitEvent", cudaErrorUnknown, ErrorCode::cuda, "cudaStreamWaitEvent failed"},
      {"cudaEventRecord", cudaErrorUnknown, ErrorCode::cuda, "cudaEventRecord failed"},
      {"cudaStreamQuery", cudaErrorIllegalAddress, ErrorCode::cuda, "an illegal memory access"},
      {"ncclAllGather", ncclSystemError, ErrorCode::nccl, "(3 ranks): ncclAllGather failed"},
      {"ncclSend", ncclInternalError, ErrorCode::nccl, "ncclSend and ncclRecv failed"}};
  for (const Fault& fault : faults) {
    SCOPED_TRACE(fault.call);
    // Without a watchdog, which could see a peer's abort before this rank's own fault.
    const Context context = start(ProgressMode::caller);
    const Group world = context.world();
    const Array<float> shard(context, 64);
    const Array<BFloat16> whole(context, std::size_t{64} * context.size());
    const Stream side = context.make_stream("side");
    world.connect();
    sim::inject(fault.call, fault.status);
    const auto call = [&] {
      fault.call == "ncclSend" ? world.reduce_scatter(whole, shard)
                               : world.all_gather(shard, whole);
    };
    EXPECT_TRUE(fails(fault.code, {fault.text}, call));
    std::vector<float> on_host(1);
    EXPECT_TRUE(fails(fault.code, {fault.text}, call));
    EXPECT_TRUE(fails(fault.code, {fault.text}, [&] { side.synchronize(); }));
    EXPECT_TRUE(fails(fault.code, {fault.text}, [&] { std::ignore = shard.get(); }));
    EXPECT_TRUE(fails(fault.code, {fault.text}, [&] { world.all_reduce(on_host, on_host); }));
  }
}

TEST_F(GpuFaults, AnAsynchronousErrorNamesThePendingCallAndAbortsAllGroups) {
  const Context context = start();
  const Group dp = context.world().split(0, -context.rank(), {.name = "dp"});
  const Array<float> values(context, 7);
  const Stream side = context.make_stream("side");
  const int aborts = sim::counts().aborts;
  dp.all_reduce(values, values, {.stream = side});
  context.world().all_reduce(values, values, {.stream = side});
  MPI_Barrier(MPI_COMM_WORLD);
  sim::break_network();
  MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_TRUE(fails(ErrorCode::nccl,
                    {"all_reduce on group \"dp\"", "stream \"side\", at faults_test.cpp",
                     "call 1, all_reduce (sum) of 7 f32, was pending", "a peer has gone"},
                    [&] { side.synchronize(); }));
  EXPECT_EQ(sim::counts().aborts, aborts + 4);
}

// With more ranks, the first to abort could give the others an error before their deadlines.
TEST_F(GpuFaults, AnAbsentRankIsATimeout) {
  const Context context = start(ProgressMode::caller);
  const Array<float> values(context, 7);
  if (context.rank() == 0) {
    EXPECT_TRUE(fails(ErrorCode::timeout, {"group \"world\"", "not finish on the GPU within 2 s"},
                      [&] { context.world().all_reduce(values, values); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(GpuFaults, TheWatchdogFreesAThreadThatWaitsInCuda) {
  const Context context = start();
  const Array<float> values(context, 7);
  const Stream side = context.make_stream("side");
  if (context.rank() == 0) {
    context.world().all_reduce(values, values, {.stream = side});
    EXPECT_EQ(cudaStreamSynchronize(cuda::native(side)), cudaSuccess);
    EXPECT_TRUE(fails(ErrorCode::timeout, {"stream \"side\""}, [&] { side.synchronize(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(GpuFaults, AnEmptyCallThatNoOtherRankMakesIsATimeout) {
  const Context context = start();
  const Array<float> none(context, 0);
  if (context.rank() == 0) {
    EXPECT_TRUE(fails(ErrorCode::timeout,
                      {"was not confirmed by the other ranks within 2 s", "ranks 1-2 (host "},
                      [&] { context.world().all_reduce(none, none); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(GpuFaults, StartingNcclHasADeadline) {
  const ContextOptions options = on_tested_device({.timeout = kBrief});
  if (is_last) sim::inject("ncclCommInitRankConfig", ncclSystemError);
  EXPECT_TRUE(fails(is_last ? ErrorCode::nccl : ErrorCode::timeout,
                    {is_last ? "starting NCCL failed" : "starting NCCL did not finish within 2 s"},
                    [&] { Context(MPI_COMM_WORLD, options); }));
  // Nothing interrupts the start of a blocking communicator. It is aborted once that ends.
  sim::break_network();
  while (sim::counts().live_communicators > left_to_graphs) fall_behind();
}

TEST_F(GpuFaults, ACallThatWaitsInsideNcclHasADeadline) {
  for (const bool is_connected : {false, true}) {
    const Context context = start();
    const Array<float> values(context, 7);
    if (is_connected) context.world().all_reduce(values, values);
    const int revokes = sim::counts().revokes;
    if (context.rank() == 0) {
      sim::stall_next_operation();
      EXPECT_TRUE(fails(ErrorCode::timeout, {"group \"world\"", "within 2 s", "ranks 1-2 (host "},
                        [&] { context.world().all_reduce(values, values); }));
      EXPECT_EQ(sim::counts().revokes, revokes + (detail::nccl_can_revoke() ? 1 : 0));
    }
    MPI_Barrier(MPI_COMM_WORLD);
  }
}

TEST_F(GpuFaults, AGraphsLaunchNamesARankThatOnlyALaterCallOfItWaitsFor) {
  const Context context = start();
  const Group pair = context.world().split(is_last ? 1 : 0);
  const Array<float> values(context, 7);
  const Stream side = context.make_stream("side");
  const Graph graph = context.capture(side, "sums", [&] {
    for (const Group& group : {pair, context.world()})
      group.all_reduce(values, values, {.stream = side});
  });
  graph.launch();
  side.synchronize();
  if (!is_last) {
    graph.launch();
    EXPECT_TRUE(fails(ErrorCode::timeout, {"a launch of graph \"sums\"", "cause: rank 2 (host "},
                      [&] { side.synchronize(); }));
    EXPECT_EQ(sim::counts().live_graphs, 0);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(GpuFaults, RanksThatDoNotCaptureOrLaunchAlikeGetAMismatch) {
  for (const std::string_view last_rank : {"runs the call", "launches another", "never captures"}) {
    SCOPED_TRACE(last_rank);
    const ContextOptions options = on_tested_device();
    sim::configure({.mismatch = sim::Mismatch::wrong_data});
    const Context context(MPI_COMM_WORLD, options);
    const Array<float> values(context, 7);
    const Stream side = context.make_stream("side");
    const auto sum = [&] { context.world().all_reduce(values, values, {.stream = side}); };
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"capture, or launch, the same CUDA graph"}, [&] {
      if (is_last && last_rank == "never captures") {
        sum();
      } else {
        const std::array graphs = {context.capture(side, "a", sum),
                                   context.capture(side, "b", sum)};
        is_last&& last_rank == "runs the call" ? sum() : graphs.at(is_last ? 1 : 0).launch();
      }
      side.synchronize();
    }));
  }
}

TEST_F(GpuFaults, ACaptureIsRefusedIfOneRankLetsNcclRegisterItsMemory) {
  const Variable setting("NCCL_GRAPH_REGISTER", is_last ? "1" : "0");
  const Context context = start();
  EXPECT_TRUE(refused({"NCCL_GRAPH_REGISTER is not 0 on all ranks"}, [&] {
    std::ignore = context.capture(context.make_stream("s"), "g", [] {});
  }));
}

TEST_F(GpuFaults, ACallThatWaitsInsideNcclDuringACaptureLeavesTheGraphItsCommunicator) {
  const Context context = start();
  const Array<float> values(context, 7);
  const Stream side = context.make_stream("side");
  const int revokes = sim::counts().revokes;
  if (context.rank() == 0) {
    EXPECT_TRUE(fails(ErrorCode::timeout, {"group \"world\"", "within 2 s"}, [&] {
      std::ignore = context.capture(side, "g", [&] {
        context.world().all_reduce(values, values, {.stream = side});
        sim::stall_next_operation();
        context.world().broadcast(values, values, 0, {side});
      });
    }));
    EXPECT_EQ(sim::counts().revokes, revokes + (detail::nccl_can_revoke() ? 1 : 0));
    left_to_graphs += sim::counts().revokes - revokes;
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(GpuFaults, AnErrorOfTheNetworkEndsACallThatWaitsInsideNccl) {
  const Context context(MPI_COMM_WORLD, on_tested_device({.timeout = std::chrono::seconds(30)}));
  const Array<float> values(context, 7);
  context.world().all_reduce(values, values);
  if (context.rank() == 0) {
    sim::stall_next_operation();
    const std::jthread network([] {
      fall_behind();
      sim::break_network();
    });
    EXPECT_TRUE(fails(ErrorCode::nccl, {"a peer has gone"},
                      [&] { context.world().all_reduce(values, values); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_F(GpuFaults, AllHearOfAnIdThatCouldNotBeMade) {
  const ContextOptions options = on_tested_device();
  sim::inject("ncclGetUniqueId", ncclSystemError);
  EXPECT_TRUE(fails(ErrorCode::nccl, {"rank 0: ncclGetUniqueId failed"},
                    [&] { Context(MPI_COMM_WORLD, options); }));
}

TEST_F(GpuFaults, OneRankOutOfMemoryFailsABuildOnAllAndItCanBeTriedAgain) {
  const Context context = start();
  Fsdp model(Mesh(context, {{"dp", kRest}}));
  const Unit unit = model.add_unit("u");
  const Param w = unit.add("w", {1000});
  for (const std::string call : {"cudaMalloc", "cudaMallocHost", "ncclMemAlloc"}) {
    if (is_last) sim::inject(call, cudaErrorMemoryAllocation);
    EXPECT_TRUE(fails(ErrorCode::out_of_memory, {"cannot allocate"}, [&] { model.build(); }));
  }
  model.build();
  const Array<float> ones(context, 1000, 1);
  unit.backward([&](const Pass& pass) { cast(ones, pass.grad(w)); });
  model.finish_backward();
  EXPECT_NEAR(model.clip_grad_norm(100).get(), std::sqrt(1000), 1e-9);
}

TEST_F(GpuFaults, AFailedContextLeavesAnotherOnesMemoryUsable) {
  const Context healthy = start();
  const Array kept(healthy, 1, 5);
  const Context failing = start();
  const Array lost(failing, 1, 6);
  sim::inject("ncclAllReduce", ncclSystemError);
  EXPECT_TRUE(fails(ErrorCode::nccl, {"failed"}, [&] { failing.world().all_reduce(lost, lost); }));
  EXPECT_TRUE(fails(ErrorCode::nccl, {"failed"}, [&] { std::ignore = lost.get(); }));
  EXPECT_EQ(kept.get()[0], 5);
}

TEST_F(GpuFaults, AnExceptionLetsLocalWorkFinishAndHarmsNoCollective) {
  const Context context = start();
  const Array sum(context, 1, 1);
  const Array loaded(context, 1, 0);
  const Stream side = context.make_stream("side");
  if (is_last) MPI_Barrier(MPI_COMM_WORLD);
  context.world().all_reduce(sum, sum, {.stream = side});
  std::vector<int> values = {7};
  EXPECT_TRUE(fails(ErrorCode::io, {"the user's"}, [&] {
    const Stream loader = context.make_stream("loader");
    cast(values, loaded, {.stream = loader});
    throw Error(ErrorCode::io, "the user's");
  }));
  values[0] = 0;
  if (!is_last) MPI_Barrier(MPI_COMM_WORLD);
  side.synchronize();
  EXPECT_EQ(loaded.get()[0], 7);
  EXPECT_EQ(sum.get()[0], context.size());
}

TEST_F(GpuFaults, AnExceptionDropsWorkThatWouldWaitForEver) {
  const Context context = start();
  const Array<float> values(context, 7);
  if (is_last) {
    EXPECT_TRUE(fails(ErrorCode::io, {"the user's"}, [&] {
      const Stream side = context.make_stream("side");
      context.world().all_reduce(values, values, {.stream = side});
      throw Error(ErrorCode::io, "the user's");
    }));
    EXPECT_TRUE(fails(ErrorCode::cancelled, {"stream \"side\" was dropped"},
                      [&] { std::ignore = values.get(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace meshard::test
