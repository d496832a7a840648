// Stochastic rounding, state that is laid out like a parameter, and settings in checkpoints.

#include <numeric>

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

/// A weight of ones that is cut in two dimensions, and a bias.
struct Ones {
  Ones(const Mesh& mesh, DType stored)
      : model(mesh, {.precision = {.param = DType::f32, .stored = stored}}),
        unit(model.add_unit("u")),
        w(unit.add("w", {3, 9, 20}, {.split = {{}, {"a"}, {"b"}}})),
        bias(unit.add("bias", {5})) {
    model.build();
    set_value(w, ramp(w, 1, 0));
  }

  void train(Optimizer& optimizer, int steps) {
    for (int step = 0; step < steps; ++step) {
      write(std::vector<double>(w.shard().count(), 1), w.shard_grad());
      model.finish_backward();
      optimizer.step();
    }
  }

  StateDict state_with(const Group& ranks, Stateful& other) {
    StateDict state(ranks);
    state.add("model", model);
    state.add("other", other);
    return state;
  }

  Fsdp model;
  Unit unit;
  Param w;
  Param bias;
};

class OptimizerStates : public WithContext {
 protected:
  [[nodiscard]] Mesh cut_by(int a, int b) const {
    a = std::gcd(size, a);
    return {context, {{"a", a}, {"b", std::gcd(size / a, b)}, {"dp", kRest}}};
  }

  [[nodiscard]] Mesh own_mesh() const {
    return Mesh(context, {{"ranks", kRest}, {"a", 1}, {"b", 1}}).submesh({"a", "b"});
  }

  SharedFolder folder;
};

TEST_F(OptimizerStates, SmallUpdatesMoveASixteenBitWeightOnAverage) {
  NEEDS_RANKS(size == 1);
  const auto mean_after_training = [&](bool stochastic_rounding) {
    Ones ones(own_mesh(), DType::bf16);
    AdamW adamw(
        ones.model,
        {.learning_rate = 1e-4, .weight_decay = 0, .stochastic_rounding = stochastic_rounding});
    ones.train(adamw, 200);
    const std::vector<double> values = read(ones.w.shard());
    return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  };
  EXPECT_NEAR(mean_after_training(AdamWOptions().stochastic_rounding), 0.98, 0.0015);
  EXPECT_EQ(mean_after_training(false), 1);
}

TEST_F(OptimizerStates, RoundingHasTheSameBitsOnAnyMeshAndAfterAResume) {
  const auto check = [&]<class Kind>(std::type_identity<Kind>, DType stored) {
    Ones alone(own_mesh(), stored);
    Kind of_alone(alone.model);
    alone.train(of_alone, 6);
    EXPECT_NE(read(alone.w.shard()), std::vector(540, read(alone.w.shard())[0]));

    Ones first(cut_by(2, 3), stored);
    Kind of_first(first.model);
    first.train(of_first, 3);
    save(first.state_with(world, of_first), folder / std::string(name_of(stored)));
    Ones second(cut_by(1, 2), stored);
    Kind of_second(second.model);
    load(second.state_with(world, of_second), folder / std::string(name_of(stored)));
    second.train(of_second, 3);
    EXPECT_TRUE(holds(second.w.shard(), piece_of(second.w, read(alone.w.shard()))));
  };
  check(std::type_identity<AdamW>(), DType::bf16);
  // Without momentum it has no other state than its count of steps.
  check(std::type_identity<Sgd>(), DType::f16);
}

TEST_F(OptimizerStates, AParamStateIsSavedOnOneMeshAndLoadedOnAnotherOrAsAModel) {
  Ones first(cut_by(2, 1), DType::bf16);
  ParamState average(first.model, {.copies_values = true});
  EXPECT_TRUE(holds(average.shard(first.w), piece_of(first.w, ramp(first.w, 1, 0))));
  write(piece_of(first.w, ramp(first.w, 7)), average.shard(first.w));
  save(first.state_with(world, average), folder / "run");

  Ones second(cut_by(1, 3), DType::f32);
  ParamState loaded(second.model);
  load(second.state_with(world, loaded), folder / "run");
  EXPECT_TRUE(holds(loaded.shard(second.w), piece_of(second.w, ramp(second.w, 7))));
  StateDict as_model(world);
  as_model.add("other", second.model);
  load(as_model, folder / "run");
  EXPECT_TRUE(holds(second.w.shard(), piece_of(second.w, ramp(second.w, 7))));

  ParamState counts({second.bias}, {.suffix = ".count", .dtype = DType::i32});
  EXPECT_EQ(counts.state_entries().at(0).name, "u.bias.count");
  EXPECT_TRUE(
      refused({"not given the parameter \"u.w\""}, [&] { std::ignore = counts.shard(second.w); }));
  EXPECT_TRUE(refused({"in i32 cannot copy \"u.w\""}, [&] {
    ParamState(second.model, {.dtype = DType::i32, .copies_values = true});
  }));
}

TEST_F(OptimizerStates, ALoadReportsOrRestoresOptionsAndTrainableFlags) {
  Ones first(cut_by(2, 1), DType::f32);
  AdamW saved(first.model, {.learning_rate = 0.5});
  saved.edit_options(first.w, [](AdamWOptions& own) { own.beta2 = 0.95; });
  first.train(saved, 1);
  first.bias.set_trainable(false);
  save(first.state_with(world, saved), folder / "run");

  Ones second(cut_by(1, 2), DType::f32);
  AdamW loaded(second.model);
  const std::vector<SettingDifference> differences = {{"model", "u.bias.trainable", 0, 1},
                                                      {"other", "u.w.beta2", 0.95, 0.999}};
  EXPECT_EQ(load(second.state_with(world, loaded), folder / "run").differing_settings, differences);
  EXPECT_TRUE(second.bias.trainable());
  EXPECT_EQ(loaded.options(second.w).beta2, 0.999);

  load(second.state_with(world, loaded), folder / "run", {.restore_settings = true});
  EXPECT_FALSE(second.bias.trainable());
  EXPECT_EQ(loaded.options(second.w).learning_rate, 0.5);
  EXPECT_EQ(loaded.options(second.w).beta2, 0.95);
}

}  // namespace
}  // namespace meshard::test
