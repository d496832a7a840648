#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"
#include "kernels/float8.hpp"

// Rounds up or down at random, so that updates below half a 16-bit step are right on average. The
// random bits are a function of the parameter, the step and the element's index in the whole
// tensor, so they do not depend on the mesh or the device.

namespace meshard::kernels {

/// Where a dense part lies in its whole tensor.
struct PartPlace {
  /// After each `run` elements of the part come `length` elements of other parts.
  struct Gap {
    std::uint64_t run;
    std::uint64_t length;
  };

  /// The row-major index, in the whole, of the part's element with this index.
  [[nodiscard]] std::uint64_t whole_index(std::uint64_t index) const {
    std::uint64_t whole = start + index;
    for (std::uint64_t gap = 0; gap < gap_count; ++gap)
      whole += index / gaps[gap].run * gaps[gap].length;
    return whole;
  }

  std::uint64_t start = 0;
  std::uint64_t gap_count = 0;
  /// The shortest run first.
  Gap gaps[detail::kMostDimensions]{};  // NOLINT(*-c-arrays): std::array is host code.
};

/// The random bits of one parameter in one step.
struct RoundingNoise {
  /// A seed of 0 turns the rounding off.
  MESHARD_ON_BOTH static RoundingNoise of(std::uint64_t seed, std::int64_t step) {
    if (seed == 0) return {};
    const std::uint64_t key = philox({static_cast<std::uint64_t>(step), 2}, seed).low;
    return {static_cast<std::uint32_t>(key) | 1, static_cast<std::uint32_t>(key >> 32)};
  }

  [[nodiscard]] MESHARD_ON_BOTH bool is_on() const { return first_key != 0; }

  /// 16 bits. Philox for each element would cost a CPU more than the whole update.
  [[nodiscard]] MESHARD_ON_BOTH std::int32_t at(std::uint32_t index) const {
    std::uint32_t bits = (index ^ first_key) * 0x9E3779B1;
    bits = ((bits ^ (bits >> 15)) + second_key) * 0x85EBCA6B;
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35;
    return static_cast<std::int32_t>(bits >> 16);
  }

  std::uint32_t first_key = 0;
  std::uint32_t second_key = 0;
};

/// One of the two f16 or bf16 numbers around the value, as an f32. A value beyond the largest
/// finite one stays as it is, for the cast that follows.
template <bool kToF16>
MESHARD_ON_BOTH float round_stochastically(float value, std::int32_t noise) {
  constexpr int kDropped = kToF16 ? 13 : 16;
  constexpr std::int32_t kLargest = kToF16 ? 0x477FE000 : 0x7F7F0000;
  const std::int32_t bits = magnitude_bits(value);
  // The subnormals of f16 are as far apart as the numbers from 2^-14 on.
  const float shift = kToF16 && bits < 0x38800000 ? 0x1p-14F : 0.0F;
  const auto shifted = same_bits<std::uint32_t>(same_bits<float>(bits) + shift);
  const std::uint32_t rounded = (shifted + (noise >> (16 - kDropped))) >> kDropped << kDropped;
  const auto result = same_bits<std::int32_t>(same_bits<float>(rounded) - shift);
  return same_bits<float>((bits < kLargest ? result : bits) | (float8_sign(value) << 24));
}

}  // namespace meshard::kernels
