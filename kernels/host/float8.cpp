#include <array>

#include "core/views.hpp"
#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/float8.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

// Plain loops over the functions that the GPU uses too, which the compiler vectorises per target.

template <class T>
HWY_INLINE void encode_as(const void* HWY_RESTRICT floats, std::uint8_t* HWY_RESTRICT codes,
                          std::size_t count) {
  for (std::size_t at = 0; at < count; ++at)
    codes[at] = to_float8<T>(element_at<float>(floats, at)).bits;
}

HWY_FLATTEN void encode(ConstView floats, View codes) {
  auto* const bytes = static_cast<std::uint8_t*>(codes.data());
  codes.dtype() == DType::f8_e4m3 ? encode_as<Float8E4M3>(floats.data(), bytes, codes.count())
                                  : encode_as<Float8E5M2>(floats.data(), bytes, codes.count());
}

template <class T>
HWY_INLINE void decode_as(const std::uint8_t* HWY_RESTRICT codes, float* HWY_RESTRICT floats,
                          std::size_t count) {
  for (std::size_t at = 0; at < count; ++at) floats[at] = from_float8(T{codes[at]});
}

HWY_FLATTEN void decode(ConstView codes, float* floats) {
  const auto* const bytes = static_cast<const std::uint8_t*>(codes.data());
  codes.dtype() == DType::f8_e4m3 ? decode_as<Float8E4M3>(bytes, floats, codes.count())
                                  : decode_as<Float8E5M2>(bytes, floats, codes.count());
}

HWY_INLINE BFloat16 quantize_block(const std::byte* HWY_RESTRICT floats,
                                   std::uint8_t* HWY_RESTRICT codes, std::size_t count) {
  for (std::size_t line = 0; line < count * sizeof(float); line += detail::kCacheLine)
    fetch_ahead(floats + line);
  std::int32_t largest = 0;
  for (std::size_t at = 0; at < count; ++at)
    largest = std::max(largest, magnitude_bits(element_at<float>(floats, at)));
  const BlockScale scale(largest);
  if (scale.is_finite()) {
    for (std::size_t at = 0; at < count; ++at)
      codes[at] = scale.code_of(element_at<float>(floats, at));
  } else {
    std::memset(codes, kFloat8Nan, count);
  }
  return scale.stored();
}

HWY_FLATTEN void quantize_floats(const void* floats, Quantized output) {
  const std::size_t block = output.block;
  for (std::size_t index = 0; index < output.scales.count(); ++index) {
    const BFloat16 scale =
        quantize_block(static_cast<const std::byte*>(floats) + (index * block * sizeof(float)),
                       static_cast<std::uint8_t*>(output.codes.data()) + (index * block), block);
    std::memcpy(static_cast<std::byte*>(output.scales.data()) + (index * sizeof(scale)), &scale,
                sizeof(scale));
  }
}

HWY_FLATTEN void dequantize_floats(Quantized input, float* HWY_RESTRICT floats) {
  const auto* const codes = static_cast<const std::uint8_t*>(input.codes.data());
  for (std::size_t index = 0; index < input.scales.count(); ++index) {
    const auto scale = element_at<BFloat16>(input.scales.data(), index);
    for (std::size_t at = index * input.block; at < (index + 1) * input.block; ++at)
      floats[at] = dequantized({codes[at]}, scale);
  }
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(encode);
HWY_EXPORT(decode);
HWY_EXPORT(quantize_floats);
HWY_EXPORT(dequantize_floats);

namespace {

/// Calls body(offset, f32 tile) over `count` elements. Other dtypes pass through the tile, which
/// stays in the nearest cache.
template <class Body>
void in_tiles(std::size_t count, const Body& body) {
  const StandardFloatMode mode;
  alignas(detail::kCacheLine) std::array<float, 2 * kMostBlock> tile;  // NOLINT(*-member-init)
  for (std::size_t done = 0; done < count; done += tile.size())
    body(done, std::span(tile).first(std::min(tile.size(), count - done)));
}

}  // namespace

// NOLINTBEGIN(misc-no-recursion): the casts to and from a tile are not of 8-bit floats.
void cast_float8(ConstView input, View output) {
  in_tiles(input.count(), [&](std::size_t offset, std::span<float> tile) {
    ConstView from = input.slice(offset, tile.size());
    const View to = output.slice(offset, tile.size());
    if (from.dtype() != DType::f32) {
      detail::is_float8(from.dtype()) ? HWY_DYNAMIC_DISPATCH(decode)(from, tile.data())
                                      : cast(from, tile);
      from = tile;
    }
    detail::is_float8(to.dtype()) ? HWY_DYNAMIC_DISPATCH(encode)(from, to) : cast(from, to);
  });
}
// NOLINTEND(misc-no-recursion)

void quantize(ConstView values, const Quantized& output) {
  if (values.dtype() == DType::f32) {
    const StandardFloatMode mode;
    HWY_DYNAMIC_DISPATCH(quantize_floats)(values.data(), output);
    return;
  }
  in_tiles(values.count(), [&](std::size_t offset, std::span<float> tile) {
    cast(values.slice(offset, tile.size()), tile);
    HWY_DYNAMIC_DISPATCH(quantize_floats)(tile.data(), output.slice(offset, tile.size()));
  });
}

void dequantize(const Quantized& input, View values) {
  in_tiles(values.count(), [&](std::size_t offset, std::span<float> tile) {
    HWY_DYNAMIC_DISPATCH(dequantize_floats)(input.slice(offset, tile.size()), tile.data());
    cast(tile, values.slice(offset, tile.size()));
  });
}

}  // namespace meshard::kernels::host
#endif
