#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "kernels/targets.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

using BoxKernels = OnTarget;
using kernels::BoxCopy;

/// Three dimensions with gaps, and the place of each element in row-major order.
struct Strided {
  Strided(std::mt19937_64& random, const std::array<std::int64_t, 3>& shape) {
    const auto gap = [&] { return static_cast<std::int64_t>(random() % 2 * (random() % 9)); };
    start = gap();
    strides[2] = random() % 8 == 0 ? 2 : 1;
    strides[1] = (strides[2] * shape[2]) + gap();
    strides[0] = (strides[1] * shape[1]) + gap();
    for (std::int64_t index = 0; index < shape[0] * shape[1] * shape[2]; ++index) {
      places.push_back(start + (index / shape[2] / shape[1] * strides[0]) +
                       (index / shape[2] % shape[1] * strides[1]) +
                       (index % shape[2] * strides[2]));
    }
  }

  std::int64_t start;
  std::array<std::int64_t, 3> strides{};
  std::vector<std::size_t> places;
};

TEST_P(BoxKernels, CopyCastOrZeroAStretchAndNothingElse) {
  for (int trial = 0; trial < 200; ++trial) {
    const std::array<std::int64_t, 3> shape = {
        1 + (trial % 3), 1 + (trial % 7 * 3),
        static_cast<std::int64_t>(kLengths[1 + (random() % 14)]) * (1 + (trial % 2))};
    const Strided from(random, shape);
    const Strided to(random, shape);
    BoxCopy copy = BoxCopy::of(shape, {from.start, from.strides}, {to.start, to.strides});
    copy.begin = random() % 2 * (random() % copy.count);
    copy.count -= copy.begin + (random() % 2 * (random() % (copy.count - copy.begin)));

    const DType input_dtype = kFloatDTypes[random() % 4];
    const DType output_dtype = kFloatDTypes[random() % 4];
    const bool zeroes = trial % 10 == 0;
    const std::vector<double> values =
        random_values(random, input_dtype, zeroes ? 0 : from.places.back() + 1);
    std::vector<double> expected(to.places.back() + 1, 7);
    Guarded input(values, input_dtype, misalignment());
    Guarded output(expected, output_dtype, misalignment());
    target.copy_box(input.view(), output.view(), copy, any_stores());
    for (std::size_t index = copy.begin; index < copy.begin + copy.count; ++index) {
      expected[to.places[index]] = zeroes ? 0 : round_to(output_dtype, values[from.places[index]]);
    }
    ASSERT_TRUE(holds(output.view(), expected)) << "trial " << trial;
    ASSERT_TRUE(output.guards_intact());
  }
}

std::vector<double> draw(const Target& target, const kernels::RandomFill& fill, std::int64_t first,
                         std::int64_t count) {
  const std::array<std::int64_t, 1> dense = {1};
  std::vector<double> values(count);
  target.fill_random(values, BoxCopy::of({&count, 1}, {first, dense}, {0, dense}), fill);
  return values;
}

// The known answers of the generator's authors.
TEST(RandomNumbers, ComeFromPhilox) {
  const kernels::Bits128 zero = kernels::philox({0, 0}, 0);
  EXPECT_EQ(std::pair(zero.low, zero.high), std::pair(0xe169c58d6627e8d5, 0x9b00dbd8bc57ac4c));
  const kernels::Bits128 pi =
      kernels::philox({0x85a308d3243f6a88, 0x0370734413198a2e}, 0x299f31d0a4093822);
  EXPECT_EQ(pi.low, 0x94fdccebd16cfe09);
  EXPECT_EQ(pi.high, 0x24126ea15001e420U);
}

TEST_P(BoxKernels, RandomNumbersAreThoseOfTheFormula) {
  const std::int64_t first = (std::int64_t{1} << 32) - 1000;
  const std::vector<double> uniform =
      draw(target, {.seed = 9, .shift = 1, .scale = 2}, first, 2051);
  const std::vector<double> normal = draw(target, {.normal = true, .seed = 9}, first, 2051);
  const auto fraction = [](std::uint64_t bits) {
    return static_cast<double>(bits >> 12) * 0x1p-52;
  };
  for (std::size_t index = 0; index < uniform.size(); ++index) {
    ASSERT_EQ(uniform[index], 1 + (2 * fraction(kernels::philox({first + index, 0}, 9).low)));
    const kernels::Bits128 bits = kernels::philox({first + index, 1}, 9);
    ASSERT_NEAR(normal[index],
                std::sqrt(-2 * std::log(1 - fraction(bits.low))) *
                    std::sin(std::numbers::pi * (fraction(bits.high) - 0.5)),
                4e-15);
  }
  // The bits are a promise to those who keep only a seed.
  std::uint64_t all = 0;
  for (const double value : normal) all = (all * 31) + std::bit_cast<std::uint64_t>(value);
  EXPECT_EQ(all, 15963438002193557915U);
}

TEST_P(BoxKernels, NormalNumbersHaveTheNormalDistribution) {
  std::vector<double> values =
      draw(target, {.normal = true, .seed = 3, .shift = 5, .scale = 2}, 0, 40'000);
  std::ranges::sort(values);
  double furthest = 0;
  for (std::size_t index = 0; index < values.size(); ++index) {
    const double expected = std::erfc((5 - values[index]) / 2 / std::numbers::sqrt2) / 2;
    furthest = std::max(furthest, std::abs(expected - (static_cast<double>(index) / 40'000)));
  }
  // Kolmogorov's bound at 1%.
  EXPECT_LT(furthest, 1.63 / 200);
}

RUN_ON_ALL_TARGETS(BoxKernels);

}  // namespace
}  // namespace meshard::test
