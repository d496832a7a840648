#include "kernels/exact_sum.hpp"

#include "kernels/combine.hpp"
#include "kernels/targets.hpp"
#include "meshard/shape.hpp"
#include "support/exact.hpp"

namespace meshard::test {
namespace {

using exact::same_bits;
using kernels::ExactSum;

/// Numbers as the rows of a matrix, at any alignment. The gaps hold NaN, or integers of all ones.
class StoredRows {
 public:
  StoredRows(const exact::Numbers& values, DType dtype, const Shape& shape, std::mt19937_64& random)
      : first_(random() % 16), dtype_(dtype) {
    const std::int64_t step = random() % 4 == 0 ? 2 : 1;
    strides = {(shape[1] * step) + static_cast<std::int64_t>(random() % 2), step};
    count_ = shape[0] * strides[0];
    bytes_.assign(first_ + (count_ * size_of(dtype)), std::byte{0xFF});
    for (std::int64_t index = 0; index < std::ssize(values); ++index) {
      const std::size_t place = (index / shape[1] * strides[0]) + (index % shape[1] * step);
      exact::store(values[index], dtype, &bytes_[first_ + (place * size_of(dtype))]);
    }
  }

  [[nodiscard]] ConstView view() const { return {&bytes_[first_], count_, dtype_}; }

  Shape strides;

 private:
  std::size_t first_;
  std::size_t count_;
  DType dtype_;
  std::vector<std::byte> bytes_;
};

ExactSum exact_sum_of(const kernels::Products& terms) {
  std::array<std::int64_t, kernels::kSumWords> words{};
  kernels::host::add_products(terms, words);
  ExactSum sum;
  sum.add(words);
  return sum;
}

/// Of f64, with `y` empty for a sum.
ExactSum exact_sum_of(const exact::Numbers& x, const exact::Numbers& y = {}) {
  const std::vector<double> first(x.begin(), x.end());
  const std::vector<double> second(y.begin(), y.end());
  return exact_sum_of(
      kernels::Products{first, second, {.row_length = x.size(), .count = x.size()}});
}

class ExactSums : public OnTarget {
 protected:
  void SetUp() override {
    if (target.simd == 0) GTEST_SKIP() << "tests/tensor/statistics_test.cpp checks a GPU's sums";
    OnTarget::SetUp();
  }

  Shape draw_rows() {
    const auto length = static_cast<std::int64_t>(kLengths[1 + (random() % (kLengths.size() - 1))]);
    return {length > 1000 ? 1 : 1 + static_cast<std::int64_t>(random() % 9), length};
  }

  /// `add` takes the Products, and returns their ExactSum.
  void try_sums(DType of_x, DType of_y, const auto& add) {
    const Shape shape = draw_rows();
    const std::int64_t count = element_count(shape);
    SCOPED_TRACE(testing::Message() << name_of(of_x) << " by " << name_of(of_y) << ", " << shape[0]
                                    << " rows of " << shape[1]);
    const exact::Factors factors = exact::draw_factors(random, of_x, of_y, count);
    const StoredRows x(factors.x, of_x, shape, random);
    const StoredRows y(factors.y, of_y, shape, random);
    const auto alone = kernels::BoxCopy::of(shape, {0, x.strides}, {0, x.strides});
    const auto both = kernels::BoxCopy::of(shape, {0, x.strides}, {0, y.strides});

    const ExactSum sum = add({x.view(), {}, alone});
    const exact::Sum expected = exact::sum_of(factors.x);
    EXPECT_TRUE(same_bits(sum.divided_by(1), expected.divided_by(1)));
    EXPECT_TRUE(same_bits(sum.divided_by(count), expected.divided_by(count)));
    EXPECT_TRUE(same_bits(add({x.view(), x.view(), alone}).square_root(),
                          exact::sum_of(factors.x, factors.x).square_root()));
    const bool is_negated = random() % 2 == 0;
    exact::Sum dot;
    for (std::int64_t index = 0; index < count; ++index)
      dot.add(is_negated ? -factors.x[index] : factors.x[index], factors.y[index]);
    EXPECT_TRUE(
        same_bits(add({x.view(), y.view(), both, is_negated}).divided_by(1), dot.divided_by(1)));
  }

  void try_sums(DType of_x, DType of_y) {
    try_sums(of_x, of_y, [](const kernels::Products& terms) { return exact_sum_of(terms); });
  }

  void try_extremes(DType dtype) {
    const Shape shape = draw_rows();
    const exact::Numbers values = exact::draw_factors(random, dtype, dtype, element_count(shape)).x;
    const StoredRows x(values, dtype, shape, random);
    for (const auto& [extreme, order] :
         {std::pair(kernels::Extreme::min, &exact::negated),
          std::pair(kernels::Extreme::max, &exact::itself),
          std::pair(kernels::Extreme::magnitude, &exact::magnitude)}) {
      std::array<std::uint64_t, kernels::kExtremeWords> found{};
      kernels::host::find_extreme(
          x.view(), kernels::BoxCopy::of(shape, {0, x.strides}, {0, x.strides}), extreme, found);
      EXPECT_EQ(~found[1], exact::first_largest(values, order)) << name_of(dtype);
    }
  }
};

TEST_P(ExactSums, KnownCasesRoundOnce) {
  for (auto [name, x, y, result] : exact::known_dots()) {
    SCOPED_TRACE(name);
    EXPECT_TRUE(same_bits(exact::sum_of(x, y).divided_by(1), result)) << "in the reference";
    EXPECT_TRUE(same_bits(exact_sum_of(x, y).divided_by(1), result));
    // A long row takes another path.
    x.resize(100);
    if (!y.empty()) y.resize(100);
    EXPECT_TRUE(same_bits(exact_sum_of(x, y).divided_by(1), result));
  }
}

TEST_P(ExactSums, MeansAndNormsRoundOnce) {
  using exact::kLargest;
  using exact::kLeast;
  const auto norm_of = [](const exact::Numbers& x) { return exact_sum_of(x, x).square_root(); };
  EXPECT_EQ(norm_of({0x3p1020, 0x4p1020}), 0x5p1020);
  EXPECT_EQ(norm_of({3 * kLeast, -4 * kLeast}), 5 * kLeast);
  EXPECT_EQ(norm_of({kLargest, kLargest}), kInfinity);
  // These squares add up to that of 1 + 2^-53.
  EXPECT_EQ(norm_of({1, 0x1p-26, 0x1p-53}), 1);
  EXPECT_EQ(norm_of({1, 0x1p-26, 0x1p-53, 0x1p-59}), 1 + 0x1p-52);
  EXPECT_EQ(norm_of({1, 0x1p-26, 0x1p-53, kLeast}), 1 + 0x1p-52);
  EXPECT_EQ(exact_sum_of({kLargest, kLargest, kLargest}).divided_by(3), kLargest);
  EXPECT_EQ(exact_sum_of({3, 0x3p-53}).divided_by(3), 1);
  EXPECT_EQ(exact_sum_of({3, 0x3p-53, kLeast}).divided_by(3), 1 + 0x1p-52);
  EXPECT_EQ(exact_sum_of({kLeast, 2 * kLeast}).divided_by(2), 2 * kLeast);
}

TEST_P(ExactSums, DoublesMatchTheReference) {
  for (int trial = 0; trial < 400; ++trial) try_sums(DType::f64, DType::f64);
}

TEST_P(ExactSums, AllDTypesMatchTheReference) {
  for (int trial = 0; trial < 8; ++trial) {
    for (const DType of_x : kFloatDTypes) {
      for (const DType of_y : kFloatDTypes) try_sums(of_x, of_y);
    }
    for (const DType dtype : exact::kIntegerDTypes) try_sums(dtype, dtype);
  }
}

TEST_P(ExactSums, TheApplicationsFloatModeChangesNothing) {
  for (const int direction : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    const auto add = [&](const kernels::Products& terms) {
      const exact::OddFloatMode mode(direction);
      const ExactSum sum = exact_sum_of(terms);
      EXPECT_EQ(std::fegetround(), direction);
      return sum;
    };
    for (int trial = 0; trial < 40; ++trial) try_sums(kFloatDTypes[trial % 4], DType::f64, add);
  }
}

// A stride of 0 repeats one row, whose mantissas of all ones fill each accumulator fastest.
TEST_P(ExactSums, LongRunsOverflowNoAccumulator) {
  const Shape shape = {1000, 1031};
  const Shape strides = {0, 1};
  const auto box = kernels::BoxCopy::of(shape, {0, strides}, {0, strides});
  for (const double value : {2 - 0x1p-52, -0x1.fffffffffffffp1019, exact::kLargest, -0x1p-1022}) {
    const std::vector<double> row(shape[1], value);
    EXPECT_EQ(exact_sum_of({row, {}, box}).divided_by(box.count), value);
    exact::Sum square;
    square.add(value, value);
    EXPECT_EQ(exact_sum_of({row, row, box}).divided_by(box.count), square.divided_by(1));
  }
}

TEST_P(ExactSums, ExtremesAreFoundAtTheirFirstPlace) {
  for (int trial = 0; trial < 20; ++trial) {
    for (const DType dtype : kFloatDTypes) try_extremes(dtype);
    for (const DType dtype : exact::kIntegerDTypes) try_extremes(dtype);
  }
}

RUN_ON_ALL_TARGETS(ExactSums);

TEST(ExactSumLanes, HoldTheCarriesOfAsManyRanksAsMpiCanCount) {
  constexpr int kRanks = std::numeric_limits<int>::max();
  // A tiny negative sum sets every bit of every limb.
  for (const auto& [x, y] : {std::pair(-exact::kLeast, exact::kLeast),
                             std::pair(-exact::kLeast, 1.0), std::pair(2 - 0x1p-52, 0x1p900),
                             std::pair(-exact::kLargest, 1.0), std::pair(-kInfinity, 1.0)}) {
    std::array<ExactSum::Lane, ExactSum::kLanes> lanes{};
    exact_sum_of({x}, {y}).to_lanes(lanes);
    for (ExactSum::Lane& lane : lanes) {
      const ExactSum::Lane one = lane;
      for (int ranks = 1; ranks < kRanks; ranks = (2 * ranks) + 1)
        lane = kernels::merge_statistics(kernels::merge_statistics(lane, lane), one);
    }
    EXPECT_TRUE(same_bits(ExactSum::from_lanes(lanes).divided_by(kRanks), x * y));
  }
}

}  // namespace
}  // namespace meshard::test
