#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/on_both.hpp"
#include "meshard/reduction.hpp"

namespace meshard::kernels {

/// One step of a reduction of integers, which wrap.
template <class T>
MESHARD_ON_BOTH constexpr T combine_integers(Op op, T left, T right) {
  using Wrapping = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
  if (op == Op::min) return right < left ? right : left;
  if (op == Op::max) return right > left ? right : left;
  // NOLINTBEGIN(bugprone-signed-char-misuse): these are numbers, and only their low bits are kept.
  const auto first = static_cast<Wrapping>(left);
  const auto second = static_cast<Wrapping>(right);
  // NOLINTEND(bugprone-signed-char-misuse)
  return static_cast<T>(op == Op::prod ? first * second : first + second);
}

}  // namespace meshard::kernels
