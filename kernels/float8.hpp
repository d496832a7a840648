#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/random.hpp"
#include "meshard/view.hpp"

// The 8-bit floats, and blocks of them that share a scale. The functions have no branches, so that
// a loop over them vectorises.

namespace meshard::kernels {

template <class T>
concept Float8 = std::is_same_v<T, Float8E4M3> || std::is_same_v<T, Float8E5M2>;

template <Float8 T>
struct Float8Format {
  static constexpr bool kIsE4M3 = std::is_same_v<T, Float8E4M3>;
  /// The mantissa bits that f32 has, and this format lacks.
  static constexpr int kDropped = kIsE4M3 ? 20 : 21;
  /// The f32 bits of the least normal number: 2^-6 or 2^-14.
  static constexpr std::int32_t kLeastNormal = (kIsE4M3 ? 121 : 113) << 23;
  /// The f32 bits of what larger numbers become: 448, or 65536, which encodes as infinity.
  static constexpr std::int32_t kCeiling = kIsE4M3 ? 0x43E00000 : 0x47800000;
};

inline constexpr std::int32_t kExponentBits = 0x7F800000;
inline constexpr std::uint8_t kFloat8Nan = 0x7F;

MESHARD_ON_BOTH inline std::int32_t magnitude_bits(float value) {
  return same_bits<std::int32_t>(value) & 0x7FFFFFFF;
}

MESHARD_ON_BOTH inline std::int32_t float8_sign(float value) {
  return (same_bits<std::int32_t>(value) >> 24) & 0x80;
}

/// Takes the f32 bits of a number from 0 to kCeiling, and rounds to nearest even.
template <Float8 T>
MESHARD_ON_BOTH std::int32_t float8_magnitude(std::int32_t bits) {
  using Format = Float8Format<T>;
  const std::int32_t own = bits & kExponentBits;
  const std::int32_t exponent = own > Format::kLeastNormal ? own : Format::kLeastNormal;
  // The last bit of this power of two is worth one step of the format, so the addition rounds.
  const std::int32_t rounder = exponent + (Format::kDropped << 23);
  const auto sum = same_bits<std::int32_t>(same_bits<float>(bits) + same_bits<float>(rounder));
  return sum - rounder + ((exponent - Format::kLeastNormal) >> Format::kDropped);
}

/// As PyTorch converts: e4m3 saturates at 448, and e5m2 overflows to infinity.
template <Float8 T>
MESHARD_ON_BOTH T to_float8(float value) {
  constexpr std::int32_t kCeiling = Float8Format<T>::kCeiling;
  const std::int32_t bits = magnitude_bits(value);
  const std::int32_t code = float8_magnitude<T>(bits < kCeiling ? bits : kCeiling);
  return {
      static_cast<std::uint8_t>((bits > kExponentBits ? kFloat8Nan : code) | float8_sign(value))};
}

/// Keeps 13 significant bits, and sets the last if any was dropped. So an f64 that passes through
/// this f32 on its way to 8 bits is rounded only once.
MESHARD_ON_BOTH inline float rounded_to_odd(double value) {
  constexpr std::uint64_t kDropped = (std::uint64_t{1} << 40) - 1;
  const auto bits = same_bits<std::uint64_t>(value);
  return static_cast<float>(same_bits<double>((bits | ((bits & kDropped) + kDropped)) & ~kDropped));
}

template <Float8 T>
MESHARD_ON_BOTH float from_float8(T value) {
  using Format = Float8Format<T>;
  constexpr std::int32_t kOne = 1 << 23;
  const std::int32_t code = value.bits & 0x7F;
  const std::int32_t moved = code << Format::kDropped;
  const auto subnormal = same_bits<std::int32_t>(same_bits<float>(moved + Format::kLeastNormal) -
                                                 same_bits<float>(Format::kLeastNormal));
  std::int32_t bits = moved < kOne ? subnormal : moved + Format::kLeastNormal - kOne;
  if constexpr (Format::kIsE4M3) {
    bits = code == kFloat8Nan ? 0x7FF00000 : bits;
  } else {
    bits = code >= 0x7C ? moved | kExponentBits : bits;
    bits = code > 0x7C ? bits | (kOne / 2) : bits;
  }
  return same_bits<float>(bits | ((value.bits & 0x80) << 24));
}

/// Whole blocks of e4m3 codes, and one bf16 scale for each block. A value is its code times its
/// block's scale.
struct Quantized {
  /// The blocks that hold these elements.
  [[nodiscard]] Quantized slice(std::size_t offset, std::size_t count) const {
    return {codes.slice(offset, count), scales.slice(offset / block, count / block), block};
  }

  View codes;
  View scales;
  std::size_t block = 0;  ///< In elements: a power of two from kLeastBlock to kMostBlock.
};

inline constexpr std::size_t kLeastBlock = 32;
inline constexpr std::size_t kMostBlock = 512;

/// The least power of two that brings a block into the range of e4m3. Multiplying by a power of two
/// is exact, so a value is the same in bf16 and in f32. A block with an infinity or a NaN becomes
/// NaN as a whole, since saturating would hide that a model has diverged.
class BlockScale {
 public:
  /// Takes the block's largest magnitude_bits.
  MESHARD_ON_BOTH explicit BlockScale(std::int32_t largest) : is_finite_(largest < kExponentBits) {
    // 448 is 1.75 x 2^8, and a mantissa above 1.75 carries into the exponent here.
    const std::int32_t exponent = is_finite_ ? ((largest + 0x1FFFFF) >> 23) - 8 : 127;
    exponent_ = exponent > 1 ? exponent : 1;
  }

  [[nodiscard]] MESHARD_ON_BOTH bool is_finite() const { return is_finite_; }

  [[nodiscard]] MESHARD_ON_BOTH BFloat16 stored() const {
    return {static_cast<std::uint16_t>(is_finite_ ? exponent_ << 7 : 0x7FFF)};
  }

  [[nodiscard]] MESHARD_ON_BOTH float inverse() const {
    return same_bits<float>((254 - exponent_) << 23);
  }

  /// For a block that is finite.
  [[nodiscard]] MESHARD_ON_BOTH std::uint8_t code_of(float value) const {
    const float scaled = value * inverse();
    return static_cast<std::uint8_t>(float8_magnitude<Float8E4M3>(magnitude_bits(scaled)) |
                                     float8_sign(scaled));
  }

 private:
  bool is_finite_;
  std::int32_t exponent_ = 0;  ///< Biased, as in f32.
};

MESHARD_ON_BOTH inline float dequantized(Float8E4M3 code, BFloat16 scale) {
  return from_float8(code) * same_bits<float>(std::uint32_t{scale.bits} << 16);
}

}  // namespace meshard::kernels
