// Steps on gradients that are not finite, and on parameters that have none.

#include <cmath>

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"
#include "support/array.hpp"

namespace meshard::test {
namespace {

const double kNaN = std::nan("");

/// A model of two units, with all that a training loop does to it.
struct Pair {
  explicit Pair(const Mesh& mesh, const FsdpOptions& options = {}) : model(mesh, options) {
    model.build();
    set_value(w, ramp(w, 1, 0));
    set_value(v, ramp(v, 1, 0.25));
  }

  /// Nothing leaves that parameter untouched.
  void backward(std::optional<double> of_w, std::optional<double> of_v = 0.5) {
    second.backward([&](const Pass& pass) {
      if (of_v) write(ramp(v, *of_v), pass.grad(v));
    });
    first.backward([&](const Pass& pass) {
      std::vector<double> grad = ramp(w, of_w && std::isfinite(*of_w) ? *of_w : 1, 0);
      // One element, which lies in one rank's piece.
      grad[100] = of_w.value_or(0);
      if (of_w) write(grad, pass.grad(w));
    });
    model.finish_backward();
  }

  [[nodiscard]] auto weights() const { return std::pair(read(w.shard()), read(v.shard())); }

  void expect_w(double expected) const {
    for (const double value : read(w.shard())) EXPECT_NEAR(value, expected, 1e-6);
  }

  Fsdp model;
  Unit first = model.add_unit("first");
  Unit second = model.add_unit("second");
  Param w = first.add("w", {13, 11});
  Param v = second.add("v", {5});
};

class BadGradients : public WithContext {
 protected:
  /// On the host the step throws, and on a GPU the wait behind it.
  void step(Optimizer& optimizer) {
    optimizer.step();
    world.all_reduce(scalar, scalar);
  }

  testing::AssertionResult is_skipped(Optimizer& optimizer, const std::string& name) {
    return fails(ErrorCode::not_finite,
                 {'"' + name + "\" is not finite", "changed nothing", "zero_grad"},
                 [&] { step(optimizer); });
  }

  [[nodiscard]] double on_last_rank(double value) const { return rank == size - 1 ? value : 1; }

  Array<float> scalar{context, 1};
  Pair pair{flat_mesh(context)};
};

TEST_F(BadGradients, ChangeNothingAndTheRunGoesOnAsIfTheyHadNotCome) {
  Pair clean(flat_mesh(context));
  AdamW optimizer(pair.model, {.learning_rate = 0.1});
  AdamW of_clean(clean.model, {.learning_rate = 0.1});
  for (const bool clips : {false, true}) {
    for (const double poison : {kNaN, kInfinity, -kInfinity}) {
      pair.backward(on_last_rank(poison));
      if (clips) pair.model.clip_grad_norm(1);
      EXPECT_TRUE(is_skipped(optimizer, "first.w"));
      EXPECT_EQ(pair.weights(), clean.weights());
      pair.model.zero_grad();

      // The moments and the counts of steps show in the next step.
      for (Pair* each : {&pair, &clean}) each->backward(clips ? 3 : -2);
      for (AdamW* each : {&optimizer, &of_clean}) step(*each);
      EXPECT_EQ(pair.weights(), clean.weights());
    }
  }
}

TEST_F(BadGradients, LeaveTheCheckpointsOfTheManualsLoop) {
  const SharedFolder folder;
  AdamW optimizer(pair.model);
  StateDict state(world);
  state.add("model", pair.model);
  state.add("optimizer", optimizer);
  const Series series(folder / "run", {.keep = 2});
  EXPECT_TRUE(fails(ErrorCode::not_finite, {"\"first.w\""}, [&] {
    for (int number = 1; number <= 5; ++number) {
      pair.backward(number == 3 ? on_last_rank(kNaN) : 1);
      std::ignore = pair.model.clip_grad_norm(1).get();
      optimizer.step();
      series.save(state, number);
    }
  }));
  EXPECT_EQ(folder.list("run"), (Names{"step-1", "step-2"}));
  const auto weights = pair.weights();
  EXPECT_EQ(series.resume(state), 2);
  EXPECT_EQ(pair.weights(), weights);
}

TEST_F(BadGradients, StopAllOptimizersOfAModel) {
  Sgd of_v({pair.v}, {.learning_rate = 1});
  Sgd of_w({pair.w}, {.learning_rate = 1});
  const auto before = pair.weights();
  pair.backward(on_last_rank(kNaN));
  EXPECT_TRUE(is_skipped(of_v, "first.w"));
  EXPECT_TRUE(is_skipped(of_w, "first.w"));
  EXPECT_EQ(pair.weights(), before);

  pair.model.zero_grad();
  pair.backward(1, on_last_rank(kNaN));
  EXPECT_TRUE(is_skipped(of_v, "second.v"));
  EXPECT_TRUE(is_skipped(of_w, "second.v"));
  EXPECT_EQ(pair.weights(), before);
}

TEST_F(BadGradients, AreFoundInOneCopyAndAfterClipping) {
  Pair copies(flat_mesh(context), {.tensor_parallel = {"dp"}});
  Sgd optimizer(copies.model);
  copies.backward(on_last_rank(kNaN));
  EXPECT_TRUE(is_skipped(optimizer, "first.w"));
  copies.model.zero_grad();

  copies.backward(1);
  copies.model.clip_grad_norm(1);
  write(ramp(copies.v, on_last_rank(kInfinity)), copies.v.shard_grad());
  EXPECT_TRUE(is_skipped(optimizer, "second.v"));
  copies.expect_w(1);
}

TEST_F(BadGradients, StopAllModelsAndStagesThatShareANorm) {
  Fsdp stage(Mesh(context, {{"pp", kRest}, {"dp", 1}}).submesh({"dp"}));
  const Unit unit = stage.add_unit("layer" + std::to_string(rank));
  const Param own = unit.add("w", {4});
  stage.build();
  Sgd of_stage(stage);
  Sgd of_pair(pair.model);
  const std::string last = "layer" + std::to_string(size - 1) + ".w";
  for (const Norm kind : {Norm::two, Norm::max}) {
    unit.backward([&](const Pass& pass) { write(ramp(own, on_last_rank(kNaN)), pass.grad(own)); });
    stage.finish_backward();
    pair.backward(1);
    clip_grad_norm({&stage, &pair.model}, kInfinity, {.norm = kind, .across = world});
    EXPECT_TRUE(is_skipped(of_stage, last));
    EXPECT_TRUE(is_skipped(of_pair, last));
    EXPECT_TRUE(holds(own.shard(), {0, 0, 0, 0}));
    pair.expect_w(1);
    stage.zero_grad();
    pair.model.zero_grad();
  }
  pair.backward(1000);
  step(of_pair);
  pair.expect_w(0);
}

TEST_F(BadGradients, AreDroppedByALoad) {
  Sgd optimizer(pair.model, {.learning_rate = 0.25});
  StateDict state(world);
  state.add("model", pair.model);
  const StateCopy saved = get_shards(state);
  const SharedFolder folder;
  save(state, folder / "c");
  for (const bool from_files : {true, false}) {
    pair.backward(kNaN);
    from_files ? void(load(state, folder / "c")) : set_shards(state, saved);
    pair.backward(2);
    step(optimizer);
    pair.expect_w(0.5);
  }
}

// The expected values are those of torch.optim.
using LikePyTorch = BadGradients;

TEST_F(LikePyTorch, AParameterThatNoRankTouchesIsLeftAlone) {
  AdamW optimizer(pair.model, {.learning_rate = 0.1});
  pair.backward(1);
  step(optimizer);
  for (int number = 0; number < 5; ++number) {
    pair.backward(std::nullopt);
    step(optimizer);
  }
  pair.expect_w(0.899);
  // This is its second step. A gradient of zero is a gradient.
  pair.backward(0);
  step(optimizer);
  pair.expect_w(0.8310952);
}

TEST_F(LikePyTorch, AGradientFromOneRankOrFromTheShardCounts) {
  Sgd optimizer(pair.model, {.learning_rate = 1, .weight_decay = 0.5});
  pair.backward(rank == size - 1 ? std::optional(0.0) : std::nullopt);
  step(optimizer);
  pair.expect_w(0.5);

  pair.backward(std::nullopt);
  std::vector<double> grad = ramp(pair.w, 0, 0);
  grad[0] = 1e-20;
  write(piece_of(pair.w, grad), pair.w.shard_grad());
  step(optimizer);
  pair.expect_w(0.25);
}

TEST_F(LikePyTorch, MomentumStartsWithTheFirstStepThatHasAny) {
  Sgd optimizer(pair.model, {.learning_rate = 0.1, .momentum = 0.9, .dampening = 0.5});
  for (int number = 0; number < 4; ++number) {
    optimizer.edit_options(pair.w, [&](SgdOptions& own) { own.momentum = 0.3 * number; });
    pair.backward(number + 1);
    step(optimizer);
  }
  pair.expect_w(-0.013);
}

TEST_F(LikePyTorch, ALoadDropsMomentsThatTheCheckpointHadNotGot) {
  SharedFolder folder;
  for (const Param& param : {pair.w, pair.v}) param.set_trainable(false);
  AdamW optimizer(pair.model, {.learning_rate = 0.1});
  StateDict state(world);
  state.add("model", pair.model);
  state.add("optimizer", optimizer);
  save(state, folder / "c");
  const StateCopy shards = get_shards(state);
  const StateCopy whole = get_whole(state, 0);
  for (const std::function<void()>& go_back : std::vector<std::function<void()>>{
           [&] { load(state, folder / "c"); },
           [&] { load(state, folder / "c", {.strict = false}); },
           [&] { set_shards(state, shards); }, [&] { set_whole(state, whole, 0); }}) {
    for (const bool is_frozen : {true, false}) {
      pair.w.set_trainable(true);
      pair.backward(1, std::nullopt);
      step(optimizer);
      pair.w.set_trainable(!is_frozen);
      go_back();
      pair.w.set_trainable(true);
      pair.backward(-1, std::nullopt);
      step(optimizer);
      pair.expect_w(1.099);
    }
  }
  const auto without_moments = [](std::string_view name) {
    return name.starts_with("first.w.") ? std::nullopt : std::optional<std::string>(name);
  };
  save(state, folder / "all");
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"it lacks first.w.exp_avg"},
                    [&] { load(state, folder / "all", {.rename = without_moments}); }));
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"it lacks first.w.exp_avg"}, [&] {
    StateDict weights(world);
    weights.add("model", pair.model);
    save(weights, folder / "weights");
    load(state, folder / "weights");
  }));
}

}  // namespace
}  // namespace meshard::test
