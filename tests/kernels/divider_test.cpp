// The box copy's tests have small indices. This takes its division to the end of its range.

#include "kernels/cuda/divider.cuh"

#include <gtest/gtest.h>

#include <random>

namespace meshard::test {
namespace {

TEST(Divider, GivesTheQuotientAndRemainderOfAllNumbersBelowTwoToThe63) {
  constexpr std::uint64_t kLargest = (std::uint64_t{1} << 63) - 1;
  std::mt19937_64 random{1};
  for (unsigned bits = 0; bits < 63; ++bits) {
    const std::uint64_t power = std::uint64_t{1} << bits;
    for (const std::uint64_t divisor :
         {power, power + 1, (2 * power) - 1, power + (random() % power)}) {
      const auto divider = kernels::cuda::Divider::by(divisor);
      const std::uint64_t multiple = kLargest / divisor * divisor;
      for (const std::uint64_t dividend : {std::uint64_t{0}, divisor - 1, divisor, multiple - 1,
                                           multiple, kLargest, random() & kLargest}) {
        std::uint64_t quotient = dividend;
        ASSERT_EQ(divider.divide(quotient), dividend % divisor) << dividend << " % " << divisor;
        ASSERT_EQ(quotient, dividend / divisor) << dividend << " / " << divisor;
      }
    }
  }
}

}  // namespace
}  // namespace meshard::test
