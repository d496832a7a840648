#include <array>
#include <cmath>
#include <deque>
#include <functional>
#include <limits>
#include <numeric>

#include "kernels/host/kernels.hpp"
#include "kernels/targets.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

constexpr std::array kNarrowFloats = {DType::f32, DType::bf16, DType::f16};

class OptimizerKernels : public OnTarget {
 protected:
  using Element = std::array<float, 4>;

  /// Holds a kernel to `plain`, which updates one element's value, gradient and moments.
  void check_update(std::size_t moments, const std::function<void(kernels::UpdateTensors)>& kernel,
                    const std::function<void(Element&)>& plain) {
    for (const std::size_t length : kLengths) {
      const std::array dtypes = {kNarrowFloats[length % 3], kNarrowFloats[length / 3 % 3],
                                 DType::f32, DType::f32};
      std::array<std::vector<double>, 4> values;
      std::deque<Guarded> buffers;
      for (std::size_t which = 0; which < 4; ++which) {
        values[which] = random_values(random, dtypes[which], which < 2 + moments ? length : 0);
        for (double& each : values[3]) each = std::abs(each);
        buffers.emplace_back(values[which], dtypes[which], misalignment());
      }
      kernel({buffers[0].view(), buffers[1].view(), buffers[2].view(), buffers[3].view()});
      for (std::size_t i = 0; i < length; ++i) {
        Element element{};
        for (std::size_t which = 0; which < 2 + moments; ++which)
          element[which] = static_cast<float>(values[which][i]);
        plain(element);
        element[1] = 0;
        for (std::size_t which = 0; which < 2 + moments; ++which)
          values[which][i] = round_to(dtypes[which], element[which]);
      }
      for (std::size_t which = 0; which < 4; ++which) {
        EXPECT_TRUE(holds(buffers[which].view(), values[which])) << which;
        EXPECT_TRUE(buffers[which].guards_intact());
      }
    }
  }
};

TEST_P(OptimizerKernels, SumOfSquaresHasOneOrderOnAllCpus) {
  for (const DType dtype : kNarrowFloats) {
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

TEST_P(OptimizerKernels, LargestMagnitudeIsFoundAnywhereAndSoIsNaN) {
  for (const DType dtype : kNarrowFloats) {
    for (const std::size_t length : kLengths) {
      std::vector<double> values = random_values(random, dtype, length);
      double largest = 0;
      for (const double value : values) largest = std::max(largest, std::abs(value));
      EXPECT_EQ(target.largest_magnitude(Guarded(values, dtype, misalignment()).view()), largest);
      if (length == 0) continue;
      values[random() % length] = -std::nan("");
      EXPECT_TRUE(std::isnan(target.largest_magnitude(Guarded(values, dtype, 0).view())));
    }
  }
}

// Only the host has this kernel. It runs with the SIMD target that the test has selected.
TEST_P(OptimizerKernels, AValueThatIsNotFiniteIsFoundAtEveryPlace) {
  constexpr double kEndless = std::numeric_limits<double>::infinity();
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    std::vector<double> values(67, -65'504);
    const auto are_finite = [&] {
      Guarded buffer(values, dtype, 1);
      const View view = buffer.view();
      return kernels::host::are_finite({static_cast<const std::byte*>(view.data()), view.bytes()},
                                       dtype);
    };
    EXPECT_TRUE(are_finite());
    for (std::size_t place = 0; place < values.size(); ++place) {
      values[place] = std::array{kEndless, -kEndless, std::nan("")}[place % 3];
      EXPECT_FALSE(are_finite()) << name_of(dtype) << " at " << place;
      values[place] = 1;
    }
  }
}

TEST_P(OptimizerKernels, Scale) {
  for (const DType dtype : kNarrowFloats) {
    for (const std::size_t length : kLengths) {
      std::vector<double> values = random_values(random, dtype, length);
      Guarded buffer(values, dtype, misalignment());
      target.scale(buffer.view(), 0.3F);
      for (double& value : values) value = round_to(dtype, static_cast<float>(value) * 0.3F);
      EXPECT_TRUE(holds(buffer.view(), values));
      EXPECT_TRUE(buffer.guards_intact());
    }
  }
}

TEST_P(OptimizerKernels, AdamW) {
  const kernels::AdamWStep step = {0.9F, 0.1F, 0.999F, 0.001F, 0.9997F, 0.011F, 18.27F, 1e-8F};
  check_update(
      2, [&](const auto& tensors) { target.adamw(tensors, step); },
      [&](Element& element) {
        auto& [value, grad, mean, variance] = element;
        mean = (mean * step.beta1) + (grad * step.one_minus_beta1);
        variance = (variance * step.beta2) + (grad * grad * step.one_minus_beta2);
        value = (value * step.decay) -
                (step.step_size * mean /
                 ((std::sqrt(variance) * step.variance_correction) + step.epsilon));
      });
}

TEST_P(OptimizerKernels, Sgd) {
  check_update(
      0, [&](const auto& tensors) { target.sgd(tensors, {0.1F, 0.01F}); },
      [](Element& element) { element[0] -= 0.1F * (element[1] + (0.01F * element[0])); });
  for (const bool nesterov : {false, true}) {
    check_update(
        1, [&](const auto& tensors) { target.sgd(tensors, {0.1F, 0.01F, 0.9F, 0.7F, nesterov}); },
        [&](Element& element) {
          const float slope = element[1] + (0.01F * element[0]);
          element[2] = (element[2] * 0.9F) + (slope * 0.7F);
          element[0] -= 0.1F * (nesterov ? slope + (0.9F * element[2]) : element[2]);
        });
  }
}

TEST_P(OptimizerKernels, StochasticRoundingIsRightOnAverageAndFollowsTheWholeIndex) {
  constexpr std::size_t kCount = 8192;
  const kernels::SgdStep step = {.learning_rate = 1, .noise = kernels::RoundingNoise::of(7, 1)};
  const auto after_step = [&](DType dtype, double start, double change, std::size_t count,
                              const kernels::PartPlace& part, std::uint64_t first) {
    Guarded values(std::vector(count, start), dtype, misalignment());
    Guarded grads(std::vector(count, -change), DType::f32);
    target.sgd({.value = values.view(), .grad = grads.view(), .part = &part, .first = first}, step);
    return read(values.view());
  };
  for (const auto& [dtype, start, ulp] : {std::tuple{DType::bf16, 1.0, 0x1p-7},
                                          {DType::f16, -2.0, -0x1p-9},
                                          {DType::f16, 0x1p-20, 0x1p-24}}) {
    const std::vector<double> whole = after_step(dtype, start, ulp / 4, kCount, {}, 0);
    const auto raised = std::ranges::count(whole, start + ulp);
    EXPECT_EQ(raised + std::ranges::count(whole, start), kCount);
    EXPECT_NEAR(static_cast<double>(raised), kCount / 4.0, 160);  // Four standard deviations.

    // Columns 5 to 15 of rows of 64, from the part's element 7 on.
    const std::vector<double> piece =
        after_step(dtype, start, ulp / 4, 1300, {5, 1, {{11, 53}}}, 7);
    for (std::size_t index = 7; index < 1307; ++index)
      ASSERT_EQ(piece[index - 7], whole[(index / 11 * 64) + 5 + (index % 11)]) << index;
  }
  EXPECT_EQ(after_step(DType::f16, 65504, 8, 64, {}, 0), std::vector(64, 65504.0));
  EXPECT_EQ(after_step(DType::bf16, 3, 0, 64, {}, 0), std::vector(64, 3.0));
}

RUN_ON_ALL_TARGETS(OptimizerKernels);

}  // namespace
}  // namespace meshard::test
