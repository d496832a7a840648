// What a state dict can hold.

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"

namespace meshard::test {
namespace {

class States : public WithContext {
 protected:
  SharedFolder folder;
  std::filesystem::path path = folder / "c";
  StateDict state{world};
};

TEST_F(States, ExtraStateComesBackAtItsSavedSize) {
  Bytes scales = bytes_of(std::string(2322, 'x'));
  Bytes nothing;
  state.add_extra("model", "h.0.mlp", extra_in(scales));
  state.add_extra("data", "loader", extra_in(nothing));
  save(state, path);
  scales = nothing = bytes_of("1234");
  load(state, path);
  EXPECT_EQ(scales, bytes_of(std::string(2322, 'x')));
  EXPECT_TRUE(nothing.empty());
  EXPECT_EQ(folder.list("c"), (Names{"extra_state", "meshard.json"}));

  Versioned other(context);
  const LoadReport report = load(other.state, path, {.strict = false});
  EXPECT_EQ(report.missing, Names{"v"});
  EXPECT_EQ(report.unexpected, Names{"h.0.mlp._extra_state"});
  EXPECT_TRUE(fails(ErrorCode::bad_file,
                    {"lacks v", "unexpected h.0.mlp._extra_state", "not touched"},
                    [&] { load(other.state, path); }));
  other.state.add("model", "w._extra_state", other.tensor);
  EXPECT_TRUE(refused({"kept for extra state"}, [&] { save(other.state, path); }));
}

TEST_F(States, BytesThatDifferBetweenRanksMustBeDeclaredPerRank) {
  NEEDS_RANKS(size > 1);
  const auto of_rank = [](int of) {
    return bytes_of(std::string(3 * static_cast<std::size_t>(of), static_cast<char>('a' + of)));
  };
  Bytes own = of_rank(rank);
  StateDict common(world);
  common.add_extra("data", "rng", extra_in(own));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"ranks 0 and 1", "rng._extra_state", "per_rank"},
                    [&] { save(common, path); }));
  state.add_extra("data", "rng", extra_in(own, /*per_rank=*/true));
  save(state, path);
  const StateCopy whole = get_whole(state, 1);
  own.assign(1, {});
  load(state, path);
  EXPECT_EQ(own, of_rank(rank));
  own.assign(1, {});
  set_whole(state, whole, 1);
  EXPECT_EQ(own, of_rank(rank));
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"per_rank or set_all"}, [&] { load(common, path); }));

  const Context alone(MPI_COMM_SELF);
  StateDict fewer(alone.world());
  fewer.add_extra("data", "rng", extra_in(own, /*per_rank=*/true));
  EXPECT_TRUE(fails(ErrorCode::bad_file,
                    {"per rank, from " + std::to_string(size), "set_all", "not touched"},
                    [&] { load(fewer, path); }));
  load(fewer, path, {.filter = [](std::string_view name) { return name != "rng._extra_state"; }});
  std::map<int, Bytes> all;
  ExtraState taker = extra_in(own, /*per_rank=*/true);
  taker.set_all = [&](const std::map<int, Bytes>& saved) { all = saved; };
  fewer = StateDict(alone.world());
  fewer.add_extra("data", "rng", taker);
  load(fewer, path);
  ASSERT_EQ(std::ssize(all), size);
  for (const auto& [of, bytes] : all) EXPECT_EQ(bytes, of_rank(of));
}

TEST_F(States, SmallValuesMustBeTheSameOnAllRanks) {
  NEEDS_RANKS(size > 1);
  state.add_value("run", "step", rank);
  EXPECT_TRUE(
      fails(ErrorCode::mismatch, {"\"step\"", "different values"}, [&] { save(state, path); }));
}

TEST_F(States, StagesHoldDifferentNamesAndSections) {
  double own = 10 + rank;
  Bytes note = bytes_of("last");
  state.add_value("model", "stage." + std::to_string(rank), own);
  if (rank == size - 1) state.add_extra("tail", "loss", extra_in(note, /*per_rank=*/true));
  save(state, path);
  note.clear();
  load(state, path);
  EXPECT_EQ(note, bytes_of(rank == size - 1 ? "last" : ""));

  StateDict moved(world);
  moved.add_value("model", "stage." + std::to_string((rank + 1) % size), own);
  load(moved, path);
  EXPECT_EQ(own, 10 + ((rank + 1) % size));
}

TEST_F(States, TwoMeshesMayShareANameOnlyForEqualValues) {
  NEEDS_RANKS(size % 2 == 0);
  const Mesh mesh(context, {{"stage", 2}, {"dp", kRest}});
  const int stage = mesh.coordinate("stage");
  const DistTensor table(mesh.submesh({"dp"}), {5, 6}, DType::f32, {Shard(stage)});
  state.add("model", "table", table);
  table.fill_normal(1);
  save(state, path);
  table.fill_normal(stage);
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"different values of \"table\"", "two meshes"},
                    [&] { save(state, path); }));
}

TEST_F(States, WhatCannotBeSavedIsRefusedBeforeAnythingIsWritten) {
  Versioned model(context);
  const auto with = [&](const SaveOptions& options) {
    return [&, options] { save(model.state, path, options); };
  };
  EXPECT_TRUE(refused({"no sections"}, [&] { save(state, path); }));
  EXPECT_TRUE(refused({"a multiple of 64"}, with({.block_bytes = 100})));
  EXPECT_TRUE(refused({"\"../x\" cannot name a file"}, with({.files = {{"../x", ""}}})));
  EXPECT_TRUE(refused({"meshard.json of its own"}, with({.files = {{"meshard.json", ""}}})));
  EXPECT_TRUE(
      refused({"ends in .safetensors"}, with({.files = {{"model.safetensors.index.json", ""}}})));
  EXPECT_TRUE(
      refused({"cannot name a section"}, [&] { state.add("extra_state", "t", model.tensor); }));
  const DistTensor terms(model.tensor.mesh(), {3}, DType::f32, {Partial()});
  EXPECT_TRUE(refused({"partial axes"}, [&] { state.add("model", "t", terms); }));
  model.state.add("model", "\xff", model.tensor);
  EXPECT_TRUE(refused({"UTF-8"}, with({})));
  EXPECT_EQ(folder.list(), Names{});
}

/// Has a tied, a frozen and a split parameter, and buffers.
struct Trainee {
  Trainee(const Context& context, const std::vector<Axis>& axes, bool is_frozen = true)
      : mesh(context, axes),
        model(mesh, {.tensor_parallel = {"tp"}, .precision = {DType::f16}}),
        state(context.world()) {
    units = {model.add_unit("in"), model.add_unit("out")};
    table = units[0].add("table", {9, 7});
    cut = units[1].add("cut", {5, 11}, {.split = {{}, {"tp"}}});
    frozen = units[1].add("frozen", {6}, {.trainable = !is_frozen});
    units[1].uses(table, "head");
    model.add_buffer("mean", DistTensor(mesh, {4}, DType::f32));
    model.add_buffer("cache", DistTensor(mesh, {4}, DType::f32), {.transient = true});
    model.build();
    adamw = std::make_unique<AdamW>(std::vector{table, frozen}, AdamWOptions{.learning_rate = 0.1});
    sgd = std::make_unique<Sgd>(
        std::vector{cut}, SgdOptions{.learning_rate = 0.1, .momentum = 0.9, .dampening = 0.5});
    scaler = std::make_unique<LossScaler>(
        model, LossScalerOptions{.initial_scale = 4, .growth_interval = 3});
    state.add("model", model);
    state.add("optimizer", *adamw);
    state.add("optimizer", *sgd);
    state.add("optimizer", *scaler);
  }

  void initialise() const {
    for (const Param& param : model.params()) param.fill_normal(param.name().size());
    model.buffer("mean").fill_uniform(1);
  }

  /// Each gradient is the parameter's value, so a stale copy shows.
  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      units[1].backward([&](const Pass& pass) {
        for (const Param& param : model.params()) {
          std::vector<double> values = read(pass.value(param));
          for (double& value : values) value *= scaler->scale();
          if (param.trainable()) write(values, pass.grad(param));
        }
      });
      model.finish_backward();
      scaler->update();
      adamw->step();
      sgd->step();
    }
  }

  [[nodiscard]] std::map<std::string, Bytes> whole() const {
    std::map<std::string, Bytes> all;
    for (const auto& [section, values] : get_whole(state, 0)) {
      for (const auto& [name, value] : values) all[name] = value.bytes;
    }
    return all;
  }

  Mesh mesh;
  Fsdp model;
  std::array<Unit, 2> units;
  Param table;
  Param cut;
  Param frozen;
  std::unique_ptr<AdamW> adamw;
  std::unique_ptr<Sgd> sgd;
  std::unique_ptr<LossScaler> scaler;
  StateDict state;
};

class Runs : public States {
 protected:
  std::vector<Axis> sharded = {{"dp", kRest}, {"tp", 1}};
  std::vector<Axis> mixed = {{"tp", size % 2 == 0 ? 2 : size}, {"dp", kRest}};
};

TEST_F(Runs, ASaveInTheMiddleOrBeforeTheFirstStepChangesNoBit) {
  Trainee straight(context, sharded);
  straight.initialise();
  straight.train(8);
  for (const int before : {0, 4}) {
    Trainee first(context, sharded);
    first.initialise();
    first.train(before);
    save(first.state, path);
    first.train(8 - before);
    EXPECT_EQ(first.whole(), straight.whole());

    Trainee second(context, mixed);
    second.units[1].forward([](const Pass& /*pass*/) {});
    load(second.state, path);
    second.train(8 - before);
    EXPECT_EQ(second.whole(), straight.whole());
  }
  Names names;
  for (const auto& [name, bytes] : straight.whole()) names.push_back(name);
  if (rank > 0) return;
  EXPECT_EQ(names, (Names{"in.table", "in.table.exp_avg", "in.table.exp_avg_sq", "in.table.step",
                          "loss_scaler.good_steps", "loss_scaler.scale", "mean", "out.cut",
                          "out.cut.momentum_buffer", "out.cut.step", "out.frozen", "out.head"}));
}

TEST_F(Runs, AParameterThatWasFrozenLaterKeepsItsMoments) {
  Trainee first(context, sharded, /*is_frozen=*/false);
  first.initialise();
  first.train(2);
  first.frozen.set_trainable(false);
  save(first.state, path);
  const Trainee second(context, mixed);
  load(second.state, path);
  EXPECT_EQ(second.whole(), first.whole());
}

TEST_F(Runs, ATiedNameLoadsIntoAModelThatDoesNotTieIt) {
  const Trainee run(context, sharded);
  run.initialise();
  save(run.state, path);
  const std::array tensors = {DistTensor(run.mesh, {9, 7}, DType::f32),
                              DistTensor(run.mesh, {9, 7}, DType::f32)};
  state.add("model", "in.table", tensors[0]);
  state.add("model", "out.head", tensors[1]);
  EXPECT_EQ(load(state, path, {.strict = false}).missing, Names{});
  EXPECT_TRUE(holds(run.table.shard(), piece_of(run.table, read(tensors[1].local()))));

  tensors[1].fill_normal(99);
  save(state, path);
  EXPECT_TRUE(fails(ErrorCode::bad_file,
                    {"\"out.head\" that differs from \"in.table\"", "not touched"},
                    [&] { load(run.state, path, {.strict = false}); }));
}

TEST_F(Runs, AFilterTakesATiedParameterByEitherName) {
  const Trainee run(context, sharded);
  run.initialise();
  save(run.state, path);
  const Trainee other(context, sharded);
  load(other.state, path, {.filter = [](std::string_view name) { return name == "out.head"; }});
  EXPECT_TRUE(holds(other.table.shard(), read(run.table.shard())));
  EXPECT_TRUE(holds(other.cut.shard(), std::vector<double>(other.cut.shard().count())));
}

TEST_F(Runs, OneRanksBadOwnerDoesNotKeepItFromAnOptimizersAllocation) {
  const Trainee run(context, sharded);
  run.frozen.set_trainable(true);
  Entries bad({{rank == 0 ? "" : "fine", {0}, {}, {}}});
  state.add("first", bad);
  state.add("optimizer", *run.adamw);
  EXPECT_TRUE(refused({"cannot be a name"}, [&] { save(state, path); }));
}

TEST_F(Runs, ACopyThatDoesNotFitIsRefused) {
  const Trainee run(context, sharded);
  StateCopy shards = get_shards(run.state);
  shards["model"]["mean"].bytes.pop_back();
  EXPECT_TRUE(refused({"\"mean\" has another shape, boxes or length"},
                      [&] { set_shards(run.state, shards); }));
  EXPECT_TRUE(refused({"the copy of \"", "bytes, but", "not touched"},
                      [&] { set_whole(run.state, shards, 0); }));
  shards["model"].erase("mean");
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"lacks mean"}, [&] { set_shards(run.state, shards); }));
  EXPECT_TRUE(refused({"the root is 999"}, [&] { std::ignore = get_whole(run.state, 999); }));
}

}  // namespace
}  // namespace meshard::test
