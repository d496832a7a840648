// The tiny model against PyTorch. On a GPU, all but the passes' arithmetic happens there.

#include "model.hpp"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "support/files.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"
#include "tokens.hpp"
#include "weights.hpp"

namespace meshard::test {
namespace {

struct Training {
  Training(const Context& context, DType dtype)
      : mesh(context, {{"dp", kRest}, {"tp", context.size() % 2 == 0 ? 2 : 1}}),
        shape{.global_rows = 12,
              .rows = 12 / mesh.size("dp"),
              .seq = 16,
              .first_row = 12 / mesh.size("dp") * mesh.coordinate("dp")},
        tokens(from_the_file(), config, shape, context.world()),
        fsdp(mesh, {.precision = {dtype}}),
        model(fsdp, mesh, config, shape) {
    gpt2::choose_blas_threads();
    fsdp.build();
    gpt2::load_weights(fsdp, kTinyGpt2, context.world());
  }

  static gpt2::Options from_the_file() {
    gpt2::Options options;
    options.tokens = kTinyGpt2 / "tokens.bin";
    return options;
  }

  /// Returns this rank's loss.
  double forward_and_backward() {
    const gpt2::Batch& batch = tokens.batch();
    const double loss = model.forward(batch);
    model.backward(batch);
    fsdp.finish_backward();
    tokens.next_step();
    return loss;
  }

  gpt2::Config config = gpt2::read_config(kTinyGpt2);
  Mesh mesh;
  gpt2::BatchShape shape;
  gpt2::Tokens tokens;
  Fsdp fsdp;
  gpt2::Model model;
};

using TinyGpt2 = Placed;

TEST_P(TinyGpt2, TheFirstGradientsMatchPyTorch) {
  Training training(context, DType::f32);
  training.forward_and_backward();

  std::map<std::string, std::vector<double>> grads;
  for (const Param& param : training.fsdp.params()) grads[param.name()] = read(param.shard_grad());

  // The weights are done with, so the reference is loaded in their place.
  gpt2::load_weights(training.fsdp, kTinyGpt2 / "expected" / "first_grads.safetensors", world);
  std::int64_t compared = 0;
  for (const Param& param : training.fsdp.params()) {
    const std::vector<double> expected = read(param.shard());
    const std::vector<double>& actual = grads[param.name()];
    if (param.box().shape != param.shape() || training.mesh.coordinate("tp") == 0)
      compared += std::ssize(actual);
    int wrong = 0;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      if (!(std::abs(actual[i] - expected[i]) <= 2e-7 + (1e-5 * std::abs(expected[i])))) ++wrong;
    }
    EXPECT_EQ(wrong, 0) << param.name();
  }
  world.all_reduce({&compared, 1}, {&compared, 1});
  EXPECT_EQ(compared, 52452);
}

RUN_IN_ALL_PLACEMENTS(TinyGpt2);

class TinyGpt2Training : public WithContext {
 protected:
  void expect_the_reference(DType dtype, double loss_tolerance, double norm_tolerance) {
    Training training(context, dtype);
    ASSERT_EQ(training.fsdp.params()[0].shard().device(), tested_device());
    AdamW optimizer(training.fsdp, {.learning_rate = 0.003, .weight_decay = 0.1});
    for (const Param& param : training.fsdp.params()) {
      if (param.shape().size() != 2)
        optimizer.edit_options(param, [](auto& own) { own.weight_decay = 0; });
    }
    const auto steps = nlohmann::json::parse(read_file(kTinyGpt2 / "expected.json"))["steps"];
    ASSERT_EQ(steps.size(), 12U);
    for (int step = 1; step <= 12; ++step) {
      double loss = training.forward_and_backward();
      const GradNorm norm = training.fsdp.clip_grad_norm(1);
      optimizer.step();
      world.all_reduce({&loss, 1}, {&loss, 1}, {.op = Op::avg});
      const double expected_norm = steps[step - 1]["grad_norm"];
      EXPECT_NEAR(loss, steps[step - 1]["loss"], loss_tolerance) << "step " << step;
      EXPECT_NEAR(norm.get(), expected_norm, expected_norm * norm_tolerance) << "step " << step;
    }
  }
};

TEST_F(TinyGpt2Training, F32MatchesPyTorch) { expect_the_reference(DType::f32, 1e-4, 1e-3); }
TEST_F(TinyGpt2Training, Bf16StaysClose) { expect_the_reference(DType::bf16, 5e-3, 2e-2); }

}  // namespace
}  // namespace meshard::test
