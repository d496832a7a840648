#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace meshard {

/// Integers wrap, and their average truncates. min and max give NaN if any input is NaN.
/// The logical and bitwise ops take integers and bool. A logical op gives 0 or 1.
enum class Op : std::uint8_t {
  sum,
  avg,
  prod,
  min,
  max,
  logical_and,
  logical_or,
  logical_xor,
  bit_and,
  bit_or,
  bit_xor,
};

[[nodiscard]] constexpr std::string_view name_of(Op op) noexcept {
  constexpr std::array<std::string_view, 11> kOps = {
      "sum",        "avg",         "prod",    "min",    "max",    "logical_and",
      "logical_or", "logical_xor", "bit_and", "bit_or", "bit_xor"};
  return op <= Op::bit_xor ? kOps[static_cast<std::size_t>(op)] : "an unknown op";
}

/// Who adds, on GPUs. The host's sums are always ordered. An average is never ncclAvg: meshard's
/// kernel divides the sum. The min and max of floats are always ordered, since NCCL's drop NaN.
/// So are the ops and dtypes that NCCL lacks.
enum class SumOrder : std::uint8_t {
  /// For 16-bit floats: ordered inside a node, then native in f32 between nodes. Otherwise native.
  automatic,
  /// The input travels as it is, and meshard's kernel adds it up. The bits are the host's.
  ordered,
  /// NCCL adds, in an order of its own. From a 16-bit dtype into the same one, it may round after
  /// each addition.
  native,
};

[[nodiscard]] constexpr std::string_view name_of(SumOrder order) noexcept {
  if (order == SumOrder::automatic) return "automatic";
  return order == SumOrder::ordered ? "ordered" : "native";
}

/// The square root of the sum of squares, or the largest magnitude.
enum class Norm : std::uint8_t { two, max };

}  // namespace meshard
