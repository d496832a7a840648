#pragma once

#include <bit>
#include <cstdint>

#include "kernels/cuda/primitives.cuh"

namespace meshard::kernels::cuda {

/// Divides by a number that the host knows, with a multiplication and a shift (Granlund and
/// Montgomery, 1994). A GPU has no instruction for dividing integers. All numbers are below 2^63.
struct Divider {
  static Divider by(std::uint64_t divisor) {
    __extension__ using Wide = unsigned __int128;
    const auto shift = static_cast<unsigned>(std::bit_width(divisor - 1));
    const Wide excess = (std::uint64_t{1} << shift) - divisor;
    return {divisor, static_cast<std::uint64_t>((excess << 64) / divisor) + 1, shift};
  }

  /// Leaves the quotient in `number`, and returns the remainder.
  __device__ std::uint64_t divide(std::uint64_t& number) const {
    const std::uint64_t dividend = number;
    number = (multiply_high(dividend, factor) + dividend) >> shift;
    return dividend - (number * divisor);
  }

  std::uint64_t divisor;
  std::uint64_t factor;
  unsigned shift;
};

}  // namespace meshard::kernels::cuda
