// The order of a step's work on the GPU, as the simulator sees it.

#include <algorithm>

#include "fsdp/helpers.hpp"
#include "meshard/cuda.hpp"
#include "simulator/simulator.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

/// What the application is doing.
enum class Phase { passes, own_collective, finish_backward, optimizer };

/// Four units whose passes only enqueue a cast, so that the host orders nothing.
struct Network {
  static constexpr int kUnits = 4;

  Network(const Context& context, FsdpOptions options)
      // In another order, so that it does not share the model's communicators.
      : world(context.world().split(0, -context.rank())),
        activations(context, 600),
        stream(options.stream = context.make_stream("compute")),
        model(flat_mesh(context), options) {
    for (int index = 0; index < kUnits; ++index) {
      units.push_back(model.add_unit(std::to_string(index)));
      weights.push_back(units.back().add("w", {600}));
      for (const char* unused : {"a", "b"}) std::ignore = units.back().add(unused, {5});
    }
    model.build();
    world.connect(DType::f32);
    optimizer = std::make_unique<AdamW>(model);
  }

  void forward(int index) {
    units[index].forward([&](const Pass& pass) {
      cast(pass.value(weights[index]), activations, {stream});
      if (!with_own_collective) return;
      phase = Phase::own_collective;
      world.all_reduce(activations, activations, {.stream = stream});
      phase = Phase::passes;
    });
  }

  void step() {
    phase = Phase::passes;
    for (int index = 0; index < kUnits; ++index) forward(index);
    for (int index = kUnits - 1; index >= 0; --index) {
      units[index].backward([&](const Pass& pass) {
        cast(pass.value(weights[index]), pass.grad_to_overwrite(weights[index]), {stream});
      });
    }
    phase = Phase::finish_backward;
    model.finish_backward();
    phase = Phase::optimizer;
    model.clip_grad_norm(1);
    optimizer->step();
  }

  /// Leaves a prefetch that no pass uses.
  void half_step() {
    phase = Phase::passes;
    forward(0);
    phase = Phase::optimizer;
    optimizer->step();
  }

  Group world;
  Array<float> activations;
  Stream stream;
  Fsdp model;
  std::vector<Unit> units;
  std::vector<Param> weights;
  std::unique_ptr<AdamW> optimizer;
  bool with_own_collective = false;
  Phase phase = Phase::passes;
};

/// The simulator's numbers for the streams of the newest model.
struct Streams {
  explicit Streams(const Network& network)
      : compute(sim::number_of(cuda::native(network.stream))) {}

  int compute;
  int gather = sim::streams_made() - 2;
  int reduce = sim::streams_made() - 1;
};

std::vector<sim::Launch> those_of(std::vector<sim::Launch> launches, int stream,
                                  std::string_view name) {
  std::erase_if(launches, [&](const sim::Launch& launch) {
    return launch.stream != stream || !launch.name.starts_with(name);
  });
  return launches;
}

bool overlap(const sim::Launch& first, const sim::Launch& second) {
  return !first.follows(second) && !second.follows(first);
}

using GpuOffload = WithContext;

TEST_F(GpuOffload, CopiesRunBesideThePassesAndTheHostTakesTheStep) {
  Network plain(context, {.precision = {DType::bf16}});
  Network network(context, {.precision = {DType::bf16}, .offload = true});
  const Streams streams(network);
  for (const Network* each : {&plain, &network}) {
    for (const Param& weight : each->weights) weight.fill_normal(1);
  }
  const std::vector<sim::Launch> launches = sim::launches_of([&] { network.step(); });
  const std::vector<sim::Launch> passes = those_of(launches, streams.compute, "cast");
  const std::vector<sim::Launch> uploads = those_of(launches, streams.gather, "a copy");
  const std::vector<sim::Launch> downloads = those_of(launches, streams.reduce, "a copy");
  ASSERT_EQ(passes.size(), 8U);
  ASSERT_EQ(uploads.size(), 6U);
  ASSERT_EQ(downloads.size(), 4U);
  for (int unit = 1; unit < Network::kUnits; ++unit) {
    EXPECT_TRUE(overlap(uploads[unit], passes[unit - 1])) << unit;
    EXPECT_TRUE(overlap(downloads[unit - 1], passes[Network::kUnits + unit])) << unit;
  }
  EXPECT_TRUE(those_of(launches, streams.compute, "adamw").empty());

  plain.step();
  plain.stream.synchronize();
  for (int unit = 0; unit < Network::kUnits; ++unit) {
    EXPECT_EQ(network.weights[unit].shard().device(), Device::host);
    EXPECT_EQ(read(network.weights[unit].shard()), read(plain.weights[unit].shard()));
  }
  EXPECT_TRUE(fails(ErrorCode::misuse, {"offloaded model cannot be part of a CUDA graph"}, [&] {
    std::ignore = context.capture(network.stream, "step", [&] { network.step(); });
  }));
  EXPECT_TRUE(refused({"only some are offloaded"}, [&] {
    Fsdp other(flat_mesh(context), {.stream = network.stream});
    other.build();
    clip_grad_norm({&network.model, &other}, 1);
  }));
}

TEST_F(GpuOffload, StagesThatDisagreeOnItGetAnError) {
  NEEDS_RANKS(size > 1);
  Fsdp stage(Mesh(context, {{"pp", kRest}, {"dp", 1}}).submesh({"dp"}), {.offload = rank == 0});
  stage.build();
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"offload is on", "offload is off"},
                    [&] { stage.clip_grad_norm(1, {.across = world}); }));
}

using GpuMuon = WithContext;

TEST_F(GpuMuon, NeitherAllocatesNorWaitsFromTheFirstStepOn) {
  Fsdp model(flat_mesh(context));
  const Unit unit = model.add_unit("u");
  const std::vector<Param> params = {unit.add("a", {20, 30}), unit.add("b", {3, 9, 7})};
  model.build();
  Muon muon(params, {[](const MatrixProduct& /*product*/) {}});
  const sim::Counts before = sim::counts();
  model.finish_backward();
  muon.step();
  EXPECT_EQ(sim::counts().allocations, before.allocations);
  EXPECT_EQ(sim::counts().host_waits, before.host_waits);
}

using GpuSteps = Placed;

TEST_P(GpuSteps, NeitherAllocateNorWaitFromTheFirstOn) {
  for (const FsdpOptions& options : {FsdpOptions{},
                                     {.precision = {DType::bf16}},
                                     {.precision = {.quantize = true},
                                      .order = SumOrder::ordered,
                                      .reshard_within_node = true}}) {
    Network network(context, options);
    network.with_own_collective = true;
    const sim::Counts before = sim::counts();
    for (int step = 0; step < 3; ++step) network.step();
    const sim::Counts after = sim::counts();
    EXPECT_EQ(after.allocations, before.allocations);
    EXPECT_EQ(after.host_waits, before.host_waits);
    network.stream.synchronize();
    EXPECT_GT(sim::counts().host_waits, before.host_waits);
  }
}

RUN_IN_ALL_PLACEMENTS(GpuSteps);

using GpuSchedule = WithContext;

TEST_F(GpuSchedule, GathersAndReductionsOverlapCompute) {
  NEEDS_RANKS(size > 1);
  Network network(context, {.precision = {DType::bf16}});
  const Streams streams(network);
  const std::vector<sim::Launch> step = sim::launches_of([&] { network.step(); });
  // Passes 0 to 3 forward and 3 to 0 backward; gathers 0 to 3, 1, 0; reductions 3 to 0.
  const auto passes = those_of(step, streams.compute, "cast");
  const auto gathers = those_of(step, streams.gather, "nccl");
  const auto reductions = those_of(step, streams.reduce, "nccl");
  ASSERT_EQ(std::tuple(passes.size(), gathers.size(), reductions.size()), std::tuple(8U, 6U, 4U));
  for (const auto& [gather, pass] : {std::pair{1, 0}, {2, 1}, {3, 2}, {4, 5}, {5, 6}}) {
    EXPECT_TRUE(overlap(gathers[gather], passes[pass])) << "gather " << gather;
  }
  for (int turn = 0; turn < 3; ++turn) EXPECT_TRUE(overlap(reductions[turn], passes[5 + turn]));

  std::vector<sim::Launch> collectives = step;
  std::erase_if(collectives,
                [](const sim::Launch& each) { return !each.name.starts_with("nccl"); });
  for (std::size_t next = 1; next < collectives.size(); ++next) {
    EXPECT_TRUE(collectives[next].follows(collectives[next - 1]));
  }
}

TEST_F(GpuSchedule, ASkippedStepTakesNoWaitAndIsReportedOnceByTheFirstWaitBehindIt) {
  NEEDS_RANKS(size <= 3);
  Network network(context, {});
  const auto is_reported = [](const std::string& steps, const std::function<void()>& wait) {
    return fails(ErrorCode::not_finite, {"\"2.w\" is not finite", steps}, wait);
  };
  // The gradients are copies of the weights.
  network.weights[2].fill([](Index /*at*/) { return kInfinity; });
  const Event before = context.make_event();
  const Event behind = context.make_event();
  network.stream.record(before);
  const sim::Counts counts = sim::counts();
  for (int step = 0; step < 70; ++step) network.step();
  EXPECT_EQ(sim::counts().host_waits, counts.host_waits);
  network.stream.record(behind);
  context.make_stream("other").synchronize();
  before.synchronize();
  EXPECT_TRUE(is_reported("70 earlier optimizer steps", [&] { behind.synchronize(); }));
  network.stream.synchronize();

  // A norm waits for the steps before it, whether or not later ones are done.
  const GradNorm earlier = network.model.clip_grad_norm(1);
  network.step();
  const GradNorm later = network.model.clip_grad_norm(1);
  network.step();
  std::ignore = context.allocate(1, DType::f32);
  EXPECT_EQ(earlier.get(), 0);
  EXPECT_TRUE(is_reported("1 earlier optimizer step ", [&] { std::ignore = later.get(); }));
  EXPECT_TRUE(is_reported("1 earlier optimizer step ", [&] { network.stream.synchronize(); }));

  network.step();
  network.optimizer.reset();
  EXPECT_TRUE(is_reported("1 earlier", [&] { context.close(); }));
}

TEST_F(GpuSchedule, AUnitTakesOneLaunchOfEachKernel) {
  Network network(context, {.precision = {DType::bf16}});
  const Streams streams(network);
  const std::vector<sim::Launch> step = sim::launches_of([&] { network.step(); });
  EXPECT_EQ(those_of(step, streams.gather, "cast").size(), 6U);
  EXPECT_EQ(those_of(step, streams.reduce, size > 1 ? "reduce" : "cast").size(), 4U);
  EXPECT_EQ(those_of(step, streams.compute, "a memset").size(),
            4U + 2);  // And those of the norm and the check.
  for (const char* kernel : {"measure", "clip", "inspect", "plan_updates", "adamw"}) {
    EXPECT_EQ(those_of(step, streams.compute, kernel).size(), 1U) << kernel;
  }
}

/// One kind of event wait, and a run that needs it.
struct Wait {
  std::string name;
  int Streams::* waiting;
  int Streams::* recording;
  Phase phase;
  std::string finding = "a race";
  void (Network::*run)() = &Network::step;
  bool reshard = true;

  friend std::ostream& operator<<(std::ostream& out, const Wait& wait) { return out << wait.name; }
};

class DroppedWait : public testing::WithParamInterface<Wait>, public WithContext {
 protected:
  std::string findings_of_two_runs(bool drop) {
    const Wait& wait = GetParam();
    const sim::Findings findings;
    Network network(
        context, {.precision = {DType::bf16, DType::f32}, .reshard_after_forward = wait.reshard});
    network.with_own_collective = wait.phase == Phase::own_collective;
    const Streams streams(network);
    sim::drop_waits([&](int waiting, int recording) {
      return drop && network.phase == wait.phase && waiting == streams.*wait.waiting &&
             recording == streams.*wait.recording;
    });
    for (int run = 0; run < 2; ++run) (network.*wait.run)();
    sim::drop_waits(nullptr);
    return findings.text();
  }
};

TEST_P(DroppedWait, IsCaught) {
  NEEDS_RANKS(size > 1 || GetParam().phase != Phase::own_collective);
  EXPECT_EQ(findings_of_two_runs(/*drop=*/false), "");
  EXPECT_TRUE(mentions(findings_of_two_runs(/*drop=*/true), {GetParam().finding}));
}

INSTANTIATE_TEST_SUITE_P(
    , DroppedWait,
    testing::Values(
        Wait{"GatherForTheSlotsLastReader", &Streams::gather, &Streams::compute, Phase::passes},
        // With a slot for each unit, only the shards are left to race for.
        Wait{"GatherForTheOptimizer", &Streams::gather, &Streams::compute, Phase::passes,
             "reads what adamw", &Network::step, false},
        Wait{"PassForItsGather", &Streams::compute, &Streams::gather, Phase::passes},
        Wait{"ReductionForItsPass", &Streams::reduce, &Streams::compute, Phase::passes},
        // With resharding, the gathers between would carry this order along.
        Wait{"PassForItsGradientSlot", &Streams::compute, &Streams::reduce, Phase::passes, "a race",
             &Network::step, false},
        Wait{"NormForTheLastReductions", &Streams::compute, &Streams::reduce,
             Phase::finish_backward, "a race: measure"},
        Wait{"OptimizerForAnUnusedPrefetch", &Streams::compute, &Streams::gather, Phase::optimizer,
             "a race: adamw", &Network::half_step},
        Wait{"OwnCollectiveForTheLaunchBefore", &Streams::compute, &Streams::gather,
             Phase::own_collective, "in no order with the last launch on another communicator"}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace meshard::test
