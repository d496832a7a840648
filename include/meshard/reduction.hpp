#pragma once

#include <cstdint>
#include <string_view>

namespace meshard {

enum class Op : std::uint8_t { sum, avg };

/// Who adds, on GPUs. The host's sums are always ordered. An average is never ncclAvg: meshard's
/// kernel divides the sum.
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

}  // namespace meshard
