#include "checkpoint/files/finite.hpp"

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
  const std::size_t words = elements.size() / sizeof(std::uint64_t);
  std::uint64_t carries = 0;
  for (std::size_t index = 0; index < words; ++index) {
    std::uint64_t word = 0;
    std::memcpy(&word, &elements[index * sizeof(word)], sizeof(word));
    carries |= (word & exponents) + ones;
  }
  std::uint64_t last = 0;
  if (const std::size_t rest = elements.size() % sizeof(last); rest > 0) {
    std::memcpy(&last, &elements[words * sizeof(last)], rest);
  }
  return ((carries | ((last & exponents) + ones)) & signs) == 0;
}

}  // namespace meshard::detail
