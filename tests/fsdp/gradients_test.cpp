// Microbatches, freezing, loss scaling and the optimizers' settings.

#include <cmath>

#include "fsdp/helpers.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

class Gradients : public WithContext {
 protected:
  void make(const FsdpOptions& options = {}, const ParamOptions& of_b = {}) {
    model = Fsdp(flat_mesh(context), options);
    unit = model.add_unit("u");
    a = unit.add("a", {70});
    b = unit.add("b", {90}, of_b);
    model.build();
    for (const Param& param : {a, b}) param.fill([](Index /*at*/) { return 8; });
  }

  /// A gradient of 0 is left untouched.
  void backward(double of_a, double of_b) {
    unit.backward([&](const Pass& pass) {
      if (of_a != 0) write(ramp(a, of_a, 0), pass.grad_to_overwrite(a));
      if (of_b != 0) write(ramp(b, of_b, 0), pass.grad_to_overwrite(b));
    });
    model.finish_backward();
  }

  static testing::AssertionResult is_all(const Param& param, double value) {
    for (const double each : read(param.shard())) {
      if (!(std::abs(each - value) <= 1e-5))
        return testing::AssertionFailure() << param.name() << " is " << each;
    }
    return testing::AssertionSuccess();
  }

  Fsdp model{flat_mesh(context)};
  Unit unit;
  Param a;
  Param b;
};

TEST_F(Gradients, OfMicrobatchesAddUpWhetherReducedOrNot) {
  for (const GradSync first : {GradSync::all, GradSync::none}) {
    make({.local_accumulation = true});
    model.set_grad_sync(first);
    backward(1, 0);
    model.set_grad_sync(GradSync::all);
    backward(1, 1);
    EXPECT_TRUE(has_grad(a, ramp(a, 2, 0)));
    EXPECT_TRUE(has_grad(b, ramp(b, 1, 0)));
  }
}

TEST_F(Gradients, ThatAreNotReducedAddUpInF32AndCannotBeUsed) {
  make({.precision = {DType::bf16}, .local_accumulation = true});
  AdamW optimizer(model);
  model.set_grad_sync(GradSync::none);
  backward(256, 0);
  backward(1, 0);
  EXPECT_TRUE(fails(ErrorCode::misuse, {"AdamW::step", "unit \"u\"", "GradSync::all"},
                    [&] { optimizer.step(); }));
  model.set_grad_sync(GradSync::all);
  model.finish_backward();
  EXPECT_TRUE(has_grad(a, ramp(a, 257, 0)));

  model.set_grad_sync(GradSync::none);
  backward(5, 5);
  model.zero_grad();
  EXPECT_TRUE(has_grad(a, ramp(a, 0, 0)));
  make();
  EXPECT_TRUE(fails(ErrorCode::misuse, {"local_accumulation"},
                    [&] { model.set_grad_sync(GradSync::none); }));
  EXPECT_TRUE(refused({"divisor is 0"}, [&] { model.set_grad_divisor(0); }));
}

TEST_F(Gradients, AFrozenParameterKeepsItsValueAndItsCountOfSteps) {
  for (const bool from_the_start : {false, true}) {
    make({}, {.trainable = !from_the_start});
    EXPECT_EQ(b.shard_grad().count(), from_the_start ? 0 : b.shard().count());
    AdamW optimizer(model, {.learning_rate = 1, .weight_decay = 0.5});
    const std::array addresses = {b.shard().data(), a.shard_grad().data()};
    b.set_trainable(false);
    unit.backward([&](const Pass& pass) {
      EXPECT_TRUE(fails(ErrorCode::misuse, {"unit \"u\"", "\"u.b\" is frozen"},
                        [&] { std::ignore = pass.grad(b); }));
    });
    backward(1, 0);
    optimizer.step();
    EXPECT_TRUE(is_all(a, 3));
    EXPECT_TRUE(is_all(b, 8));
    b.set_trainable(true);
    backward(1, 1);
    optimizer.step();
    EXPECT_TRUE(is_all(a, 0.5));
    EXPECT_TRUE(is_all(b, 3));
    EXPECT_EQ(addresses, (std::array{b.shard().data(), a.shard_grad().data()}));
  }
}

TEST_F(Gradients, UnfreezingKeepsToTheBudget) {
  make({}, {.trainable = false});
  make({.memory_budget = model.memory().total()}, {.trainable = false});
  EXPECT_TRUE(refused({"memory budget", "unit \"u\""}, [&] { b.set_trainable(true); }));
  EXPECT_FALSE(b.trainable());
  backward(2, 0);
  EXPECT_TRUE(has_grad(a, ramp(a, 2, 0)));
}

TEST_F(Gradients, SgdHasMomentumAndSettingsForEachParameter) {
  make();
  Sgd optimizer(model, {.learning_rate = 1, .momentum = 0.5, .dampening = 0.5});
  optimizer.edit_options(b, [](auto& own) {
    own = {.learning_rate = 1,
           .momentum = 0.5,
           .weight_decay = 0.25,
           .nesterov = true,
           .rate_factor = 0.5};
  });
  backward(2, 2);
  optimizer.step();
  EXPECT_TRUE(is_all(a, 6));
  EXPECT_TRUE(is_all(b, 5));
  optimizer.set_learning_rate(0.5);
  backward(4, 0.75);
  optimizer.step();
  EXPECT_TRUE(is_all(a, 4.5));
  EXPECT_TRUE(is_all(b, 4));
  EXPECT_EQ(optimizer.options(b).learning_rate, 0.5);
  EXPECT_EQ(Sgd(model).state_bytes(), 0U);
  EXPECT_TRUE(refused({"nesterov needs a momentum"}, [&] { Sgd(model, {.nesterov = true}); }));
}

TEST_F(Gradients, OptimizersCanShareAModelWithOneFromOutside) {
  make();
  Sgd of_a({a}, {.learning_rate = 1});
  EXPECT_TRUE(refused({"was not given the parameter \"u.b\""},
                      [&] { of_a.edit_options(b, [](auto& own) { own = {}; }); }));
  const View value = b.shard();
  const View grad = b.shard_grad();
  for (const double expected : {8, 5}) {
    unit.forward(
        [&](const Pass& pass) { EXPECT_TRUE(holds(pass.value(b), ramp(b, expected, 0))); });
    backward(1, -3);
    of_a.step();
    add_to(value, read(grad));
    model.zero_grad();
    EXPECT_EQ(read(grad), std::vector<double>(grad.count()));
  }
  EXPECT_TRUE(is_all(a, 6));
}

TEST_F(Gradients, AnOverflowOnOneRankSkipsTheStepOnAll) {
  make({.precision = {DType::f16}});
  Sgd optimizer(model, {.learning_rate = 1, .weight_decay = 0.5});
  LossScaler scaler(model, {.initial_scale = 1 << 16, .growth_interval = 2});
  const auto step = [&](double of_a, double of_b) {
    backward(of_a * scaler.scale(), of_b * scaler.scale());
    EXPECT_TRUE(fails(ErrorCode::misuse, {"LossScaler::update"}, [&] { optimizer.step(); }));
    const bool is_finite = scaler.update();
    optimizer.step();
    return is_finite;
  };
  EXPECT_FALSE(step(rank == size - 1 ? 1 : 0.5, 0));
  EXPECT_TRUE(is_all(a, 8));
  EXPECT_EQ(scaler.scale(), 1 << 15);
  EXPECT_TRUE(step(1, 0));
  EXPECT_TRUE(is_all(a, 3));

  // Far below the least f16.
  backward(0, 0x1p-30 * scaler.scale());
  EXPECT_TRUE(has_grad(b, ramp(b, 0x1p-30, 0)));
  EXPECT_TRUE(scaler.update(model.clip_grad_norm(1)));
  EXPECT_EQ(scaler.scale(), 1 << 16);
  EXPECT_TRUE(fails(ErrorCode::misuse, {"a LossScaler already"}, [&] { LossScaler{model}; }));
}

TEST_F(Gradients, ThatNoLossScaleMendsAreAnError) {
  make({.precision = {DType::f16}});
  LossScaler scaler(model, {.initial_scale = 2});
  backward(std::nan(""), 1);
  EXPECT_FALSE(scaler.update());
  backward(std::nan(""), 1);
  EXPECT_TRUE(refused({"even at the least loss scale, 1"}, [&] { scaler.update(); }));
  make({.precision = {.reduce = DType::f16}});
  EXPECT_TRUE(refused({"\"u.a\" is reduced into f16"}, [&] { LossScaler{model}; }));
  EXPECT_TRUE(refused({"backoff"}, [&] { LossScaler(model, {.backoff = 2}); }));
}

TEST_F(Gradients, AScalerTakesOnlyTheLatestNormOfAllItsModels) {
  make({.precision = {DType::f16}});
  Fsdp other(flat_mesh(context));
  other.build();
  std::optional scaler = LossScaler({&model, &other});
  backward(1, 1);
  const GradNorm old = clip_grad_norm({&model, &other}, 1);
  backward(HUGE_VAL, 1);
  for (const GradNorm& norm : {old, other.clip_grad_norm(1)}) {
    EXPECT_TRUE(fails(ErrorCode::misuse, {"the latest norm"}, [&] { scaler->update(norm); }));
  }
  EXPECT_FALSE(scaler->update());
  EXPECT_TRUE(fails(ErrorCode::misuse, {"once a step"}, [&] { scaler->update(); }));

  model.set_grad_sync(GradSync::shards);
  backward(1, 1);
  scaler.reset();
  EXPECT_TRUE(fails(ErrorCode::misuse, {"lost its LossScaler"}, [&] { backward(1, 1); }));
}

TEST_F(Gradients, ThatOnlyReachedTheShardsCannotBeUsedOnAnyMesh) {
  make();
  model.set_grad_sync(GradSync::shards);
  backward(1, 1);
  EXPECT_TRUE(fails(ErrorCode::misuse, {"GradSync::all"}, [&] { std::ignore = a.shard_grad(); }));
}

TEST_F(Gradients, ZeroingThemKeepsNoOldCopyAlive) {
  make({.precision = {DType::bf16}});
  for (const double value : {1, 2}) {
    set_value(a, ramp(a, value, 0));
    unit.forward([&](const Pass& pass) { EXPECT_TRUE(holds(pass.value(a), ramp(a, value, 0))); });
    model.zero_grad();
  }
}

TEST_F(Gradients, ThatWereWrittenAfterBackwardAccumulateAlsoInASkippedUnit) {
  make();
  model.finish_backward();
  write(piece_of(a, ramp(a, 10, 0)), a.shard_grad());
  backward(1, 1);
  EXPECT_TRUE(has_grad(a, ramp(a, 11, 0)));
}

TEST_F(Gradients, AnEmptyParameterIsEmptyOutsidePassesToo) {
  unit = model.add_unit("u");
  a = unit.add("a", {70});
  b = unit.add("b", {0, 3});
  model.build();
  EXPECT_EQ(b.gathered().local().count(), 0U);
}

TEST_F(Gradients, AreNotDroppedOnOneRankAlone) {
  NEEDS_RANKS(size > 1);
  const Mesh mesh = flat_mesh(context);
  model = Fsdp(mesh, {.replicate = {"dp"}});
  unit = model.add_unit("u");
  model.build();
  if (rank > 0) backward(0, 0);
  EXPECT_TRUE(refused({"mine"}, [&] {
    unit.backward([](const Pass& /*pass*/) { throw Error(ErrorCode::invalid_argument, "mine"); });
  }));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"in phase 1", "in phase 2"}, [&] { model.zero_grad(); }));
}

TEST_F(Gradients, ADivisorThatDiffersInsideAReplicaIsAnError) {
  NEEDS_RANKS(size == 4);
  const Mesh mesh(context, {{"rep", 2}, {"dp", 2}});
  model = Fsdp(mesh, {.replicate = {"rep"}});
  unit = model.add_unit("u");
  a = unit.add("a", {70});
  model.build();
  model.set_grad_divisor(10 + mesh.coordinate("dp"));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"divide or clip differently"}, [&] {
    backward(1, 0);
    std::ignore = read(a.shard_grad());
  }));
}

}  // namespace
}  // namespace meshard::test
