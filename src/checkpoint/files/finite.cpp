#include "checkpoint/files/finite.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace meshard::detail {
namespace {

/// The exponent bits of as many floats as fit into 64 bits.
std::uint64_t exponent_bits_of(DType dtype) {
  if (dtype == DType::f16) return 0x7C00'7C00'7C00'7C00;
  if (dtype == DType::bf16) return 0x7F80'7F80'7F80'7F80;
  return dtype == DType::f32 || dtype == DType::c64 ? 0x7F80'0000'7F80'0000 : 0x7FF0'0000'0000'0000;
}

}  // namespace

// NaN and the infinities have an exponent of all ones. Adding 1 to that, and only to that, carries
// into the sign bit.
bool are_finite(std::span<const std::byte> elements, DType dtype) {
  const std::uint64_t exponents = exponent_bits_of(dtype);
  const std::uint64_t ones = exponents & ~(exponents << 1);
  const std::uint64_t signs = exponents + ones;
  // One sum for each word of a cache line, so that the processor can work on all at once.
  using Line = std::array<std::uint64_t, 8>;
  Line carries{};
  const auto add = [&](const std::byte* bytes) {
    for (std::size_t index = 0; index < carries.size(); ++index) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes + (index * sizeof(word)), sizeof(word));
      carries[index] |= (word & exponents) + ones;
    }
  };
  for (; elements.size() >= sizeof(Line); elements = elements.subspan(sizeof(Line)))
    add(elements.data());
  std::array<std::byte, sizeof(Line)> last{};
  std::ranges::copy(elements, last.begin());
  add(last.data());
  return std::ranges::none_of(carries, [&](std::uint64_t word) { return (word & signs) != 0; });
}

}  // namespace meshard::detail
