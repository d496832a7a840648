// A weight that the stages of a pipeline share.

#include <cmath>
#include <numeric>

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"

namespace meshard::test {
namespace {

/// A model of one parameter, `<name>.w`, which is (1, 1).
struct Stage {
  Stage(const Mesh& mesh, const std::string& name, const FsdpOptions& options = {},
        bool trainable = true)
      : model(mesh, options),
        unit(model.add_unit(name)),
        w(unit.add("w", {2}, {.trainable = trainable})) {
    model.build();
    set_value(w, {1, 1});
  }

  void backward(double first, double second) {
    unit.backward([&](const Pass& pass) { write(std::vector{first, second}, pass.grad(w)); });
    model.finish_backward();
  }

  [[nodiscard]] double first_value() const {
    return unit.forward([&](const Pass& pass) { return read(pass.value(w))[0]; });
  }

  Fsdp model;
  Unit unit;
  Param w;
};

class SharedWeights : public WithContext {
 protected:
  /// This rank's stage, if the stages have these numbers of ranks. Sets `stage`.
  Mesh stage_mesh(const std::vector<int>& sizes) {
    std::vector<Mesh> own;
    int first = 0;
    for (int index = 0; index < std::ssize(sizes); first += sizes[index++]) {
      std::vector<int> ranks(sizes[index]);
      std::iota(ranks.rbegin(), ranks.rend(), first);
      const Mesh mesh(context, {{"dp", kRest}}, {.ranks = ranks});
      if (!mesh.contains(rank)) continue;
      own.push_back(mesh);
      stage = index;
    }
    return own.at(0);
  }

  static void backward(Fsdp& model, const Unit& unit,
                       const std::vector<std::pair<Param, std::vector<double>>>& grads) {
    unit.backward([&](const Pass& pass) {
      for (const auto& [param, grad] : grads) write(grad, pass.grad(param));
    });
    model.finish_backward();
  }

  int stage = 0;
};

TEST_F(SharedWeights, CountOnceInANorm) {
  NEEDS_RANKS(size > 1);
  Fsdp model(stage_mesh({1, size - 1}));
  const Unit unit = model.add_unit("u");
  const Param embedding = unit.add("embedding", {2});
  const Param own = unit.add("of stage " + std::to_string(stage), {1});
  model.build();
  backward(model, unit, {{embedding, {3, 4}}});
  EXPECT_EQ(model.clip_grad_norm(kInfinity, {.across = world}).get(), 5);
  model.zero_grad();

  backward(model, unit, {{embedding, {stage == 0 ? 1.0 : 2.0, 2}}, {own, {12.0 * stage}}});
  // Stages that number their layers from 0 have such names, but for different weights.
  EXPECT_EQ(model.clip_grad_norm(kInfinity, {.across = world}).get(), std::sqrt(5 + 8 + 144));
  model.sum_shared_grad("u.embedding", world);
  EXPECT_EQ(model.clip_grad_norm(6.5, {.across = world}).get(), 13);
  EXPECT_NEAR(model.clip_grad_norm(kInfinity, {.across = world}).get(), 6.5, 1e-5);
}

TEST_F(SharedWeights, GetOneSumOnStagesOfAnySizeAndStayEqual) {
  const SharedFolder folder;
  NEEDS_RANKS(size > 1);
  std::vector<std::vector<int>> pipelines = {std::vector(size, 1)};
  if (size > 2)
    pipelines.insert(pipelines.end(), {{size - 1, 1}, {size / 2, 1, size - 1 - (size / 2)}});
  if (size == 3) pipelines.pop_back();
  for (const std::vector<int>& sizes : pipelines) {
    for (const bool last_replicates : {false, true}) {
      const Mesh mesh = stage_mesh(sizes);
      const bool replicates = last_replicates && stage == std::ssize(sizes) - 1;
      Fsdp model(mesh, {.replicate = replicates ? AxisNames{"dp"} : AxisNames{}});
      const Unit unit = model.add_unit("u");
      // It moves the shared weight within the shards. Stage 1 of three or more has nothing else.
      const Param own = unit.add("of stage " + std::to_string(stage), {1 + (50 * stage)});
      const auto has_it = [&](int index) { return index != 1 || sizes.size() < 3; };
      const Param embedding = has_it(stage) ? unit.add("embedding", {17, 9}) : own;
      model.build();
      AdamW optimizer(model, {.learning_rate = 0.1});
      double weights = 0;
      for (int index = 0; index < std::ssize(sizes); ++index)
        weights += has_it(index) ? index + 1 : 0;

      for (const double step : {1, 2}) {
        backward(model, unit, {{embedding, ramp(embedding, step * (stage + 1), stage + 1)}});
        model.sum_shared_grad("u.embedding", world);
        EXPECT_TRUE(!has_it(stage) ||
                    has_grad(embedding, ramp(embedding, step * weights, weights)));
        optimizer.step();
      }
      StateDict state(world);
      state.add("model", model);
      state.add("optimizer", optimizer);
      save(state, folder / "c");
    }
  }
}

TEST_F(SharedWeights, MayBeSplitAlikeButNotOtherwise) {
  NEEDS_RANKS(size == 4);
  const Mesh mesh = Mesh(context, {{"pp", 2}, {"tp", 2}}).submesh({"tp"});
  const int index = rank / 2;
  Fsdp model(mesh);
  const Unit unit = model.add_unit("u");
  const Param alike = unit.add("alike", {3, 4}, {.split = {{}, {"tp"}}});
  std::ignore =
      unit.add("crossed", {4, 4}, {.split = index == 0 ? Split{{"tp"}, {}} : Split{{}, {"tp"}}});
  std::ignore = unit.add("longer", {4 + index});
  model.build();
  backward(model, unit, {{alike, elements_in(alike.shape(), {alike.box()}, ramp(alike, index))}});
  model.sum_shared_grad("u.alike", world);
  EXPECT_TRUE(has_grad(alike, ramp(alike, 1, 2)));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"\"u.crossed\"", "alike on all"},
                    [&] { model.sum_shared_grad("u.crossed", world); }));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"\"u.longer\" is [4]", "[5]"},
                    [&] { model.sum_shared_grad("u.longer", world); }));
}

TEST_F(SharedWeights, AreSummedOnceAStepAndByAKnownName) {
  NEEDS_RANKS(size > 1);
  Stage own(stage_mesh(std::vector(size, 1)), "wte");
  own.backward(1, 2);
  EXPECT_TRUE(
      refused({"no model", "\"wet.w\""}, [&] { own.model.sum_shared_grad("wet.w", world); }));
  own.model.sum_shared_grad("wte.w", world);
  EXPECT_TRUE(fails(ErrorCode::misuse, {"would count twice"},
                    [&] { own.model.sum_shared_grad("wte.w", world); }));
  EXPECT_TRUE(has_grad(own.w, {1.0 * size, 2.0 * size}));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"on this stage alone"}, [&] { own.backward(1, 2); }));
}

TEST_F(SharedWeights, ThatOnlyOneStageHasAreAnErrorUnlessItTiesThem) {
  const Mesh mesh = stage_mesh(std::vector(size, 1));
  Stage own(mesh, stage == 0 ? "wte" : "lm_head");
  EXPECT_TRUE(
      refused({"only one", "\"wte.w\""}, [&] { own.model.sum_shared_grad("wte.w", world); }));

  Fsdp whole(flat_mesh(context));
  const Param w = whole.add_unit("wte").add("w", {2});
  whole.add_unit("head").uses(w);
  whole.build();
  EXPECT_NO_THROW(whole.sum_shared_grad("wte.w", world));
}

TEST_F(SharedWeights, MayLieInSeveralStagesOfOneRank) {
  const Mesh mesh = stage_mesh(size > 1 ? std::vector{size - 1, 1} : std::vector{1});
  // The first mesh has the weight twice. The second has it in its later model.
  Stage first(mesh, stage == 0 ? "wte" : "middle");
  Stage last(mesh, "wte");
  first.backward(stage == 0 ? 1 : 0, 0);
  last.backward(stage == 0 ? 2 : 3, 4);
  sum_shared_grad({&first.model, &last.model}, "wte.w", world);
  const double factor = size > 1 ? 2 : 1;
  EXPECT_TRUE(has_grad(last.w, {3 * factor, 4 * factor}));
  EXPECT_TRUE(stage != 0 || has_grad(first.w, {3 * factor, 4 * factor}));
  EXPECT_EQ(clip_grad_norm({&first.model, &last.model}, kInfinity, {.across = world}).get(),
            5 * factor);
}

TEST_F(SharedWeights, ThatAreFrozenOrThatNoStageTouchesAreLeftAlone) {
  NEEDS_RANKS(size > 1);
  Stage own(stage_mesh(std::vector(size, 1)), "wte", {}, /*trainable=*/false);
  AdamW optimizer(own.model, {.learning_rate = 0.1});
  for (int step = 0; step < 7; ++step) {
    if (step == 1) own.w.set_trainable(true);
    if (step == 1 && stage == 0) own.backward(1, 1);
    own.model.sum_shared_grad("wte.w", world);
    optimizer.step();
  }
  EXPECT_NEAR(own.first_value(), 0.899, 1e-6);
}

TEST_F(SharedWeights, ANormMayHaveOtherModelsOnEachRankAndInEachCall) {
  Stage encoder(flat_mesh(context), "encoder");
  encoder.backward(3, 0);
  std::optional<Stage> head;
  const Mesh alone(context, {{"h", 1}}, {.ranks = {0}});
  if (rank == 0) head.emplace(alone, "head").backward(0, 4);
  for (const bool with_head : {true, false, false, true}) {
    std::vector models = {&encoder.model};
    if (with_head && head) models.push_back(&head->model);
    EXPECT_EQ(clip_grad_norm(models, kInfinity, {.across = world}).get(), with_head ? 5 : 3);
  }
}

TEST_F(SharedWeights, ANormSeesAnOverflowInACopyThatItDoesNotCount) {
  NEEDS_RANKS(size == 4);
  Stage own(Mesh(context, {{"pp", 2}, {"tp", 2}}).submesh({"tp"}), rank < 2 ? "a" : "b",
            {.tensor_parallel = {"tp"}});
  Sgd optimizer(own.model, {.learning_rate = 0.1});
  own.backward(rank == 1 ? kInfinity : 1, 1);
  EXPECT_FALSE(std::isfinite(own.model.clip_grad_norm(1, {.across = world}).get()));
  EXPECT_TRUE(fails(ErrorCode::not_finite, {"\"a.w\""}, [&] {
    optimizer.step();
    std::ignore = own.model.clip_grad_norm(1, {.across = world}).get();
  }));
  EXPECT_EQ(own.first_value(), 1);
}

TEST_F(SharedWeights, ModelsOnMeshesOfOtherNamesStepOnGroupsOfTheirOwn) {
  Stage own(Mesh(context, {{"mine", kRest}}), "a");
  Sgd optimizer(own.model, {.learning_rate = 0.1});
  const auto before = world.counters().calls;
  own.backward(1, 1);
  own.model.clip_grad_norm(1);
  optimizer.step();
  EXPECT_EQ(world.counters().calls, before);
}

}  // namespace
}  // namespace meshard::test
