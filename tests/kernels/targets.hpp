#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <memory>
#include <ostream>
#include <random>
#include <string>

#include "kernels/host/kernels.hpp"

namespace meshard::test {

/// Around every vector width, and beyond one tile or block.
inline constexpr std::array<std::size_t, 16> kLengths = {0,  1,  2,  3,  5,  7,  8,   9,
                                                         15, 16, 17, 31, 33, 67, 129, 2051};

/// A processor's kernels, with the host's signatures and on host memory.
struct Target {
  std::string name;
  std::int64_t simd = 0;  ///< Highway's number, or 0 for a GPU.
  void (*select)(const Target& target) = nullptr;
  decltype(&kernels::host::cast) cast_with = nullptr;
  decltype(&kernels::host::reduce) reduce = nullptr;
  decltype(&kernels::host::sum_of_squares) sum_of_squares = nullptr;
  decltype(&kernels::host::largest_magnitude) largest_magnitude = nullptr;
  decltype(&kernels::host::scale) scale = nullptr;
  decltype(&kernels::host::adamw) adamw = nullptr;
  decltype(&kernels::host::sgd) sgd = nullptr;
  decltype(&kernels::host::copy_box) copy_box = nullptr;
  decltype(&kernels::host::fill_random) fill_random = nullptr;
  decltype(&kernels::host::quantize) quantize = nullptr;
  decltype(&kernels::host::dequantize) dequantize = nullptr;

  void cast(ConstView input, View output, kernels::host::Stores stores = {}) const {
    cast_with(input, output, stores);
  }

  friend std::ostream& operator<<(std::ostream& out, const Target& target) {
    return out << target.name;
  }
};

/// A program links simd_targets.cpp or gpu_target.cpp.
std::vector<Target> targets();

class OnTarget : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override { target.select(target); }

  std::size_t misalignment() { return random() % 2 == 0 ? random() % 64 : random() % 8 * 8; }

  kernels::host::Stores any_stores() { return static_cast<kernels::host::Stores>(random() % 2); }

  const Target& target = GetParam();
  std::mt19937_64 random{1};
};

}  // namespace meshard::test

#define RUN_ON_ALL_TARGETS(suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::meshard::test::targets()), \
                           testing::PrintToStringParamName())
