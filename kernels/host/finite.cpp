#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "kernels/host/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/finite.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

// NaN and the infinities have an exponent of all ones. Adding 1 to that, and only to that, carries
// into the sign bit.
bool lacks_full_exponents(std::span<const std::byte> bytes, std::uint64_t exponents) {
  const std::uint64_t ones = exponents & ~(exponents << 1);
  const hn::ScalableTag<std::uint64_t> d;
  const std::size_t stride = hn::Lanes(d) * sizeof(std::uint64_t);
  auto carries = hn::Zero(d);
  // The elements may lie at any address, and zeros are finite.
  std::array<std::uint64_t, hn::MaxLanes(d)> words{};
  for (; bytes.size() >= stride; bytes = bytes.subspan(stride)) {
    std::memcpy(words.data(), bytes.data(), stride);
    carries = hn::Or(carries, hn::Add(hn::And(hn::LoadU(d, words.data()), hn::Set(d, exponents)),
                                      hn::Set(d, ones)));
  }
  hn::StoreU(carries, d, words.data());
  std::uint64_t all = 0;
  for (std::size_t lane = 0; lane < hn::Lanes(d); ++lane) all |= words[lane];
  for (std::size_t done = 0; done < bytes.size(); done += sizeof(std::uint64_t)) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[done], std::min(sizeof(word), bytes.size() - done));
    all |= (word & exponents) + ones;
  }
  return (all & (exponents + ones)) == 0;
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {
namespace {

/// The exponent bits of as many floats as fit into 64 bits.
std::uint64_t exponent_bits_of(DType dtype) {
  if (dtype == DType::f16) return 0x7C00'7C00'7C00'7C00;
  if (dtype == DType::bf16) return 0x7F80'7F80'7F80'7F80;
  return dtype == DType::f32 || dtype == DType::c64 ? 0x7F80'0000'7F80'0000 : 0x7FF0'0000'0000'0000;
}

}  // namespace

HWY_EXPORT(lacks_full_exponents);

bool are_finite(std::span<const std::byte> elements, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(lacks_full_exponents)(elements, exponent_bits_of(dtype));
}

}  // namespace meshard::kernels::host
#endif
