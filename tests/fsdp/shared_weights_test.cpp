// A weight that the stages of a pipeline share.

#include <cmath>
#include <numeric>

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"

namespace meshard::test {
namespace {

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
  SharedFolder folder;
  std::vector<std::vector<int>> pipelines = {{size}, std::vector(size, 1)};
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
  Fsdp model(stage_mesh(std::vector(size, 1)));
  const Unit unit = model.add_unit("u");
  const Param embedding = unit.add("embedding", {2});
  model.build();
  backward(model, unit, {{embedding, {1, 2}}});
  EXPECT_TRUE(
      refused({"no model", "\"u.embeding\""}, [&] { model.sum_shared_grad("u.embeding", world); }));
  model.sum_shared_grad("u.embedding", world);
  EXPECT_TRUE(fails(ErrorCode::misuse, {"would count twice"},
                    [&] { model.sum_shared_grad("u.embedding", world); }));
  EXPECT_TRUE(has_grad(embedding, {1.0 * size, 2.0 * size}));
}

}  // namespace
}  // namespace meshard::test
