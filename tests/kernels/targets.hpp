#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <array>
#include <cstdint>
#include <random>
#include <string>

#include "kernels/host/kernels.hpp"

namespace meshard::test {

/// Around every vector width, and beyond one tile.
inline constexpr std::array<std::size_t, 16> kLengths = {0,  1,  2,  3,  5,  7,  8,   9,
                                                         15, 16, 17, 31, 33, 67, 129, 2051};

/// Runs a test on one SIMD target.
class OnTarget : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_STREQ(kernels::host::simd_target(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  std::size_t misalignment() { return random() % 64; }

  std::mt19937_64 random{1};
};

}  // namespace meshard::test

#define RUN_ON_ALL_TARGETS(suite)                                                           \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& target) { return hwy::TargetName(target.param); })
