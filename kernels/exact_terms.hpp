#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/box_copy.hpp"
#include "kernels/on_both.hpp"
#include "meshard/view.hpp"

// The arithmetic of exact sums and of extremes that the host and the GPU share.

namespace meshard::kernels {

/// An exact sum is a fixed-point number, in limbs of 32 bits that each lie in an i64. The spare
/// bits take 2^31 additions before a carry is needed. Limb 0 counts units of 2^kLowestExponent, the
/// least product of two f64, and the last limb leaves room for 2^54 of the largest.
inline constexpr int kLimbs = 135;
inline constexpr int kLowestExponent = -2148;
/// After the limbs come the counts of the terms that are NaN, +infinity and -infinity.
inline constexpr int kNaNs = kLimbs;
inline constexpr int kInfinities = kLimbs + 1;
inline constexpr int kSumWords = kLimbs + 3;

/// The terms x * y, or x alone if y is empty. The box's input is x, and its output is y. Both are
/// real floats, or integers of one dtype.
struct Products {
  ConstView x;
  ConstView y;
  BoxCopy box;
  bool is_negated = false;
};

/// magnitude * 2^exponent, with a sign.
struct ExactNumber {
  enum class Kind : std::uint8_t { finite, infinite, nan };

  template <class T>
  MESHARD_ON_BOTH static ExactNumber of(T value) {
    if constexpr (std::is_integral_v<T>) {
      using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
      const auto bits = static_cast<std::uint64_t>(Wide{value});
      const bool is_negative = std::is_signed_v<T> && (bits >> 63) != 0;
      return {is_negative ? 0 - bits : bits, 0, is_negative};
    } else {
      const double wide = value;
      std::uint64_t bits = 0;
      memcpy(&bits, &wide, sizeof(bits));
      const auto field = static_cast<int>((bits >> 52) & 0x7FF);
      const std::uint64_t fraction = bits & ((std::uint64_t{1} << 52) - 1);
      const bool is_negative = (bits >> 63) != 0;
      if (field == 0x7FF) return {1, 0, is_negative, fraction != 0 ? Kind::nan : Kind::infinite};
      if (field == 0) return {fraction, -1074, is_negative};
      return {fraction | (std::uint64_t{1} << 52), field - 1075, is_negative};
    }
  }

  std::uint64_t magnitude = 1;
  int exponent = 0;
  bool is_negative = false;
  Kind kind = Kind::finite;
};

/// Calls add(word, amount) for the words of a sum that the product changes.
template <class Add>
MESHARD_ON_BOTH void add_product(ExactNumber x, ExactNumber y, bool is_negated, const Add& add) {
  using Kind = ExactNumber::Kind;
  const bool is_negative = (x.is_negative != y.is_negative) != is_negated;
  if (x.kind != Kind::finite || y.kind != Kind::finite) {
    const bool is_nan =
        x.kind == Kind::nan || y.kind == Kind::nan || x.magnitude == 0 || y.magnitude == 0;
    add(is_nan ? kNaNs : kInfinities + (is_negative ? 1 : 0), 1);
    return;
  }
  const int position = x.exponent + y.exponent - kLowestExponent;
  const auto add_limb = [&](int limb, std::uint32_t bits) {
    if (bits != 0) add(limb, is_negative ? -std::int64_t{bits} : std::int64_t{bits});
  };
  __uint128_t rest = __uint128_t{x.magnitude} * y.magnitude;
  int limb = position / 32;
  add_limb(limb, static_cast<std::uint32_t>(rest << (position % 32)));
  for (rest >>= 32 - (position % 32); rest != 0; rest >>= 32)
    add_limb(++limb, static_cast<std::uint32_t>(rest));
}

/// What a search for an extreme looks for.
enum class Extreme : std::uint8_t { min, max, magnitude };

/// The search keeps the largest key. NaN has the largest of all, and -0 lies below +0.
template <class T>
MESHARD_ON_BOTH std::uint64_t key_of(T value, Extreme extreme) {
  constexpr std::uint64_t kSign = std::uint64_t{1} << 63;
  std::uint64_t key = 0;
  if constexpr (std::is_integral_v<T>) {
    const ExactNumber number = ExactNumber::of(value);
    if (extreme == Extreme::magnitude) return number.magnitude;
    key = (number.is_negative ? 0 - number.magnitude : number.magnitude) ^
          (std::is_signed_v<T> ? kSign : 0);
  } else {
    const double wide = value;
    memcpy(&key, &wide, sizeof(key));
    if ((key & ~kSign) > 0x7FF0000000000000) return ~std::uint64_t{0};
    key = (key & kSign) != 0 && extreme != Extreme::magnitude ? ~key : key | kSign;
  }
  return extreme == Extreme::min ? ~key : key;
}

/// A search leaves two words: the largest key, and the complement of the first index in the box
/// that has it. Both start as 0.
inline constexpr int kExtremeWords = 2;

}  // namespace meshard::kernels
