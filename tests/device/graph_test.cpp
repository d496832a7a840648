// CUDA graphs, as a user sees them.

#include <cmath>
#include <numeric>
#include <ranges>

#include "device/training.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

testing::AssertionResult is_misuse(std::initializer_list<std::string> parts,
                                   const std::function<void()>& action) {
  return fails(ErrorCode::misuse, parts, action);
}

using PlacedGraphs = Placed;

TEST_P(PlacedGraphs, ReplayCollectivesOnNewInputs) {
  // Several pieces, if the staging memory is small.
  constexpr std::size_t kSlice = 20'000;
  const Stream stream = context.make_stream("s");
  const Buffer gradients = world.allocate(kSlice * size, DType::bf16, {.symmetric = true});
  const Array<float> sums(context, kSlice);
  const Array<float> gathered(context, kSlice * size);
  const Array<float> uneven(context, (size * (size + 1)) / 2);
  const Array<float> from_left(context, 1);
  std::vector<std::size_t> counts(size);
  std::iota(counts.begin(), counts.end(), 1);
  const std::uint64_t calls_before = world.counters().calls;
  const Graph graph = context.capture(stream, "sums", [&] {
    world.all_gather_v(sums.slice(0, rank + 1), uneven, counts, {stream});
    world.reduce_scatter(gradients, sums, {.stream = stream});
    world.all_gather(sums, gathered, {stream});
    world.exchange(sums.slice(0, 1), (rank + 1) % size, from_left, (rank + size - 1) % size,
                   {stream});
  });
  EXPECT_EQ(gathered.get(), std::vector<float>(kSlice * size)) << "capturing runs nothing";

  float last_sum = 0;
  for (int turn = 1; turn <= 3; ++turn) {
    write(std::vector<double>(kSlice * size, turn + rank), gradients);
    graph.launch();
    stream.synchronize();
    EXPECT_EQ(uneven.get().back(), last_sum);
    last_sum = static_cast<float>((size * turn) + (size * (size - 1) / 2.0));
    EXPECT_EQ(gathered.get(), std::vector(kSlice * size, last_sum));
    EXPECT_EQ(from_left.get()[0], last_sum);
    // An ordinary call between the launches, with other uneven slices.
    world.all_gather_v(sums.slice(0, 1), gathered.slice(0, size),
                       std::vector<std::size_t>(size, 1));
  }
  EXPECT_EQ(world.counters().calls - calls_before, (4 * 4) + 3U);
}

TEST_P(PlacedGraphs, ReplayHalosAndScans) {
  const Mesh line(context, {{"x", kRest}});
  const DistTensor field(line, {size}, DType::f32, {{"x"}}, {.ghosts = {{1}, {true}}});
  const HaloExchange halo(field);
  const Array<float> prefix(context, 1);
  const Stream stream = context.make_stream("s");
  const Graph graph = context.capture(stream, "step", [&] {
    halo.begin_fill(field, {stream});
    world.scan(field.storage().slice(0, 1), prefix, {.stream = stream});
    halo.finish({stream});
    halo.add(field, {stream});
  });
  for (const double value : {1, 2, 3}) {
    write(std::vector<double>{0, value, 0}, field.storage_with_ghosts().slice(0, 3));
    graph.launch();
    stream.synchronize();
    EXPECT_TRUE(holds(field.storage_with_ghosts().slice(0, 3), {value, 3 * value, value}));
    EXPECT_EQ(prefix.get()[0], value * (rank + 1));
    halo.fill(field);
  }
}

TEST_P(PlacedGraphs, TrainToTheBitsOfOrdinaryStepsWithALearningRateThatChanges) {
  const bool is_hybrid = size == 4 || size == 6;
  const Mesh mesh(context, {{"copies", is_hybrid ? 2 : 1}, {"dp", kRest}});
  const FsdpOptions options{.shard = {"dp"}, .replicate = {"copies"}, .precision = {DType::bf16}};
  Training ordinary(context, mesh, options);
  Training captured(context, mesh, options);
  const Graph graph = context.capture(captured.stream, "step", [&] { captured.step(); });
  const GradNorm norm_of_graph = captured.norm;
  for (int step = 1; step <= 6; ++step) {
    for (Training* each : {&ordinary, &captured}) each->optimizer->set_learning_rate(0.1 / step);
    ordinary.step();
    // Ordinary steps and forward passes may come between the launches.
    step == 3 ? captured.step() : graph.launch();
    if (step == 4) captured.forward();
    if (step % 2 == 0) continue;
    const double norm = (step == 3 ? captured.norm : norm_of_graph).get();
    EXPECT_NEAR(norm, ordinary.norm.get(), 1e-9);
  }
  EXPECT_EQ(captured.shards(), ordinary.shards());
  // No gathered copy outlives the launch that changed its weight.
  for (Training* each : {&ordinary, &captured}) {
    each->units.back().forward([&](const Pass& pass) {
      cast(pass.value(each->weights.back()), each->activations, {each->stream});
    });
    each->stream.synchronize();
  }
  EXPECT_EQ(captured.activations.get(), ordinary.activations.get());
}

TEST_P(PlacedGraphs, ReplayQuantizedGathersAndMuon) {
  NEEDS_RANKS(size <= 3);
  const Stream stream = context.make_stream("compute");
  const auto trained = [&](bool is_captured) {
    Fsdp model(flat_mesh(context), {.precision = {.stored = DType::bf16, .quantize = true},
                                    .prefetch = 0,
                                    .stream = stream,
                                    .order = SumOrder::ordered,
                                    .reshard_within_node = true});
    const std::array units = {model.add_unit("a"), model.add_unit("b")};
    const std::vector<Param> params = {units[0].add("w", {18, 18}), units[1].add("w", {18, 18})};
    model.build();
    for (const Param& param : params) param.fill_normal(1);
    // It stands in for a product, since it only enqueues.
    Muon muon(params, {[&](const MatrixProduct& product) {
                cast(product.right, product.output, {stream});
              }},
              {.learning_rate = 0.1, .iterations = 1});
    const auto step = [&] {
      for (const Unit& unit : units) unit.forward([](const Pass& /*pass*/) {});
      for (const int index : {1, 0}) {
        const Pass pass = units[index].begin_backward();
        cast(pass.value(params[index]), pass.grad(params[index]), {stream});
        units[index].end_backward();
      }
      model.finish_backward();
      muon.step();
    };
    const Graph graph = is_captured ? context.capture(stream, "step", step) : Graph();
    for (int number = 0; number < 3; ++number) is_captured ? graph.launch() : step();
    stream.synchronize();
    muon.edit_options(params[0], [](MuonOptions& own) { own.iterations = 2; });
    if (is_captured) {
      EXPECT_TRUE(is_misuse({"Muon's iteration was changed"}, [&] { graph.launch(); }));
    }
    return read(params[0].shard());
  };
  EXPECT_EQ(trained(true), trained(false));
}

// By its own default, NCCL would register only one of the two kinds in a graph.
TEST_P(PlacedGraphs, MoveAndAddBetweenOwnMemoryAndTheGroups) {
  constexpr std::size_t kSlice = 9000;
  const Stream stream = context.make_stream("s");
  const Array<BFloat16> own(context, kSlice * size);
  const Buffer dealt = world.allocate(kSlice * size, DType::bf16);
  const Array<float> sums(context, kSlice * size);
  const View own_sums = sums.slice(kSlice * rank, kSlice);
  const Graph graph = context.capture(stream, "moves", [&] {
    world.all_to_all(own, dealt, {stream});
    world.reduce_scatter(own, own_sums, {.stream = stream});
    world.gather(own_sums, rank == 0 ? View(sums) : sums.slice(0, 0), 0, {stream});
  });
  std::vector<double> terms;
  std::vector<double> from_each;
  std::vector<double> totals;
  for (int other = 0; other < size; ++other) {
    terms.insert(terms.end(), kSlice, (10 * other) + rank);
    from_each.insert(from_each.end(), kSlice, (10 * rank) + other);
    totals.insert(totals.end(), kSlice, (10 * other * size) + (size * (size - 1) / 2.0));
  }
  write(terms, own);
  graph.launch();
  stream.synchronize();
  EXPECT_TRUE(holds(dealt, from_each));
  EXPECT_TRUE(rank != 0 || holds(sums, totals));
}

RUN_IN_ALL_PLACEMENTS(PlacedGraphs);

class Graphs : public WithContext {
 protected:
  Graph capture(const std::function<void()>& work) {
    return context.capture(training.stream, "g", work);
  }

  /// Takes one step of `training`, and expects what that many steps of a new model give.
  void expect_step_number(int steps) {
    training.step();
    Training ordinary(context, mesh);
    for (int step = 0; step < steps; ++step) ordinary.step();
    EXPECT_EQ(training.shards(), ordinary.shards());
  }

  Mesh mesh = flat_mesh(context);
  Training training{context, mesh};
};

TEST_F(Graphs, MayHoldPartsOfAStepButRunOnlyWhereTheyFit) {
  const Graph passes = capture([&] { training.passes(); });
  passes.launch();
  const Graph update = capture([&] { training.update(); });
  const std::string misfit = "gradients are at another point of a step";
  EXPECT_TRUE(is_misuse({"a launch of graph \"g\"", misfit}, [&] { passes.launch(); }));
  update.launch();
  EXPECT_TRUE(is_misuse({misfit}, [&] { update.launch(); }));
  passes.launch();
  training.update();
  training.passes();
  update.launch();
  expect_step_number(4);
}

TEST_F(Graphs, RefuseALaunchAfterAChangeThatTheyWouldIgnore) {
  Sgd sgd(training.model, {.learning_rate = 0.1});
  const Graph step = capture([&] { training.step(); });
  const Graph with_sgd = capture([&] {
    training.passes();
    sgd.step();
  });
  training.weights[1].set_trainable(false);
  EXPECT_TRUE(is_misuse({"frozen or unfrozen"}, [&] { step.launch(); }));
  training.weights[1].set_trainable(true);
  training.model.set_grad_divisor(1000);
  EXPECT_TRUE(is_misuse({"divisor was changed"}, [&] { step.launch(); }));
  training.model.set_grad_divisor(size);
  {
    const LossScaler scaler(training.model);
    EXPECT_TRUE(is_misuse({"LossScaler"}, [&] { step.launch(); }));
    EXPECT_TRUE(is_misuse({"LossScaler"}, [&] { capture([&] { training.passes(); }); }));
  }
  sgd.edit_options(training.weights[0], [](SgdOptions& options) { options.momentum = 0.9; });
  EXPECT_TRUE(is_misuse({"momentum was turned on or off"}, [&] { with_sgd.launch(); }));
  EXPECT_TRUE(is_misuse({"first step after unfreezing or turning on momentum"},
                        [&] { capture([&] { sgd.step(); }); }));
  training.model.set_grad_sync(GradSync::shards);
  EXPECT_TRUE(is_misuse({"another GradSync"}, [&] { step.launch(); }));
  training.model.set_grad_sync(GradSync::all);
  training.units[2].gather();
  EXPECT_TRUE(is_misuse({"unit \"2\" is held by Unit::gather"}, [&] { step.launch(); }));
  training.units[2].release();
  step.launch();
  expect_step_number(2);
  training.optimizer.reset();
  EXPECT_TRUE(is_misuse({"optimizer has been destroyed"}, [&] { step.launch(); }));
}

TEST_F(Graphs, RefuseWhatCannotBeCapturedAndTheModelGoesOn) {
  const Stream other = context.make_stream("other");
  const Event event = context.make_event();
  const View values = training.activations;
  const std::vector<std::pair<std::string, std::function<void()>>> calls = {
      {"set_learning_rate came inside", [&] { training.optimizer->set_learning_rate(1); }},
      {"set_grad_divisor came inside", [&] { training.model.set_grad_divisor(7); }},
      {"set_trainable came inside", [&] { training.weights[0].set_trainable(false); }},
      {"a parameter's fill came inside", [&] { training.weights[0].fill_normal({1}); }},
      {"a save or load came inside", [&] { std::ignore = training.model.state_entries(); }},
      {"a save or load came inside", [&] { std::ignore = training.optimizer->state_entries(); }},
      {"the first clip_grad_norm of several models or stages",
       [&] { training.model.clip_grad_norm(1, {.across = world}); }},
      {"the first sum_shared_grad", [&] { training.model.sum_shared_grad("0.w", world); }},
      {"before its graph was launched", [&] { std::ignore = training.norm.get(); }},
      {"Stream::synchronize came inside", [&] { training.stream.synchronize(); }},
      {"an allocation came inside", [&] { std::ignore = context.allocate(1, DType::f32); }},
      {"an allocation came inside", [&] { std::ignore = world.allocate(1, DType::f32); }},
      {"a non-blocking call came inside", [&] { std::ignore = world.iall_reduce(values, values); }},
      {"Context::capture came inside", [&] { capture([] {}); }},
      {"so the graph would lack it", [&] { world.all_reduce(values, values); }},
      {"on stream \"other\" inside a capture",
       [&] { world.all_reduce(values, values, {{}, other}); }},
      {"call Fsdp::finish_backward", [&] { training.units[0].backward([](const Pass&) {}); }},
      {"GradNorm::get, came inside",
       [&] {
         training.stream.record(event);
         event.synchronize();
       }},
      {"has not waited for",
       [&] {
         training.stream.record(event);
         other.wait(event);
         cast(training.data, values, {other});
       }},
      {"the user's", [&] {
         training.model.set_grad_sync(GradSync::shards);
         training.units[1].backward(
             [](const Pass&) { throw Error(ErrorCode::misuse, "the user's"); });
       }}};
  for (const auto& call : calls) {
    EXPECT_TRUE(is_misuse({call.first}, [&] {
      capture([&] {
        training.step();
        call.second();
      });
    }));
  }
  EXPECT_TRUE(is_misuse({"so the graph would lack it"}, [&] {
    std::ignore = context.capture(other, "g", [&] { training.step(); });
  }));
  const Stream on_host = context.make_stream("host", {.device = Device::host});
  EXPECT_TRUE(
      refused({"is a host stream"}, [&] { std::ignore = context.capture(on_host, "g", [] {}); }));
  EXPECT_TRUE(is_misuse({"an empty handle"}, [] { Graph().launch(); }));
  expect_step_number(1);
}

// A later launch would find another unit in that memory, or its gradient would be taken for zero.
TEST_F(Graphs, RefuseTheMemoryOfAPassThatTheyDoNotHold) {
  const Unit& unit = training.units[1];
  const Param& weight = training.weights[1];
  unit.gather();
  EXPECT_TRUE(is_misuse({"held by Unit::gather outside the graph"},
                        [&] { capture([&] { std::ignore = weight.gathered().local(); }); }));
  unit.release();
  unit.backward([&](const Pass& pass) {
    EXPECT_TRUE(is_misuse({"Pass::value", "began inside a pass"},
                          [&] { capture([&] { std::ignore = pass.value(weight); }); }));
    EXPECT_TRUE(is_misuse({"Pass::grad_to_overwrite", "began inside a pass"},
                          [&] { capture([&] { std::ignore = pass.grad_to_overwrite(weight); }); }));
  });
  training.model.zero_grad();
  expect_step_number(1);
}

TEST_F(Graphs, RefuseAnUpdateOfOtherGradientsThanTheyWereCapturedFor) {
  training.passes();
  const Graph update = capture([&] { training.update(); });
  update.launch();
  for (const Unit& unit : training.units | std::views::reverse) unit.backward([](const Pass&) {});
  training.model.finish_backward();
  EXPECT_TRUE(is_misuse({"asked for other parameters' gradients"}, [&] { update.launch(); }));
}

TEST_F(Graphs, ReportASkippedStepAtTheEventsBehindIt) {
  const Event after = context.make_event();
  const Graph step = capture([&] {
    training.step();
    training.stream.record(after);
  });
  write(std::vector<double>(Training::kWidth, kInfinity), training.data);
  step.launch();
  EXPECT_FALSE(std::isfinite(training.norm.get()));
  EXPECT_TRUE(
      fails(ErrorCode::not_finite, {"1 earlier optimizer step"}, [&] { after.synchronize(); }));
}

TEST_F(Graphs, ReportTheStepsThatTheySkipped) {
  const Graph step = capture([&] { training.step(); });
  const std::vector<double> before = training.shards();
  if (rank == 0) write(std::vector<double>(Training::kWidth, kInfinity), training.data);
  for (int launch = 0; launch < 3; ++launch) step.launch();
  EXPECT_TRUE(fails(ErrorCode::not_finite, {"\"3.w\" is not finite", "3 earlier optimizer steps"},
                    [&] { training.stream.synchronize(); }));
  EXPECT_EQ(training.shards(), before);
}

TEST_F(Graphs, KeepTheirNormApartFromOtherNorms) {
  const Graph step = capture([&] { training.step(); });
  const GradNorm of_graph = training.norm;
  std::vector<GradNorm> of_zeros;
  of_zeros.reserve(64);
  while (of_zeros.size() < 64) of_zeros.push_back(training.model.clip_grad_norm(1));
  step.launch();
  EXPECT_GT(of_graph.get(), 1);
  for (const GradNorm& norm : of_zeros) EXPECT_EQ(norm.get(), 0);
}

TEST_F(Graphs, OrderOtherStreamsThroughEventsAndKeepTheirBuffers) {
  const Stream loader = context.make_stream("loader");
  const Event loaded = context.make_event();
  const Event summed = context.make_event();
  const Array<float> batch(context, 5);
  const Array<float> sums(context, 5);
  const std::array batches = {Array<float>(context, 5, 1), Array<float>(context, 5, 2)};
  const std::array results = {Array<float>(context, 5), Array<float>(context, 5)};
  Buffer scratch = world.allocate(5, DType::bf16, {.symmetric = true});
  const Graph graph = capture([&] {
    training.stream.wait(loaded);
    cast(batch, scratch, {training.stream});
    world.all_reduce(scratch, sums, {.stream = training.stream});
    training.stream.record(summed);
  });
  scratch = world.allocate(5, DType::bf16, {.symmetric = true});
  scratch = world.allocate(5, DType::bf16, {.symmetric = true});
  for (const int turn : {0, 1}) {
    cast(batches.at(turn), batch, {loader});
    loader.record(loaded);
    graph.launch();
    loader.wait(summed);
    cast(sums, results.at(turn), {loader});
  }
  loader.synchronize();
  EXPECT_EQ(results[0].get()[4], size);
  EXPECT_EQ(results[1].get()[4], 2 * size);
}

TEST_F(Graphs, ReplayARedistribution) {
  const Shape shape = {12, 12};
  const DistTensor rows(mesh, shape, DType::f32, {Shard(0)});
  const DistTensor columns(mesh, shape, DType::f32, {Shard(1)});
  Graph graph;
  {
    const Redistribution plan(rows, columns);
    graph = capture([&] { plan.run(rows, columns, {.stream = training.stream}); });
  }
  std::ignore = world.allocate(1, DType::f32);
  const DistTensor expected(mesh, shape, DType::f32, {Shard(1)});
  for (const std::uint64_t seed : {1, 2}) {
    for (const DistTensor* tensor : {&rows, &expected}) tensor->fill_normal({seed});
    graph.launch();
    training.stream.synchronize();
    EXPECT_TRUE(holds(columns.local(), read(expected.local())));
  }
}

TEST(GraphsContext, EndsBeforeItsGraph) {
  end_shared_context();
  Graph graph;
  {
    const Context context(MPI_COMM_WORLD, on_tested_device());
    const Stream stream = context.make_stream("s");
    const Array<float> values(context, 5);
    graph = context.capture(
        stream, "g", [&] { context.world().all_reduce(values, values, {.stream = stream}); });
    graph.launch();
  }
  EXPECT_TRUE(is_misuse({"has ended"}, [&] { graph.launch(); }));
}

}  // namespace
}  // namespace meshard::test
