#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/targets.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

class Reduce : public OnTarget {
 protected:
  testing::AssertionResult reduces_right(ReferenceReduction reference) {
    std::vector<Guarded> inputs;
    std::vector<const void*> pointers;
    inputs.reserve(reference.inputs.size());
    reference.nodes = {{}};
    for (const std::vector<double>& values : reference.inputs) {
      reference.nodes[0].push_back(static_cast<int>(inputs.size()));
      inputs.emplace_back(values, reference.input_dtype, misalignment());
      pointers.push_back(inputs.back().view().data());
    }
    Guarded output(reference.inputs[0].size(), reference.output_dtype, misalignment());
    write(reference.added, output.view());
    target.reduce({.inputs = pointers,
                   .input_dtype = reference.input_dtype,
                   .output = output.view(),
                   .divisor = reference.divisor,
                   .accumulate = !reference.added.empty(),
                   .op = reference.op,
                   .stores = any_stores()});
    if (!output.guards_intact()) return testing::AssertionFailure() << "wrote out of bounds";
    return holds(output.view(), reference.result());
  }

  /// `fold(op, left, right)` is the reference, for three inputs whose elements come from `draw`.
  template <class T>
  void check_folds(std::initializer_list<Op> ops, const auto& draw, const auto& fold) {
    for (const Op op : ops) {
      for (const std::size_t length : kLengths) {
        std::array<std::vector<T>, 3> terms;
        std::vector<T> expected(length);
        std::vector<T> output(length);
        for (std::size_t index = 0; index < length; ++index) {
          for (std::vector<T>& values : terms) values.push_back(draw());
          expected[index] = fold(op, fold(op, terms[0][index], terms[1][index]), terms[2][index]);
        }
        const std::array<const void*, 3> inputs = {terms[0].data(), terms[1].data(),
                                                   terms[2].data()};
        target.reduce({.inputs = inputs,
                       .input_dtype = kDTypeOf<T>,
                       .output = output,
                       .op = op,
                       .stores = any_stores()});
        EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(output)),
                                       std::as_bytes(std::span(expected))))
            << name_of(op) << " of " << length << " " << name_of(kDTypeOf<T>);
      }
    }
  }

  template <class T>
  void check_located() {
    using Limits = std::numeric_limits<T>;
    std::vector<T> ascending = {Limits::lowest(), -2, -1, 0, 1, Limits::max()};
    if constexpr (std::is_floating_point_v<T>) {
      ascending = {
          -Limits::infinity(), -2, -1, -T{0}, 0, Limits::denorm_min(), 1, Limits::infinity(),
          Limits::quiet_NaN()};
    }
    const auto draw = [&] {
      return Located<T>{ascending[random() % ascending.size()], static_cast<int>(random() % 9) - 4};
    };
    const auto merit = [&](Op op, Located<T> each) {
      const auto place =
          std::ranges::find_if(ascending,
                               [&](T value) {
                                 return value == each.value &&
                                        std::signbit(value) == std::signbit(each.value);
                               }) -
          ascending.begin();
      return std::pair(op == Op::max || std::isnan(each.value) ? place : -place, -each.index);
    };
    check_folds<Located<T>>({Op::min, Op::max}, draw,
                            [&](Op op, Located<T> left, Located<T> right) {
                              return merit(op, right) > merit(op, left) ? right : left;
                            });
  }

  template <class T>
  void check_integers() {
    using Unsigned = std::make_unsigned_t<T>;
    for (const std::size_t length : kLengths) {
      std::array<std::vector<T>, 4> terms;
      for (std::vector<T>& values : terms) {
        values.resize(length);
        for (T& value : values) value = static_cast<T>(random());
      }
      std::vector<T> expected(length);
      for (std::size_t i = 0; i < length; ++i) {
        const auto bits = [&](int term) { return static_cast<Unsigned>(terms[term][i]); };
        const auto sum = static_cast<T>(bits(0) + bits(1) + bits(2));
        expected[i] = static_cast<T>(static_cast<Unsigned>(sum / 3) + bits(3));
      }
      const std::array<const void*, 3> inputs = {terms[0].data(), terms[1].data(), terms[2].data()};
      target.reduce({.inputs = inputs,
                     .input_dtype = kDTypeOf<T>,
                     .output = terms[3],
                     .divisor = 3,
                     .accumulate = true});
      EXPECT_EQ(terms[3], expected) << name_of(kDTypeOf<T>);

      for (const Op op : {Op::prod, Op::min, Op::max}) {
        for (std::size_t i = 0; i < length; ++i) {
          const std::pair<T, T> ends = std::minmax({terms[0][i], terms[1][i], terms[2][i]});
          expected[i] = op == Op::min ? ends.first : ends.second;
          if (op != Op::prod) continue;
          __builtin_mul_overflow(terms[0][i], terms[1][i], &expected[i]);
          __builtin_mul_overflow(expected[i], terms[2][i], &expected[i]);
        }
        target.reduce({.inputs = inputs, .input_dtype = kDTypeOf<T>, .output = terms[3], .op = op});
        EXPECT_EQ(terms[3], expected) << name_of(op) << " of " << name_of(kDTypeOf<T>);
      }
    }
  }
};

TEST_P(Reduce, AllDTypesWaysAndLengths) {
  for (const DType from : kFloatDTypes) {
    for (const DType to : kFloatDTypes) {
      for (const int ways : {1, 2, 3, 4, 7, 33}) {
        for (const std::size_t length : kLengths) {
          ReferenceReduction reference{.inputs = {},
                                       .nodes = {},
                                       .input_dtype = from,
                                       .output_dtype = to,
                                       .divisor = random() % 2 == 0 ? 1.0 : ways};
          for (int way = 0; way < ways; ++way) {
            reference.inputs.push_back(random_values(random, from, length));
          }
          if (random() % 2 == 0) reference.added = random_values(random, to, length);
          ASSERT_TRUE(reduces_right(reference)) << ways << " inputs of " << name_of(from);
        }
      }
    }
  }
}

TEST_P(Reduce, AllSixteenBitValuesWithRandomPartners) {
  std::vector<std::uint16_t> patterns(65536);
  std::iota(patterns.begin(), patterns.end(), 0);
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const std::vector<double> all = read({patterns.data(), patterns.size(), dtype});
    std::vector<double> partners = all;
    std::shuffle(partners.begin(), partners.end(), random);
    for (const double divisor : {1.0, 2.0, 3.0}) {
      EXPECT_TRUE(reduces_right({{all, partners}, {}, dtype, dtype, divisor}));
    }
  }
}

TEST_P(Reduce, SpecialValues) {
  const std::vector<double> left = {kInfinity, kInfinity, std::nan(""), -0.0, 0x1p-149, 0x1p127};
  const std::vector<double> right = {-kInfinity, 1, 1, -0.0, 0x1p-148, 0x1p127};
  for (const DType to : kFloatDTypes) {
    EXPECT_TRUE(reduces_right({{left, right}, {}, DType::f32, to, 2}));
  }
}

TEST_P(Reduce, ProductsMinimaAndMaxima) {
  const double nan = std::nan("");
  const std::vector<double> left = {nan, 1, 0.0, -0.0, -0.0, kInfinity, -kInfinity, 0, 3};
  const std::vector<double> right = {1, nan, -0.0, 0.0, -0.0, 2, nan, kInfinity, 3};
  for (const Op op : {Op::prod, Op::min, Op::max}) {
    for (const DType from : kFloatDTypes) {
      for (const DType to : kFloatDTypes) {
        EXPECT_TRUE(reduces_right({{left, right, left}, {}, from, to, 1, {}, op})) << name_of(op);
        const auto draw = [&] { return random_values(random, from, 131); };
        EXPECT_TRUE(reduces_right({{draw(), draw(), draw()}, {}, from, to, 1, {}, op}));
      }
    }
  }
  std::vector<float> lowest(1);
  const std::array terms = {-0.0F, 0.0F};
  const std::array<const void*, 2> inputs = {&terms[1], terms.data()};
  target.reduce({.inputs = inputs, .output = lowest, .op = Op::min});
  EXPECT_TRUE(holds(lowest, {-0.0}));
}

TEST_P(Reduce, TheOutputMayBeAnInput) {
  std::vector<float> first(37);
  std::vector<float> second(37, 100);
  std::iota(first.begin(), first.end(), 0.0F);
  const std::array<const void*, 3> inputs = {second.data(), first.data(), second.data()};
  target.reduce({.inputs = inputs, .input_dtype = DType::f32, .output = first});
  for (std::size_t i = 0; i < first.size(); ++i) EXPECT_EQ(first[i], 200 + i);
}

TEST_P(Reduce, IntegersWrapAndTruncate) {
  check_integers<std::int8_t>();
  check_integers<std::uint8_t>();
  check_integers<std::int16_t>();
  check_integers<std::uint16_t>();
  check_integers<std::int32_t>();
  check_integers<std::uint32_t>();
  check_integers<std::int64_t>();
  check_integers<std::uint64_t>();
}

TEST_P(Reduce, LocatedValuesPreferNaNAndThenTheLowestIndex) {
  check_located<double>();
  check_located<float>();
  check_located<std::int64_t>();
  check_located<std::int32_t>();
}

TEST_P(Reduce, LogicalAndBitwiseOps) {
  using enum Op;
  check_folds<std::uint32_t>(
      {logical_and, logical_or, logical_xor, bit_and, bit_or, bit_xor},
      [&] { return static_cast<std::uint32_t>(random() % 4 << random() % 31); },
      [](Op op, std::uint32_t left, std::uint32_t right) {
        if (op < bit_and) {
          left = std::min(left, 1U);
          right = std::min(right, 1U);
        }
        if (op == logical_and || op == bit_and) return left & right;
        return op == logical_or || op == bit_or ? left | right : left ^ right;
      });
}

RUN_ON_ALL_TARGETS(Reduce);

}  // namespace
}  // namespace meshard::test
