#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/arithmetic.hpp"
#include "kernels/on_both.hpp"
#include "meshard/reduction.hpp"

// One step of a reduction, for single elements.

namespace meshard::kernels {

/// Integers wrap.
template <class T>
MESHARD_ON_BOTH constexpr T combine_integers(Op op, T left, T right) {
  using Wrapping = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
  // NOLINTBEGIN(bugprone-signed-char-misuse): these are numbers, and only their low bits are kept.
  const auto first = static_cast<Wrapping>(left);
  const auto second = static_cast<Wrapping>(right);
  // NOLINTEND(bugprone-signed-char-misuse)
  const auto truth = [](T value) { return value != 0 ? 1U : 0U; };
  switch (op) {
    case Op::min: return right < left ? right : left;
    case Op::max: return right > left ? right : left;
    case Op::prod: return static_cast<T>(first * second);
    case Op::logical_and: return static_cast<T>(truth(left) & truth(right));
    case Op::logical_or: return static_cast<T>(truth(left) | truth(right));
    case Op::logical_xor: return static_cast<T>(truth(left) ^ truth(right));
    case Op::bit_and: return static_cast<T>(first & second);
    case Op::bit_or: return static_cast<T>(first | second);
    case Op::bit_xor: return static_cast<T>(first ^ second);
    default: return static_cast<T>(first + second);
  }
}

/// An integer that is largest for the value that min or max takes. NaN beats all numbers, and -0
/// lies below +0.
template <class T>
MESHARD_ON_BOTH auto preference_of(Op op, T value) {
  using Bits = std::conditional_t<sizeof(T) == 8, std::int64_t, std::int32_t>;
  Bits bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  const Bits flipped = op == Op::min ? -1 : 0;
  if constexpr (std::is_floating_point_v<T>) {
    constexpr auto kLargest = static_cast<Bits>(~std::make_unsigned_t<Bits>{0} >> 1);
    constexpr auto kInfinity = static_cast<Bits>(sizeof(T) == 8 ? 0x7FF0000000000000 : 0x7F800000);
    return (bits & kLargest) > kInfinity ? kLargest : (bits < 0 ? bits ^ kLargest : bits) ^ flipped;
  } else {
    return bits ^ flipped;
  }
}

/// Lets sums and maxima share one all_reduce. A word is a number of 127 bits, with `index` as its
/// upper half. If the sign bit of `index` is set the larger word is kept, and otherwise they add.
MESHARD_ON_BOTH inline Located<std::int64_t> merge_statistics(Located<std::int64_t> left,
                                                              Located<std::int64_t> right) {
  const auto left_low = static_cast<std::uint64_t>(left.value);
  const auto right_low = static_cast<std::uint64_t>(right.value);
  if (left.index < 0) {
    return right.index > left.index || (right.index == left.index && right_low > left_low) ? right
                                                                                           : left;
  }
  const std::uint64_t low = left_low + right_low;
  return {static_cast<std::int64_t>(low), left.index + right.index + (low < left_low ? 1 : 0)};
}

template <class T>
MESHARD_ON_BOTH Located<T> combine(Op op, Located<T> left, Located<T> right) {
  if constexpr (std::is_same_v<T, std::int64_t>) {
    if (op == detail::kMergeStatistics) return merge_statistics(left, right);
  }
  const auto first = preference_of(op, left.value);
  const auto second = preference_of(op, right.value);
  const bool takes_right = second > first || (second == first && right.index < left.index);
  return {takes_right ? right.value : left.value, takes_right ? right.index : left.index};
}

/// An average counts as a sum.
template <class T>
MESHARD_ON_BOTH T combine(Op op, T left, T right) {
  if constexpr (std::is_integral_v<T>) {
    return combine_integers(op, left, right);
  } else {
    if (op == Op::min || op == Op::max)
      return preference_of(op, right) > preference_of(op, left) ? right : left;
    return op == Op::prod ? left * right : left + right;
  }
}

}  // namespace meshard::kernels
