#include <cmath>
#include <limits>

#include "fsdp/helpers.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

class TwoUnits : public WithContext {
 protected:
  /// Every rank gives the same gradients, so they are also the average.
  void backward(const std::vector<double>& of_matrix, const std::vector<double>& of_vector) {
    second.backward([&](const Pass& pass) { write(of_vector, pass.grad(vector)); });
    first.backward([&](const Pass& pass) { write(of_matrix, pass.grad(matrix)); });
    model.finish_backward();
  }

  static void expect_near(const Param& param, View piece, const std::vector<double>& whole) {
    const std::vector<double> expected = piece_of(param, whole);
    const std::vector<double> actual = read(piece);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      EXPECT_NEAR(actual[i], expected[i], 2e-6) << param.name() << " element " << i;
    }
  }

  static void nothing(const Pass& /*pass*/) {}

  Fsdp model{flat_mesh(context)};
  Unit first = model.add_unit("first");
  Unit second = model.add_unit("second", {.prefix = ""});
  Param matrix = first.add("matrix", {13, 11});
  Param vector = second.add("vector", {5});
};

using Step = TwoUnits;

TEST_F(Step, TheNormCountsEachElementOnceAndNoPadding) {
  model.build();
  // The matrix's gradient passes through the slot where the vector's padding will lie.
  for (int use = 0; use < 2; ++use) {
    first.backward([&](const Pass& pass) { write(ramp(matrix, 1000), pass.grad(matrix)); });
  }
  model.finish_backward();
  model.zero_grad();
  std::vector<double> of_matrix = ramp(matrix, 0, 0);
  of_matrix.back() = 3;
  backward(of_matrix, {0, -4, 0, 0, 0});

  EXPECT_EQ(model.clip_grad_norm(6).get(), 5);
  EXPECT_EQ(model.clip_grad_norm(std::numeric_limits<double>::infinity()).get(), 5);
  EXPECT_TRUE(has_grad(matrix, of_matrix));
  EXPECT_EQ(model.clip_grad_norm(1).get(), 5);
  expect_near(vector, vector.shard_grad(), {0, -4 / (5 + 1e-6), 0, 0, 0});
  EXPECT_NEAR(model.clip_grad_norm(2).get(), 1, 1e-6);
  EXPECT_TRUE(refused({"max_norm is 0"}, [&] { model.clip_grad_norm(0); }));
}

TEST_F(Step, ANormThatIsNotFiniteChangesNothing) {
  model.build();
  backward(ramp(matrix, 1), {HUGE_VAL, 1, 1, 1, 1});
  EXPECT_EQ(model.clip_grad_norm(1).get(), HUGE_VAL);
  EXPECT_TRUE(has_grad(matrix, ramp(matrix, 1)));
}

TEST_F(Step, NormsCanBeReadManyStepsLater) {
  model.build();
  std::vector<GradNorm> norms;
  for (std::uint64_t step = 0; step <= 64; ++step) {
    backward(ramp(matrix, 0, 0), {3, 4, 0, 0, 0});
    norms.push_back(model.clip_grad_norm(kInfinity));
  }
  for (std::size_t step = 1; step < norms.size(); ++step) {
    EXPECT_EQ(norms[step].get(), 5 * (step + 1));
  }
  EXPECT_TRUE(
      fails(ErrorCode::misuse, {"only the last 64"}, [&] { std::ignore = norms[0].get(); }));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"empty GradNorm"}, [] { std::ignore = GradNorm().get(); }));
}

/// AdamW as the paper gives it, in f64 and on whole tensors.
struct PlainAdamW {
  void step(const std::vector<double>& grad, double rate, double decay) {
    ++steps;
    for (std::size_t i = 0; i < value.size(); ++i) {
      mean[i] = (0.8 * mean[i]) + (0.2 * grad[i]);
      variance[i] = (0.95 * variance[i]) + (0.05 * grad[i] * grad[i]);
      const double direction = mean[i] / (1 - std::pow(0.8, steps)) /
                               (std::sqrt(variance[i] / (1 - std::pow(0.95, steps))) + 1e-3);
      value[i] -= rate * (direction + (decay * value[i]));
    }
  }

  std::vector<double> value;
  std::vector<double> mean = std::vector<double>(value.size());
  std::vector<double> variance = mean;
  int steps = 0;
};

TEST_F(Step, ShardedAdamWMatchesOneProcess) {
  model.build();
  PlainAdamW plain_matrix{ramp(matrix, -1, 1.0 / 64)};
  PlainAdamW plain_vector{ramp(vector, 1, 0.25)};
  set_value(matrix, plain_matrix.value);
  set_value(vector, plain_vector.value);
  const void* address = matrix.shard().data();
  AdamW optimizer(model, {0.1, 0.8, 0.95, 1e-3, 0.2});
  optimizer.edit_options(vector, [](auto& own) { own = {0.1, 0.8, 0.95, 1e-3, 0}; });
  EXPECT_LE(optimizer.state_bytes(), 2 * model.memory().shards);
  EXPECT_GE(optimizer.state_bytes(), 2 * (matrix.shard().bytes() + vector.shard().bytes()));

  std::mt19937_64 random(2);
  for (const double rate : {0.1, 0.05, 0.0, 0.01}) {
    const std::vector<double> of_matrix = random_values(random, DType::bf16, 143);
    const std::vector<double> of_vector = random_values(random, DType::bf16, 5);
    backward(of_matrix, of_vector);
    optimizer.set_learning_rate(rate);
    optimizer.step();
    plain_matrix.step(of_matrix, rate, 0.2);
    plain_vector.step(of_vector, rate, 0);
    expect_near(matrix, matrix.shard(), plain_matrix.value);
    expect_near(vector, vector.shard(), plain_vector.value);
    EXPECT_TRUE(has_grad(matrix, ramp(matrix, 0, 0)));
  }
  EXPECT_EQ(matrix.shard().data(), address);
}

using Misuse = TwoUnits;

testing::AssertionResult misused(std::initializer_list<std::string> parts,
                                 const std::function<void()>& action) {
  return fails(ErrorCode::misuse, parts, action);
}

TEST_F(Misuse, OfTheDescription) {
  const Mesh mesh = flat_mesh(context);
  EXPECT_TRUE(refused({"unknown axis \"tp\""}, [&] { Fsdp(mesh, {.shard = {"tp"}}); }));
  EXPECT_TRUE(
      refused({"parameter dtype is f64"}, [&] { Fsdp(mesh, {.precision = {DType::f64}}); }));
  EXPECT_TRUE(refused({"prefetch is -1"}, [&] { Fsdp(mesh, {.prefetch = -1}); }));
  const Stream on_host = context.make_stream("mine", {.device = Device::host});
  EXPECT_TRUE(refused({"\"mine\" is a host stream"}, [&] { Fsdp(mesh, {.stream = on_host}); }));
  EXPECT_TRUE(refused({"has a unit \"first\""}, [&] { std::ignore = model.add_unit("first"); }));
  EXPECT_TRUE(refused({"\"first.matrix\"", "Unit::uses"},
                      [&] { std::ignore = second.add("first.matrix", {1}); }));
  EXPECT_TRUE(refused({"\"first.w\"", "negative"}, [&] { std::ignore = first.add("w", {-2}); }));
  EXPECT_TRUE(misused({"another model"}, [&] { Fsdp(mesh).add_unit("u").uses(matrix); }));
  EXPECT_TRUE(misused({"empty Unit or Param"}, [&] { first.uses(Param()); }));
  EXPECT_TRUE(misused({"Unit::forward was called before"}, [&] { first.forward(nothing); }));
  EXPECT_TRUE(misused({"before Fsdp::build"}, [&] { std::ignore = matrix.shard(); }));
  EXPECT_TRUE(misused({"before Fsdp::build"}, [&] { AdamW{model}; }));
  model.build();
  EXPECT_TRUE(misused({"after Fsdp::build"}, [&] { std::ignore = first.add("late", {1}); }));
  EXPECT_TRUE(misused({"after Fsdp::build"}, [&] { model.build(); }));
  EXPECT_TRUE(refused({"learning rate is -1"}, [&] { AdamW(model, {.learning_rate = -1}); }));
  EXPECT_TRUE(refused({"beta of 1"}, [&] { AdamW(model, {.beta2 = 1}); }));
  EXPECT_TRUE(refused({"epsilon"}, [&] { AdamW(model, {.epsilon = 0}); }));
}

TEST_F(Misuse, RanksDescribeDifferentModels) {
  NEEDS_RANKS(size > 1);
  std::ignore = second.add("extra", {rank == 1 ? 4 : 3});
  EXPECT_TRUE(fails(ErrorCode::mismatch,
                    {"rank 0 has 'parameter extra [3]'", "rank 1 has 'parameter extra [4]'"},
                    [&] { model.build(); }));
}

TEST_F(Misuse, OfPasses) {
  model.build();
  AdamW optimizer(model);
  first.forward([&](const Pass& pass) {
    EXPECT_TRUE(misused({"unit \"first\"", "belongs to unit \"second\"", "Unit::uses"},
                        [&] { std::ignore = pass.value(vector); }));
    EXPECT_TRUE(misused({"only backward"}, [&] { std::ignore = pass.grad(matrix); }));
    EXPECT_TRUE(misused({"inside a pass of unit \"first\""}, [&] { model.invalidate(); }));
  });
  first.backward([&](const Pass& pass) {
    std::ignore = pass.grad(matrix);
    EXPECT_TRUE(misused({"overwrite", "Pass::grad"},
                        [&] { std::ignore = pass.grad_to_overwrite(matrix); }));
  });
  EXPECT_TRUE(
      misused({"AdamW::step", "unit \"first\"", "finish_backward"}, [&] { optimizer.step(); }));
  EXPECT_TRUE(misused({"finish_backward"}, [&] { model.clip_grad_norm(1); }));
  EXPECT_TRUE(misused({"finish_backward"}, [&] { std::ignore = matrix.shard_grad(); }));
  model.finish_backward();
  EXPECT_EQ(model.clip_grad_norm(1).get(), 0);
}

TEST_F(Misuse, AnExceptionThatUnwindsAModelLeavesItsGroupWorking) {
  EXPECT_TRUE(fails(ErrorCode::io, {"the user's"}, [&] {
    Fsdp doomed(flat_mesh(context));
    const std::array units = {doomed.add_unit("a"), doomed.add_unit("b")};
    for (const Unit& unit : units) std::ignore = unit.add("w", {100'000});
    doomed.build();
    units[1].backward(nothing);
    units[0].backward([](const Pass& /*pass*/) { throw Error(ErrorCode::io, "the user's"); });
  }));
  model.build();
  backward(ramp(matrix, 0, 0), {3, 4, 0, 0, 0});
  EXPECT_EQ(model.clip_grad_norm(1).get(), 5);
}

TEST_F(Misuse, OnlyABackwardPassThatThrowsSpoilsTheModel) {
  model.build();
  const auto throwing = [](const Pass& /*pass*/) { throw Error(ErrorCode::io, "the user's"); };
  EXPECT_TRUE(fails(ErrorCode::io, {"the user's"}, [&] { first.forward(throwing); }));
  EXPECT_TRUE(fails(ErrorCode::io, {"the user's"}, [&] { second.backward(throwing); }));
  EXPECT_TRUE(misused({"unit \"second\" threw", "zero_grad"}, [&] { model.finish_backward(); }));
  model.zero_grad();
  backward(ramp(matrix, 0, 0), {3, 4, 0, 0, 0});
  EXPECT_EQ(model.clip_grad_norm(1).get(), 5);
}

}  // namespace
}  // namespace meshard::test
