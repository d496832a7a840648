// Sums through peer memory: what they launch, their barriers, and the fallback to NCCL.

#include <set>

#include "meshard/cuda.hpp"
#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

using Names = std::vector<std::string>;

Names names_in(const std::vector<sim::Launch>& launches) {
  Names names;
  for (const sim::Launch& launch : launches) names.push_back(launch.name);
  return names;
}

/// A context whose sums go through peer memory, and a bf16 gradient of 1 + the rank.
struct Gradients {
  static constexpr std::size_t kSlice = 100;

  explicit Gradients(ContextOptions options = {.timeout = kTimeout})
      : context(MPI_COMM_WORLD, (options.gpu_peers = true, options)) {
    fill();
  }

  void fill() const { write(std::vector<double>(whole.view().count(), 1 + world.rank()), whole); }

  void reduce(const Stream& stream = {}) const {
    world.reduce_scatter(whole, sums, {.stream = stream});
  }

  /// Also checks the sum.
  [[nodiscard]] Names launches_of_a_sum() const {
    const Names names = names_in(sim::launches_of([&] { reduce(); }));
    EXPECT_TRUE(holds(sums, std::vector<double>(kSlice, world.size() * (world.size() + 1) / 2.0)));
    return names;
  }

  Context context;
  Group world = context.world();
  Buffer whole = world.allocate(kSlice * world.size(), DType::bf16, {.symmetric = true});
  Buffer sums = context.allocate(kSlice, DType::f32);
};

class PeerSums : public testing::Test {
 protected:
  void SetUp() override { NEEDS_RANKS(size > 1); }

  void TearDown() override {
    EXPECT_EQ(sim::counts().peer_mappings, 0);
    EXPECT_EQ(sim::counts().memory_handles, 0);
  }

  ContextOptions options = on_tested_device();
  int rank = world_rank();
  int size = world_size();
  bool is_last = rank == size - 1;
};

TEST_F(PeerSums, AUnitOf400MegabytesTakesThreeLaunchesAndReadsEachByteOnce) {
  NEEDS_RANKS(size == 8);
  constexpr std::size_t kBytes = 400'000'000;
  options.gpu_peers = true;
  const Context context(MPI_COMM_WORLD, options);
  const Stream compute = context.make_stream("compute");
  context.world().connect(DType::bf16);
  sim::configure({.computes = false});
  Fsdp model(Mesh(context, {{"dp", kRest}}), {.precision = {DType::bf16}, .stream = compute});
  const Unit unit = model.add_unit("u");
  const Param weight = unit.add("w", {kBytes / 2});
  model.build();
  unit.gather();
  const std::vector<sim::Launch> launches = sim::launches_of([&] {
    unit.backward([&](const Pass& pass) { std::ignore = pass.grad_to_overwrite(weight); });
    model.finish_backward();
  });
  ASSERT_EQ(names_in(launches), (Names{"barrier", "reduce_from_peers", "barrier"}));

  // Each rank reads its own eighth of every rank's gradients, and writes only its shard's.
  std::set<const void*> read;
  for (const kernels::cuda::Footprint& run : launches[1].footprints) {
    EXPECT_EQ(run.bytes, run.writes ? kBytes / 8 * 2 : kBytes / 8);
    EXPECT_TRUE(run.writes ? run.begin == weight.shard_grad().data()
                           : read.insert(run.begin).second);
  }
  EXPECT_EQ(read.size(), 8U);
}

TEST_F(PeerSums, OtherMemoryIsCopiedOnceAndAnAllReduceEndsWithAGather) {
  const Gradients gradients(options);
  const Array<BFloat16> plain(gradients.context, Gradients::kSlice * size);
  const auto names_of = [](const std::function<void()>& action) {
    return names_in(sim::launches_of(action));
  };
  EXPECT_EQ(gradients.launches_of_a_sum(), (Names{"barrier", "reduce_from_peers", "barrier"}));
  EXPECT_EQ(names_of([&] { gradients.world.reduce_scatter(plain, gradients.sums); }),
            (Names{"copy_boxes", "barrier", "reduce_from_peers", "barrier"}));
  const View even = gradients.whole.view().slice(0, std::size_t{64} * size);
  EXPECT_EQ(names_of([&] { gradients.world.all_reduce(even, even); }),
            (Names{"barrier", "reduce_from_peers", "barrier", "ncclAllGather"}));
}

TEST_F(PeerSums, EitherBarrierIsMissedIfItIsDropped) {
  const auto races_without = [&](int dropped) {
    const sim::Findings findings;
    const Gradients gradients(on_tested_device());
    MPI_Barrier(MPI_COMM_WORLD);
    sim::drop_kernels([dropped, barriers = 0](const std::string& name) mutable {
      return name == "barrier" && barriers++ == dropped;
    });
    gradients.reduce();
    gradients.fill();
    MPI_Barrier(MPI_COMM_WORLD);
    // Of two accesses, the later one finds the race, on whichever rank that is.
    int found = findings.text().find("a race between GPUs") != std::string::npos ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, &found, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    return found == 1;
  };
  EXPECT_TRUE(races_without(0));
  EXPECT_TRUE(races_without(1));
  EXPECT_FALSE(races_without(2));
}

TEST_F(PeerSums, AGroupThatFailsItsCheckSaysWhyOnceAndUsesNccl) {
  const auto expect_fallback = [&](const std::string& cause, const std::function<void()>& fault) {
    SCOPED_TRACE(cause);
    const ContextOptions brief = on_tested_device({.timeout = std::chrono::seconds(4)});
    const sim::Findings ignored;
    if (is_last) fault();
    testing::internal::CaptureStderr();
    const Gradients gradients(brief);
    std::ignore = gradients.world.split(0, -rank);
    const std::string log = testing::internal::GetCapturedStderr();
    sim::drop_kernels(nullptr);
    EXPECT_EQ(std::ranges::count(log, '\n'), rank == 0 ? 1 : 0) << log;
    EXPECT_TRUE(rank != 0 || mentions(log, {"cannot read each other's memory", cause}));
    EXPECT_EQ(gradients.launches_of_a_sum(), (Names{"ncclSend/ncclRecv", "reduce"}));
  };
  const std::string last = "rank " + std::to_string(size - 1);
  for (const char* call : {"cuMemRetainAllocationHandle", "cuMemImport", "cuMemSetAccess"})
    expect_fallback(last + ": " + call, [&] { sim::inject(call, 101); });
  const auto dropping = [](const char* kernel) {
    return [=] { sim::drop_kernels([=](const std::string& name) { return name == kernel; }); };
  };
  expect_fallback(last + " got a wrong sum", dropping("reduce_from_peers"));
  if (size == 2) expect_fallback("did not see rank 1 enter a barrier", dropping("barrier"));
}

TEST_F(PeerSums, ABufferThatCannotBeMappedIsCopied) {
  Gradients gradients(options);
  if (is_last) sim::inject("cuMemMap", 2);
  testing::internal::CaptureStderr();
  gradients.whole =
      gradients.world.allocate(Gradients::kSlice * size, DType::bf16, {.symmetric = true});
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_TRUE(rank != 0 || mentions(log, {"their sums copy it first", "cuMemMap failed"}));
  gradients.fill();
  EXPECT_EQ(gradients.launches_of_a_sum().front(), "copy_boxes");
}

TEST_F(PeerSums, DroppedBuffersAreUnmapped) {
  const Gradients gradients(options);
  for (int turn = 0; turn < 5; ++turn) {
    std::ignore = gradients.world.allocate(10, DType::f32, {.symmetric = true});
    // The staging memory, the gradients and the latest buffer.
    EXPECT_EQ(sim::counts().peer_mappings, 3 * (size - 1));
  }
}

TEST_F(PeerSums, RanksThatPassDifferentBuffersGetAMismatch) {
  sim::configure({.mismatch = sim::Mismatch::wrong_data});
  const Gradients gradients(options);
  const Array<BFloat16> plain(gradients.context, Gradients::kSlice * size);
  MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"the same slice of a symmetric buffer"}, [&] {
    gradients.world.reduce_scatter(is_last ? View(plain) : View(gradients.whole), gradients.sums);
  }));
}

TEST_F(PeerSums, ABarrierEndsWithOrWithoutAWatchdogAndALatePeerTrustsNothing) {
  NEEDS_RANKS(size == 2);
  for (const ProgressMode progress : {ProgressMode::automatic, ProgressMode::caller}) {
    const Gradients gradients(on_tested_device({.timeout = kTimeout, .progress = progress}));
    const Stream side = gradients.context.make_stream("side");
    gradients.world.set_timeout(std::chrono::milliseconds(500));
    if (rank == 0) {
      gradients.reduce(side);
      EXPECT_EQ(cudaStreamSynchronize(cuda::native(side)), cudaSuccess);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) {
      // Rank 0 has entered the first barrier, but has given it up.
      EXPECT_TRUE(
          fails(ErrorCode::timeout, {"did not finish on the GPU"}, [&] { gradients.reduce(); }));
    } else {
      const bool has_watchdog = progress != ProgressMode::caller;
      EXPECT_TRUE(fails(ErrorCode::timeout,
                        {"reduce_scatter", has_watchdog ? "within 0.5 s" : "it waited for rank 1"},
                        [&] { side.synchronize(); }));
    }
    MPI_Barrier(MPI_COMM_WORLD);
  }
}

}  // namespace
}  // namespace meshard::test
