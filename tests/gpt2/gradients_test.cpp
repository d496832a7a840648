#include <algorithm>
#include <cmath>

#include "model.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"
#include "tokens.hpp"
#include "weights.hpp"

namespace meshard::test {
namespace {

using TinyGpt2 = Placed;

TEST_P(TinyGpt2, TheFirstGradientsMatchPyTorch) {
  gpt2::choose_blas_threads();
  const gpt2::Config config = gpt2::read_config(kTinyGpt2);
  const gpt2::BatchShape shape{.global_rows = 12, .rows = 12 / size, .seq = 16};
  gpt2::Options options;
  options.tokens = kTinyGpt2 / "tokens.bin";
  gpt2::Tokens tokens(options, config, shape, world);
  Fsdp fsdp(Mesh(context, {{"dp", kRest}}));
  gpt2::Model model(fsdp, config, shape);
  fsdp.build();
  gpt2::load_weights(fsdp, config, kTinyGpt2, world);

  const gpt2::Batch& batch = tokens.batch(1);
  model.forward(batch);
  model.backward(batch);
  fsdp.finish_backward();

  // The weights are done with, so the reference is loaded in their place.
  gpt2::load_weights(fsdp, config, kTinyGpt2 / "expected" / "first_grads.safetensors", world);
  std::int64_t compared = 0;
  for (const Param& param : fsdp.params()) {
    const std::span<const float> expected = param.shard().as<float>();
    const std::span<const float> actual = param.shard_grad().as<float>();
    int wrong = 0;
    for (std::size_t i = 0; i < actual.size(); ++i, ++compared) {
      if (!(std::abs(actual[i] - expected[i]) <= 2e-7 + (1e-5 * std::abs(expected[i])))) ++wrong;
    }
    EXPECT_EQ(wrong, 0) << param.name();
  }
  world.all_reduce({&compared, 1}, {&compared, 1});
  EXPECT_EQ(compared, 52452);
}

RUN_IN_ALL_PLACEMENTS(TinyGpt2);

}  // namespace
}  // namespace meshard::test
