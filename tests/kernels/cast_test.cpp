#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/targets.hpp"
#include "support/reference.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace meshard::test {
namespace {

class Cast : public OnTarget {
 protected:
  testing::AssertionResult casts_right(ConstView input, DType to, std::size_t shift = 0) {
    Guarded output(input.count(), to, shift);
    target.cast(input, output.view(), any_stores());
    if (!output.guards_intact()) return testing::AssertionFailure() << "wrote out of bounds";
    std::vector<double> expected = read(input);
    for (double& value : expected) value = round_to(to, value);
    return holds(output.view(), expected) << " (from " << name_of(input.dtype()) << ")";
  }
};

std::vector<std::uint16_t> all_patterns() {
  std::vector<std::uint16_t> patterns(65536);
  std::iota(patterns.begin(), patterns.end(), 0);
  return patterns;
}

/// The point between each two neighbouring values, with the one where infinity begins.
std::vector<double> all_ties(DType dtype) {
  const std::vector<std::uint16_t> patterns = all_patterns();
  const std::vector<double> values = read(ConstView(patterns.data(), 0x8000, dtype));
  std::vector<double> ties;
  for (std::size_t index = 0; std::isfinite(values[index]); ++index) {
    const bool last = std::isinf(values[index + 1]);
    const double gap = last ? values[index] - values[index - 1] : values[index + 1] - values[index];
    ties.push_back(values[index] + (gap / 2));
  }
  return ties;
}

template <class T>
std::vector<T> with_neighbours_and_signs(const std::vector<double>& points) {
  std::vector<T> values;
  for (const double point : points) {
    const auto exact = static_cast<T>(point);
    for (const T value : {std::nextafter(exact, T{0}), exact,
                          std::nextafter(exact, std::numeric_limits<T>::infinity())}) {
      values.insert(values.end(), {value, -value});
    }
  }
  return values;
}

TEST(Reference, KnowsTheFormats) {
  const std::array<std::uint16_t, 5> patterns = {0x3C00, 0x0001, 0x7BFF, 0xFC00, 0x3F81};
  EXPECT_EQ(read({patterns.data(), 4, DType::f16}),
            (std::vector{1.0, 0x1p-24, 65504., -kInfinity}));
  EXPECT_EQ(read({&patterns[4], 1, DType::bf16})[0], 1 + 0x1p-7);
  EXPECT_EQ(round_to(DType::f16, 65519.9), 65504);
  EXPECT_EQ(round_to(DType::f16, 65520), kInfinity);
  EXPECT_EQ(round_to(DType::f16, 0x1p-25), 0);
  EXPECT_EQ(round_to(DType::bf16, 257), 256);
  EXPECT_EQ(round_to(DType::bf16, 259), 260);
}

TEST_P(Cast, AllSixteenBitValues) {
  const std::vector<std::uint16_t> patterns = all_patterns();
  for (const DType from : {DType::f16, DType::bf16}) {
    const ConstView input(patterns.data(), patterns.size(), from);
    for (const DType to : kFloatDTypes) EXPECT_TRUE(casts_right(input, to));
    for (const DType wide : {DType::f32, DType::f64}) {
      EXPECT_TRUE(casts_right(Guarded(read(input), wide).view(), from));
    }
  }
}

TEST_P(Cast, EveryTieAndItsNeighbours) {
  for (const DType to : {DType::f16, DType::bf16}) {
    const std::vector<double> ties = all_ties(to);
    const std::vector<float> floats = with_neighbours_and_signs<float>(ties);
    const std::vector<double> doubles = with_neighbours_and_signs<double>(ties);
    EXPECT_TRUE(casts_right(floats, to));
    EXPECT_TRUE(casts_right(doubles, to));
  }
}

TEST_P(Cast, F64RoundsOnce) {
  const double value = 1 + 0x1p-8 + 0x1p-40;
  BFloat16 result{};
  target.cast({&value, 1}, {&result, 1});
  EXPECT_EQ(result.bits, 0x3F81);
}

TEST_P(Cast, TiesAndLimitsOfF32) {
  std::vector<double> ties = {0x1p-150, 0x3p-150, 0x1p-126 - 0x1p-150, 0x1.ffffffp127, 1e300};
  for (int index = 0; index < 20000; ++index) {
    const auto low = std::bit_cast<float>(static_cast<std::uint32_t>(random() % 0x7F7FFFFF));
    ties.push_back((double{low} + std::nextafter(low, HUGE_VALF)) / 2);
  }
  const std::vector<double> doubles = with_neighbours_and_signs<double>(ties);
  EXPECT_TRUE(casts_right(doubles, DType::f32));
}

TEST_P(Cast, AnyBitsOfTheWideFormats) {
  // First the NaNs whose payload a narrow format has no room for, or would carry into the sign.
  std::vector<std::uint32_t> singles = {0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF, 1};
  std::vector<std::uint64_t> doubles = {0x7FF0000000000001, ~std::uint64_t{0}, 1};
  for (int index = 0; index < 50000; ++index) {
    singles.push_back(static_cast<std::uint32_t>(random()));
    doubles.push_back(random());
  }
  for (const DType to : kFloatDTypes) {
    EXPECT_TRUE(casts_right({singles.data(), singles.size(), DType::f32}, to));
    EXPECT_TRUE(casts_right({doubles.data(), doubles.size(), DType::f64}, to));
  }
}

TEST_P(Cast, OddLengthsAndMisalignedPointers) {
  for (const DType from : kFloatDTypes) {
    for (const DType to : kFloatDTypes) {
      for (const std::size_t length : kLengths) {
        Guarded input(random_values(random, from, length), from, misalignment());
        ASSERT_TRUE(casts_right(input.view(), to, misalignment()));
      }
    }
  }
}

TEST_P(Cast, CopiesToAnyPlaceInAPage) {
  constexpr std::size_t kBytes = 3001;
  std::vector<std::uint8_t> memory(std::size_t{2} * 4096);
  for (std::size_t place = 4095; place <= 4096 + 64; ++place) {
    std::ranges::generate(memory, [&] { return static_cast<std::uint8_t>(random()); });
    std::vector<std::uint8_t> expected = memory;
    std::copy_n(memory.begin(), kBytes, &expected[place]);
    target.cast({memory.data(), kBytes}, {&memory[place], kBytes});
    ASSERT_EQ(memory, expected) << "at " << place;
  }
}

TEST_P(Cast, IgnoresAndKeepsTheCallersFloatMode) {
  if (target.simd == 0) GTEST_SKIP() << "a GPU has no such mode";
  const std::array input = {0x1p-130, 1 + 0x1p-30};
  std::array<float, 2> output{};
  std::fenv_t before;
  std::fegetenv(&before);
  std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON);
#endif
  target.cast(input, output);
  const volatile double probe = input[1];
  const volatile auto rounded_afterwards = static_cast<float>(probe);
  std::fesetenv(&before);
  EXPECT_TRUE(holds(output, {0x1p-130, 1}));
  EXPECT_GT(rounded_afterwards, 1);
}

RUN_ON_ALL_TARGETS(Cast);

}  // namespace
}  // namespace meshard::test
