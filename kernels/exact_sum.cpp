#include "kernels/exact_sum.hpp"

#include <algorithm>
#include <bit>
#include <limits>

namespace meshard::kernels {
namespace {

using Wide = __uint128_t;
using Magnitude = std::array<std::uint32_t, kLimbs>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

int bit_length(const Magnitude& number) {
  for (int limb = kLimbs; limb-- > 0;) {
    if (number[limb] != 0) return (32 * limb) + static_cast<int>(std::bit_width(number[limb]));
  }
  return 0;
}

/// The leading bits of a number, and whether any of the others is set.
struct Leading {
  Wide bits = 0;
  bool is_inexact = false;
};

/// All bits from `lowest` up, which may be negative. They must fit.
Leading bits_from(const Magnitude& number, int lowest) {
  Leading leading;
  for (int limb = 0; limb < kLimbs; ++limb) {
    if (number[limb] == 0) continue;
    const int shift = (32 * limb) - lowest;
    const Wide digit = number[limb];
    const int dropped = std::clamp(-shift, 0, 32);
    leading.bits |= (digit >> dropped) << std::max(shift, 0);
    leading.is_inexact = leading.is_inexact || (digit >> dropped) << dropped != digit;
  }
  return leading;
}

/// The f64 nearest to bits * 2^exponent. There are from 55 to 64 bits.
double round_to_f64(Leading leading, int exponent) {
  const int width = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(leading.bits)));
  const int dropped = std::max(width - 53, -1074 - exponent);
  if (dropped > width) return 0;
  const Wide half = (Wide{1} << dropped) / 2;
  const Wide rest = leading.bits & ((2 * half) - 1);
  auto kept = static_cast<std::uint64_t>(leading.bits >> dropped);
  if (rest > half || (rest == half && (leading.is_inexact || kept % 2 == 1))) ++kept;
  // The leading bit of a normal number adds 1 to the exponent's field, and a carry one more.
  const auto field = static_cast<std::uint64_t>(std::min(exponent + dropped + 1074, 2046));
  return std::bit_cast<double>(
      std::min((field << 52) + kept, std::bit_cast<std::uint64_t>(kInfinity)));
}

Wide floor_of_root(Wide square) {
  Wide root = 0;
  for (int bit = 62; bit >= 0; --bit) {
    const Wide larger = root | (Wide{1} << bit);
    if (larger * larger <= square) root = larger;
  }
  return root;
}

}  // namespace

ExactSum ExactSum::of(ExactNumber term) {
  ExactSum sum;
  add_product(term, {}, /*is_negated=*/false,
              [&](int word, std::int64_t amount) { sum.words_[word] += amount; });
  carry(sum.words_);
  return sum;
}

void ExactSum::carry(Words words) {
  for (int limb = 0; limb + 1 < kLimbs; ++limb) {
    words[limb + 1] += words[limb] >> 32;
    words[limb] &= UINT32_MAX;
  }
}

void ExactSum::add(std::span<const std::int64_t, kSumWords> words) {
  for (int word = 0; word < kSumWords; ++word) words_[word] += words[word];
  carry(words_);
}

// A negative sum travels in two's complement, modulo 2^(32 * kLimbs).
void ExactSum::to_lanes(std::span<Lane, kLanes> lanes) const {
  const auto digit = [&](std::size_t word) -> std::uint64_t {
    return word < kLimbs ? static_cast<std::uint32_t>(words_[word])
                         : std::min<std::int64_t>(words_[word], 1);
  };
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = {static_cast<std::int64_t>(digit(3 * lane) | (digit((3 * lane) + 1) << 32)),
                   static_cast<std::int64_t>(digit((3 * lane) + 2))};
  }
}

ExactSum ExactSum::from_lanes(std::span<const Lane, kLanes> lanes) {
  ExactSum sum;
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    sum.words_[3 * lane] = lanes[lane].value & UINT32_MAX;
    sum.words_[(3 * lane) + 1] = (lanes[lane].value >> 32) & UINT32_MAX;
    sum.words_[(3 * lane) + 2] = lanes[lane].index;
  }
  carry(sum.words_);
  sum.words_[kLimbs - 1] = static_cast<std::int32_t>(sum.words_[kLimbs - 1]);
  return sum;
}

double ExactSum::divided_by(std::uint64_t count) const {
  const bool is_high = words_[kInfinities] > 0;
  const bool is_low = words_[kInfinities + 1] > 0;
  if (words_[kNaNs] > 0 || (is_high && is_low) || count == 0) return kNaN;
  if (is_high || is_low) return is_high ? kInfinity : -kInfinity;

  std::array words = words_;
  const bool is_negative = words[kLimbs - 1] < 0;
  if (is_negative) {
    for (std::int64_t& word : words) word = -word;
    carry(words);
  }
  Magnitude quotient{};
  Wide rest = 0;
  for (int limb = kLimbs; limb-- > 0;) {
    rest = (rest << 32) | static_cast<std::uint32_t>(words[limb]);
    if (rest == 0) continue;
    quotient[limb] = static_cast<std::uint32_t>(count == 1 ? rest : rest / count);
    rest -= Wide{quotient[limb]} * count;
  }
  const int length = bit_length(quotient);
  Leading leading = bits_from(quotient, length - 64);
  leading.is_inexact = leading.is_inexact || rest != 0;
  const double magnitude = length == 0 ? 0 : round_to_f64(leading, length - 64 + kLowestExponent);
  return is_negative ? -magnitude : magnitude;
}

double ExactSum::square_root() const {
  if (words_[kNaNs] > 0) return kNaN;
  if (words_[kInfinities] > 0) return kInfinity;
  Magnitude square{};
  for (int limb = 0; limb < kLimbs; ++limb) square[limb] = static_cast<std::uint32_t>(words_[limb]);
  const int length = bit_length(square);
  if (length == 0) return 0;
  // An even exponent, and 123 or 124 bits.
  const int lowest = (length - 123) & ~1;
  const Leading leading = bits_from(square, lowest);
  const Wide root = floor_of_root(leading.bits);
  return round_to_f64({root, leading.is_inexact || root * root != leading.bits},
                      (lowest + kLowestExponent) / 2);
}

}  // namespace meshard::kernels
