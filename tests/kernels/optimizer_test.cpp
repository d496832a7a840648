#include <cmath>
#include <numeric>

#include "kernels/targets.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

using OptimizerKernels = OnTarget;

TEST_P(OptimizerKernels, SumOfSquaresHasOneOrderOnAllCpus) {
  for (const DType dtype : kFloatDTypes) {
    for (const std::size_t length : kLengths) {
      const std::vector<double> values = random_values(random, dtype, length);
      std::array<double, 16> partials{};
      for (std::size_t i = 0; i < length; ++i) partials[i % 16] += values[i] * values[i];
      Guarded input(values, dtype, misalignment());
      const double expected = std::accumulate(partials.begin(), partials.end(), 0.0);
      EXPECT_NEAR(target.sum_of_squares(input.view()), expected,
                  target.simd == 0 ? expected * 1e-13 : 0);
    }
  }
}

TEST_P(OptimizerKernels, SumOfSquaresNeitherOverflowsNorHidesNaN) {
  std::array values = {0x3p100F, -0x4p100F, 0.0F};
  EXPECT_EQ(target.sum_of_squares(values), 25 * 0x1p200);
  values[2] = std::nanf("");
  EXPECT_TRUE(std::isnan(target.sum_of_squares(values)));
}

TEST_P(OptimizerKernels, Scale) {
  for (const std::size_t length : kLengths) {
    std::vector<double> values = random_values(random, DType::f32, length);
    Guarded buffer(values, DType::f32, misalignment());
    target.scale(buffer.view(), 0.3F);
    for (double& value : values) value = static_cast<float>(value) * 0.3F;
    EXPECT_TRUE(holds(buffer.view(), values));
    EXPECT_TRUE(buffer.guards_intact());
  }
}

TEST_P(OptimizerKernels, AdamW) {
  const kernels::AdamWStep step = {0.9F, 0.1F, 0.999F, 0.001F, 0.9997F, 0.011F, 18.27F, 1e-8F};
  for (const std::size_t length : kLengths) {
    std::vector<double> value = random_values(random, DType::f32, length);
    const std::vector<double> grad = random_values(random, DType::f32, length);
    std::vector<double> mean = random_values(random, DType::f32, length);
    std::vector<double> variance = random_values(random, DType::f32, length);
    for (double& each : variance) each = std::abs(each);
    std::array buffers = {
        Guarded(value, DType::f32, misalignment()), Guarded(grad, DType::f32, misalignment()),
        Guarded(mean, DType::f32, misalignment()), Guarded(variance, DType::f32, misalignment())};
    target.adamw({buffers[0].view(), buffers[1].view(), buffers[2].view(), buffers[3].view()},
                 step);

    for (std::size_t i = 0; i < length; ++i) {
      const auto g = static_cast<float>(grad[i]);
      const float m = (static_cast<float>(mean[i]) * step.beta1) + (g * step.one_minus_beta1);
      const float v =
          (static_cast<float>(variance[i]) * step.beta2) + (g * g * step.one_minus_beta2);
      value[i] = (static_cast<float>(value[i]) * step.decay) -
                 (step.step_size * m / ((std::sqrt(v) * step.variance_correction) + step.epsilon));
      mean[i] = m;
      variance[i] = v;
    }
    EXPECT_TRUE(holds(buffers[0].view(), value));
    EXPECT_TRUE(holds(buffers[1].view(), std::vector<double>(length)));
    EXPECT_TRUE(holds(buffers[2].view(), mean));
    EXPECT_TRUE(holds(buffers[3].view(), variance));
    for (const Guarded& buffer : buffers) EXPECT_TRUE(buffer.guards_intact());
  }
}

RUN_ON_ALL_TARGETS(OptimizerKernels);

}  // namespace
}  // namespace meshard::test
