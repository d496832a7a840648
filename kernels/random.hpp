#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/on_both.hpp"

// Random numbers that are a function of a seed and an index. They use only operations that IEEE 754
// rounds exactly, and no library's log or cos, so that every CPU and GPU gives the same bits.
// They have no branches, so that a loop over them vectorises.

namespace meshard::kernels {

struct Bits128 {
  std::uint64_t low;
  std::uint64_t high;
};

/// Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011). Words are little-endian.
MESHARD_ON_BOTH inline Bits128 philox(Bits128 counter, std::uint64_t key) {
  constexpr std::uint64_t kWord = 0xFFFFFFFF;
  std::uint64_t first = counter.low & kWord;
  std::uint64_t second = counter.low >> 32;
  std::uint64_t third = counter.high & kWord;
  std::uint64_t fourth = counter.high >> 32;
  for (std::uint64_t round = 0; round < 10; ++round) {
    const std::uint64_t left = 0xD2511F53 * first;
    const std::uint64_t right = 0xCD9E8D57 * third;
    first = (right >> 32) ^ second ^ ((key + (round * 0x9E3779B9)) & kWord);
    second = right & kWord;
    third = (left >> 32) ^ fourth ^ (((key >> 32) + (round * 0xBB67AE85)) & kWord);
    fourth = left & kWord;
  }
  return {first | (second << 32), third | (fourth << 32)};
}

template <class To, class From>
MESHARD_ON_BOTH To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

/// The top 52 bits, as a number from 1 up to 2.
MESHARD_ON_BOTH inline double one_to_two(std::uint64_t bits) {
  return same_bits<double>((bits >> 12) | 0x3FF0000000000000);
}

/// Of a positive, normal number.
MESHARD_ON_BOTH inline double natural_log(double value) {
  constexpr std::uint64_t kHalfRootOfTwo = 0x3FE6A09E667F3BCD;
  // The value is 2^exponent x fraction, with the fraction within a root of two of 1.
  const std::uint64_t moved = same_bits<std::uint64_t>(value) + 0x3FF0000000000000 - kHalfRootOfTwo;
  const double exponent = same_bits<double>((moved >> 52) | 0x4330000000000000) - (0x1p52 + 1023);
  const auto fraction = same_bits<double>((moved & 0x000FFFFFFFFFFFFF) + kHalfRootOfTwo);
  const double ratio = (fraction - 1) / (fraction + 1);
  double series = 0;
  for (int power = 21; power > 0; power -= 2) series = (series * (ratio * ratio)) + (1.0 / power);
  return (exponent * 0x1.62e42fefa39efp-1) + (2 * ratio * series);  // NOLINT(*-std-numbers)
}

/// Of an angle from -pi/2 to pi/2.
MESHARD_ON_BOTH inline double sine(double angle) {
  double series = 1;
  for (int power = 21; power > 1; power -= 2) {
    series = 1 - (series * (angle * angle) * (1.0 / (power * (power - 1))));
  }
  return angle * series;
}

/// Box and Muller's transform. A sine over half a turn has the distribution of a cosine.
MESHARD_ON_BOTH inline double standard_normal(Bits128 bits) {
  constexpr double kPi = 0x1.921fb54442d18p+1;  // NOLINT(*-std-numbers)
  const double uniform = one_to_two(bits.low) - 1;
  return sqrt(-2 * natural_log(1 - uniform)) * sine((one_to_two(bits.high) - 1.5) * kPi);
}

struct RandomFill {
  /// Before it is rounded to a tensor's dtype.
  template <bool kNormal>
  [[nodiscard]] MESHARD_ON_BOTH double at(std::uint64_t index) const {
    const Bits128 bits = philox({index, kNormal ? 1U : 0U}, seed);
    const double standard = kNormal ? standard_normal(bits) : one_to_two(bits.low) - 1;
    double value = shift + (scale * standard);
    value = value < least ? least : value;
    return value > most ? most : value;
  }

  bool normal = false;
  std::uint64_t seed = 0;
  double shift = 0;
  double scale = 1;
  /// So that rounding cannot carry a value out of a uniform range.
  double least = -HUGE_VAL;
  double most = HUGE_VAL;
};

}  // namespace meshard::kernels
