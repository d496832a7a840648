// Starting and ending on simulated machines of many kinds.

#include "comm/transports/nccl/api.hpp"
#include "meshard/cuda.hpp"
#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"
#include "support/variable.hpp"

namespace meshard::test {
namespace {

class GpuStart : public testing::Test {
 protected:
  static Context start(const sim::Machine& machine = {}, std::optional<int> gpu = {},
                       MPI_Comm comm = MPI_COMM_WORLD) {
    ContextOptions options = on_tested_device();
    options.gpu = gpu;
    sim::configure(machine);
    return Context(comm, options);
  }

  /// The context must also work.
  static int gpu_of(const Context& context) {
    const Array one(context, 1, 1);
    context.world().all_reduce(one, one);
    EXPECT_EQ(one.get()[0], context.size());
    return context.gpu().value_or(-1);
  }

  /// Only the last rank has the machine, and all must hear what it lacks.
  void expect_unavailable(const sim::Machine& machine, const std::string& lack) const {
    EXPECT_TRUE(fails(ErrorCode::unavailable, {"rank " + std::to_string(size - 1) + " (host", lack},
                      [&] { start(rank == size - 1 ? machine : sim::Machine{}); }));
  }

  int rank = world_rank();
  int size = world_size();
};

TEST_F(GpuStart, TheGpuFollowsThePlaceOnTheMachine) {
  EXPECT_EQ(gpu_of(start()), rank);
  const Variable nodes("MESHARD_PRETEND_NODES", "0,1");
  EXPECT_EQ(gpu_of(start()), rank);
}

TEST_F(GpuStart, ContextsOnPartsOfAJobTakeDifferentGpus) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &half);
  EXPECT_EQ(gpu_of(start({}, {}, half)), rank);
  MPI_Comm_free(&half);
}

TEST_F(GpuStart, VisibleDevicesAreRespected) {
  {
    const Variable visible("CUDA_VISIBLE_DEVICES", "7,5,3,1,0,2");
    const Context context = start();
    cudaDeviceProp properties{};
    ASSERT_EQ(cudaGetDeviceProperties(&properties, gpu_of(context)), cudaSuccess);
    EXPECT_EQ(properties.uuid.bytes[0], (std::array{7, 5, 3, 1, 0, 2}[rank]));
  }
  const Variable one_each("CUDA_VISIBLE_DEVICES", std::to_string(7 - rank));
  EXPECT_EQ(gpu_of(start()), 0);
}

TEST_F(GpuStart, AnExplicitChoiceWins) {
  EXPECT_EQ(gpu_of(start({}, 7 - rank)), 7 - rank);
  EXPECT_TRUE(refused({"GPU 8 was chosen", "it sees 8 GPUs"}, [&] { start({}, 8 + rank); }));
  const Variable chosen("MESHARD_GPU", std::to_string(rank + 1));
  EXPECT_EQ(gpu_of(start({}, 7 - rank)), rank + 1);
}

TEST_F(GpuStart, TwoRanksOnOneGpuAreNamed) {
  NEEDS_RANKS(size > 1);
  const std::string pair = "ranks 0 and " + std::to_string(size - 1) + " are on one GPU";
  EXPECT_TRUE(refused({pair, "start fewer ranks"}, [&] { start({.gpus = size - 1}); }));
  EXPECT_TRUE(refused({"ranks 0 and 1 are on one GPU"}, [&] { start({}, 3); }));
  {
    // Different numbers for one card.
    const Variable visible("CUDA_VISIBLE_DEVICES", rank == 0 ? "1" : "0,1,2,3,4,5");
    EXPECT_TRUE(refused({"ranks 0 and 1 are on one GPU"}, [&] { start(); }));
  }
  const Variable as_if_apart("NCCL_HOSTID", "host" + std::to_string(rank));
  EXPECT_EQ(gpu_of(start({.gpus = 1})), 0);
  // There NCCL accepts a window, and registers nothing.
  EXPECT_EQ(gpu_of(start({.gpus = 1, .nccl = NCCL_VERSION(2, 32, 7)})), 0);
}

TEST_F(GpuStart, OneAddressForAllCommunicatorsIsRefused) {
  const Variable address("NCCL_COMM_ID", "127.0.0.1:29500");
  EXPECT_TRUE(refused({"NCCL_COMM_ID is set", "unset it"}, [&] { start(); }));
}

TEST_F(GpuStart, AllHearWhatOneRankLacks) {
  expect_unavailable({.driver = 0}, "there is no NVIDIA driver");
  expect_unavailable({.driver = 11040}, "the NVIDIA driver supports CUDA 11.4");
  expect_unavailable({.gpus = 0}, "it sees no GPU");
  expect_unavailable({.nccl = NCCL_VERSION(2, 18, 5)}, "NCCL 2.18.5, and meshard needs 2.19");
  if (rank == size - 1) {
    const Variable hidden("CUDA_VISIBLE_DEVICES", "-1");
    expect_unavailable({}, "no GPU with CUDA_VISIBLE_DEVICES=\"-1\"");
  } else {
    expect_unavailable({}, "no GPU with CUDA_VISIBLE_DEVICES=\"-1\"");
  }

  const ContextOptions options = on_tested_device();
  if (rank == 0) sim::inject("cudaFuncGetAttributes", cudaErrorNoKernelImageForDevice);
  EXPECT_TRUE(fails(ErrorCode::unavailable, {"not built for its GPU", "CMAKE_CUDA_ARCHITECTURES"},
                    [&] { Context(MPI_COMM_WORLD, options); }));
}

TEST_F(GpuStart, RanksMustAgreeOnTheDeviceAndOnNccl) {
  NEEDS_RANKS(size > 1);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"device host", "device cuda"}, [&] {
    Context(MPI_COMM_WORLD, {.device = rank == 0 ? Device::host : Device::cuda});
  }));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"NCCL 2.19.0", "NCCL 2.19.1"},
                    [&] { start({.nccl = NCCL_VERSION(2, 19, 0) + std::min(rank, 1)}); }));
}

TEST_F(GpuStart, AHostContextMakesNoCallToCuda) {
  sim::configure({.driver = 0});
  std::ignore = cudaGetLastError();
  const Context context(MPI_COMM_WORLD);
  EXPECT_EQ(gpu_of(context), -1);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST_F(GpuStart, CallsLeaveTheThreadsOwnGpuCurrent) {
  const Context context = start();
  ASSERT_EQ(cudaSetDevice(7), cudaSuccess);
  EXPECT_EQ(gpu_of(context), rank);
  int current = 0;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, 7);

  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 4), cudaSuccess);
  const View foreign = cuda::view(static_cast<int*>(memory), 1);
  EXPECT_TRUE(refused({"lies on GPU 7, but the context has GPU " + std::to_string(rank)},
                      [&] { context.world().all_reduce(foreign, foreign); }));
  EXPECT_EQ(cudaFree(memory), cudaSuccess);
}

TEST_F(GpuStart, SymmetricBuffersAreRegisteredAsNcclAllowsUntilAllRanksLetGo) {
  NEEDS_RANKS(size > 1);
  struct Case {
    sim::Machine machine;
    std::string setting;
    bool windows;
    std::string nodes = "0";
  };
  constexpr int kAbortable = NCCL_VERSION(2, 29, 7);
  for (const Case& each :
       std::vector<Case>{{{.nccl = NCCL_VERSION(2, 19, 3)}, "auto", false},
                         {{.nccl = NCCL_VERSION(2, 26, 5)}, "on", false},
                         {{.nccl = NCCL_VERSION(2, 28, 9)}, "auto", false},
                         {{.nccl = NCCL_VERSION(2, 28, 9)}, "on", true},
                         {{.nccl = NCCL_VERSION(2, 29, 3)}, "auto", false},
                         {{.nccl = kAbortable}, "auto", true},
                         {{.nccl = kAbortable}, "off", false},
                         {{.nccl = kAbortable}, "auto", false, "0,1"},
                         {{.nccl = kAbortable}, "on", true, "0,1"},
                         {{.compute_capability = 10, .nccl = kAbortable}, "auto", false}}) {
    SCOPED_TRACE(fmt::format("NCCL {}, {}, nodes {}", each.machine.nccl, each.setting, each.nodes));
    const Variable setting("MESHARD_GPU_WINDOWS", each.setting);
    const Variable nodes("MESHARD_PRETEND_NODES", each.nodes);
    const Context context = start(each.machine);
    const Group world = context.world();
    const bool windows = each.windows && NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0);
    const auto expect_registered = [&](int buffers) {
      // The group's staging memory is one more.
      EXPECT_EQ(sim::counts().windows, windows ? buffers + 1 : 0);
      EXPECT_EQ(sim::counts().registrations, windows ? 0 : buffers + 1);
    };
    Buffer symmetric = world.allocate(100, DType::f32, {.symmetric = true});
    world.all_reduce(symmetric, symmetric);
    if (rank == 0) symmetric = Buffer();
    std::ignore = world.allocate(100, DType::f32);
    expect_registered(1);
    symmetric = Buffer();
    std::ignore = world.allocate(100, DType::f32);
    expect_registered(0);
  }
}

TEST_F(GpuStart, TheEndFreesEverythingInGoodOrder) {
  const auto registered = [](const sim::Counts& now) { return now.windows + now.registrations; };
  const sim::Counts before = sim::counts();
  {
    const Context context = start();
    Fsdp model(Mesh(context, {{"dp", kRest}}));
    const Unit unit = model.add_unit("u");
    std::ignore = unit.add("w", {1000});
    model.build();
    EXPECT_EQ(sim::counts().live_communicators - before.live_communicators, size > 1 ? 2 : 0);
    EXPECT_EQ(registered(sim::counts()) - registered(before), size > 1 ? 3 : 0);
    unit.backward([](const Pass& /*pass*/) {});
  }
  const sim::Counts after = sim::counts();
  EXPECT_EQ(after.live_allocations, before.live_allocations);
  EXPECT_EQ(after.live_communicators, before.live_communicators);
  EXPECT_EQ(registered(after), registered(before));
  EXPECT_EQ(after.aborts, before.aborts);
}

TEST_F(GpuStart, WaitsForAnotherContextsCollectives) {
  const Variable no_watchdog("MESHARD_PROGRESS", "caller");
  const Context first = start();
  const Array one(first, 1, 1);
  const Stream side = first.make_stream("side");
  first.world().all_reduce(one, one, {.stream = side});
  EXPECT_EQ(gpu_of(start()), rank);
  side.synchronize();
  EXPECT_EQ(one.get()[0], size);
}

TEST_F(GpuStart, DroppedBuffersDoNotPileUp) {
  const Context context = start();
  const int before = sim::counts().live_allocations;
  for (int turn = 0; turn < 10; ++turn) {
    std::ignore = context.allocate(100, DType::f32);
    std::ignore = context.world().allocate(100, DType::f32, {.symmetric = true});
  }
  EXPECT_LE(sim::counts().live_allocations, before + 2);
}

}  // namespace
}  // namespace meshard::test
