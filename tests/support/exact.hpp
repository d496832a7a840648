#pragma once

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <sstream>
#include <string>
#include <tuple>

#include "support/reference.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

// A reference for exact sums and extremes, and numbers that are hard to add. It shares no code with
// the library, and rounds in another way: by searching all f64 for the nearest.

namespace meshard::test::exact {

/// Holds any element of any real dtype, and the midpoint of two neighboring f64.
using Number = long double;
using Numbers = std::vector<Number>;
static_assert(std::numeric_limits<Number>::digits >= 64);

inline constexpr Number kInfinite = std::numeric_limits<Number>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kLargest = std::numeric_limits<double>::max();
inline constexpr double kLeast = std::numeric_limits<double>::denorm_min();
inline constexpr std::array kIntegerDTypes = {DType::i8,  DType::u8,  DType::i16,
                                              DType::u16, DType::i32, DType::u32,
                                              DType::i64, DType::u64, DType::boolean};

/// A sum of products, as a two's complement integer of 4608 bits.
class Sum {
 public:
  void add(Number x, Number y = 1) {
    if (!std::isfinite(x) || !std::isfinite(y)) {
      not_finite_ += x * y;
      return;
    }
    int position = kBitsAfterPoint - 128;
    const auto mantissa = [&](Number value) {
      int exponent = 0;
      const Number fraction = std::frexp(std::abs(value), &exponent);
      position += exponent;
      return static_cast<std::uint64_t>(std::ldexp(fraction, 64));
    };
    const __uint128_t product = __uint128_t{mantissa(x)} * mantissa(y);
    const int sign = (x < 0) == (y < 0) ? 1 : -1;
    for (int low = 0; low < 128; low += 32) {
      const __int128_t digit = static_cast<std::uint32_t>(product >> low);
      __int128_t carry = sign * (digit << ((position + low) % 64));
      for (int word = (position + low) / 64; word < kWords && carry != 0; ++word, carry >>= 64) {
        carry += words_[word];
        words_[word] = static_cast<std::uint64_t>(carry);
      }
    }
  }

  [[nodiscard]] double divided_by(Number count) const {
    if (count == 0) return kNaN;
    if (not_finite_ != 0) return static_cast<double>(not_finite_);
    const int side = sign();
    if (side == 0) return 0;
    return side * nearest([&](Number guess) { return side * sign_without(side * guess, count); });
  }

  [[nodiscard]] double square_root() const {
    if (not_finite_ != 0) return static_cast<double>(not_finite_);
    return nearest([&](Number guess) { return sign_without(guess, guess); });
  }

 private:
  static constexpr int kWords = 72;
  static constexpr int kBitsAfterPoint = 2304;

  [[nodiscard]] int sign() const {
    if (words_.back() >> 63 != 0) return -1;
    return std::ranges::count(words_, 0U) == kWords ? 0 : 1;
  }

  [[nodiscard]] int sign_without(Number x, Number y) const {
    Sum rest = *this;
    rest.add(-x, y);
    return rest.sign();
  }

  /// `compare(guess)` is the sign of the true value, which is not negative, minus the guess.
  static double nearest(const auto& compare) {
    std::uint64_t below = 0;
    auto above = std::bit_cast<std::uint64_t>(kInfinity);
    while (above - below > 1) {
      const std::uint64_t middle = (below + above) / 2;
      (compare(std::bit_cast<double>(middle)) >= 0 ? below : above) = middle;
    }
    const Number upper = std::min<Number>(std::bit_cast<double>(above), 0x1p1024L);
    const int side = compare((std::bit_cast<double>(below) + upper) / 2);
    return std::bit_cast<double>(side > 0 || (side == 0 && above % 2 == 0) ? above : below);
  }

  std::array<std::uint64_t, kWords> words_{};
  Number not_finite_ = 0;
};

/// The sum of x * y, or of x alone if y is empty.
inline Sum sum_of(const Numbers& x, const Numbers& y = {}) {
  Sum sum;
  for (std::size_t index = 0; index < x.size(); ++index)
    sum.add(x[index], y.empty() ? 1 : y[index]);
  return sum;
}

/// The index of the first largest `order(value)`. NaN beats all numbers, and +0 beats -0.
inline std::size_t first_largest(const Numbers& values, const auto& order) {
  const auto key = [&](Number value) {
    return std::isnan(value) ? std::tuple(true, Number{}, true)
                             : std::tuple(false, order(value), !std::signbit(order(value)));
  };
  return std::ranges::max_element(values, {}, key) - values.begin();
}

inline Number itself(Number value) { return value; }
inline Number negated(Number value) { return -value; }
inline Number magnitude(Number value) { return std::abs(value); }

/// Zeros differ by sign, and all NaNs are equal.
inline testing::AssertionResult same_bits(double found, double expected) {
  if (std::bit_cast<std::uint64_t>(found) == std::bit_cast<std::uint64_t>(expected) ||
      (std::isnan(found) && std::isnan(expected)))
    return testing::AssertionSuccess();
  std::ostringstream text;
  text << std::hexfloat << found << " should be " << expected;
  return testing::AssertionFailure() << text.str();
}

/// Stores the number as an element of a real dtype, which can hold it.
inline void store(Number value, DType dtype, std::byte* place) {
  if (is_castable_float(dtype)) {
    write(std::array{static_cast<double>(value)}, {place, 1, dtype});
    return;
  }
  const auto size = static_cast<std::uint64_t>(std::abs(value));
  const std::uint64_t bits = value < 0 ? 0 - size : size;
  std::memcpy(place, &bits, size_of(dtype));
}

inline Numbers draw_integers(std::mt19937_64& random, DType dtype, std::size_t count) {
  const int bits = dtype == DType::boolean ? 1 : 8 * static_cast<int>(size_of(dtype));
  const Number range = std::ldexp(Number{1}, bits);
  const bool is_signed = name_of(dtype).starts_with('i');
  const bool has_limits = random() % 2 == 0;
  Numbers values(count);
  for (Number& value : values) {
    value = static_cast<Number>((random() >> (64 - bits)) >> (random() % 2 * (random() % bits)));
    if (has_limits && random() % 4 == 0)
      value = std::array<Number, 4>{0, range - 1, range / 2, (range / 2) - 1}[random() % 4];
    if (is_signed && value >= range / 2) value -= range;
  }
  return values;
}

/// Floats below 2^top, or as near to that as the dtype allows.
inline Numbers draw_floats(std::mt19937_64& random, DType dtype, std::size_t count, int top) {
  const auto [least, most] = std::array{std::pair(-1073, 1023), std::pair(-148, 127),
                                        std::pair(-23, 15), std::pair(-132, 127)}
                                 .at(static_cast<std::size_t>(dtype));
  top = std::clamp(top, least, most);
  const int spread = std::min(std::array{0, 4, 60, 300, 2100}[random() % 5], top - least);
  // Short mantissas make ties.
  const int bits = std::array{2, 20, 53, 53}[random() % 4];
  const bool has_signs = random() % 4 != 0;
  Numbers values(count);
  for (Number& value : values) {
    const auto mantissa = static_cast<double>(random() >> (64 - bits));
    const int exponent = top - bits - static_cast<int>(random() % (spread + 1));
    value = round_to(dtype, std::ldexp(mantissa, exponent));
    if (has_signs && random() % 2 == 0) value = -value;
  }
  for (auto left = random() % 5 == 0 && count > 0 ? 1 + (random() % 3) : 0; left > 0; --left) {
    const std::size_t place = random() % count;
    values[place] = std::array{0.0, -0.0, kInfinity, kInfinity, -kInfinity, kNaN}[random() % 6];
  }
  return values;
}

struct Factors {
  Numbers x;
  Numbers y;
};

/// Of two real floats, or of one integer dtype.
inline Factors draw_factors(std::mt19937_64& random, DType of_x, DType of_y, std::size_t count) {
  if (!is_castable_float(of_x))
    return {draw_integers(random, of_x, count), draw_integers(random, of_y, count)};
  // Near the ends of f64's range, and of the ranges in which the kernels multiply in f64.
  const auto draw_top = [&] {
    const int edge = std::array{0, 0, 0, -1060, -1022, -960, -510, 510, 960, 1020}[random() % 10];
    return edge + static_cast<int>(random() % 25) - 12;
  };
  const int top = draw_top();
  const int of_products = draw_top();
  Factors factors{draw_floats(random, of_x, count, top),
                  draw_floats(random, of_y, count, of_products - top)};
  if (random() % 2 == 0) return factors;
  // All but the few smallest terms cancel, so that every low bit of the others counts.
  std::ranges::sort(factors.x, {}, [](Number x) { return std::isnan(x) ? 0 : std::abs(x); });
  for (std::size_t index = 1 + (random() % 4); index + 1 < count; index += 2) {
    factors.x[index + 1] = -factors.x[index];
    factors.y[index + 1] = factors.y[index];
  }
  std::mt19937_64 again = random;
  std::ranges::shuffle(factors.x, random);
  std::ranges::shuffle(factors.y, again);
  return factors;
}

/// A dot product of f64 whose result is known without the reference.
struct KnownDot {
  std::string name;
  Numbers x;
  Numbers y;  ///< Empty for a sum.
  double result;
};

inline std::vector<KnownDot> known_dots() {
  constexpr double kAboveOne = 1 + 0x1p-52;
  // Each pair leaves 2^-1079, which no f64 holds.
  KnownDot tiny_errors{"errors of products that underflow", {}, {}, kLeast};
  for (int pair = 0; pair < 32; ++pair) {
    tiny_errors.x.insert(tiny_errors.x.end(), {kAboveOne * 0x1p-975, -0x1p-975});
    tiny_errors.y.insert(tiny_errors.y.end(), {kAboveOne, 1 + 0x1p-51});
  }
  return {{"cancellation", {kLargest, kLeast, -kLargest}, {}, kLeast},
          {"a tie down to even", {1, 0x1p-53}, {}, 1},
          {"a tie up to even", {kAboveOne, 0x1p-53}, {}, 1 + 0x1p-51},
          {"a negative tie", {-kAboveOne, -0x1p-53}, {}, -1 - 0x1p-51},
          {"just above a tie", {1, 0x1p-53, kLeast}, {1, 1, kLeast}, kAboveOne},
          {"just below a tie", {kAboveOne, 0x1p-53, -kLeast}, {1, 1, kLeast}, kAboveOne},
          {"a carry into the exponent", {2 - 0x1p-52, 0x1p-53}, {}, 2},
          {"overflow on the way", {kLargest, kLargest, -kLargest}, {}, kLargest},
          {"a tie with infinity", {-kLargest, -0x1p970}, {}, -kInfinity},
          {"just below infinity", {kLargest, 0x1p970, -kLeast}, {}, kLargest},
          {"subnormals that make a normal", {0x1p-1022 - kLeast, kLeast}, {}, 0x1p-1022},
          {"negative zeros", {-0.0, -0.0}, {}, 0},
          {"a zero by cancellation", {-1, 1}, {}, 0},
          {"the error of a product", {kAboveOne, -1}, {kAboveOne, 1 + 0x1p-51}, 0x1p-104},
          {"products that overflow", {kLargest, 3, -kLargest}, {kLargest, 5, kLargest}, 15},
          {"products that underflow", Numbers(4, 0x1p-538), Numbers(4, 0x1p-538), kLeast},
          tiny_errors,
          {"terms near the largest", {kLargest / 2, 1, -kLargest / 4, -kLargest / 4}, {}, 1},
          {"a tie with zero", {kLeast}, {0.5}, 0},
          {"just above that tie", {kLeast, kLeast}, {0.5, kLeast}, kLeast},
          {"a subnormal tie", {kLeast}, {1.5}, 2 * kLeast},
          {"a negative result that underflows", {kLeast}, {-kLeast}, -0.0},
          {"an infinity", {kLargest, -kInfinite, kLargest}, {}, -kInfinity},
          {"both infinities", {kInfinite, 1, -kInfinite}, {}, kNaN},
          {"infinity times zero", {1, kInfinite}, {1, 0}, kNaN},
          {"infinity times a subnormal", {-kLeast}, {-kInfinite}, kInfinity},
          {"NaN times zero", {0, kInfinite}, {std::nanl(""), 1}, kNaN}};
}

/// For its lifetime, rounds in that direction. On x86 it also flushes subnormals, as a program that
/// is linked with -ffast-math does.
class OddFloatMode {
 public:
  explicit OddFloatMode(int direction) {
    std::fegetenv(&before_);
    std::fesetround(direction);
#if defined(__x86_64__)
    constexpr unsigned kFlushesResultsAndInputs = 0x8040;
    _mm_setcsr(_mm_getcsr() | kFlushesResultsAndInputs);
#endif
  }
  OddFloatMode(const OddFloatMode&) = delete;
  OddFloatMode& operator=(const OddFloatMode&) = delete;
  ~OddFloatMode() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

}  // namespace meshard::test::exact
