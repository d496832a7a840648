#include <array>

#include "core/views.hpp"
#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/float8.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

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

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(encode);
HWY_EXPORT(decode);

// Other dtypes pass through a tile of f32, which stays in the nearest cache.
// NOLINTNEXTLINE(misc-no-recursion): the casts to and from the tile are not of 8-bit floats.
void cast_float8(ConstView input, View output) {
  const StandardFloatMode mode;
  std::array<float, 1024> floats;  // NOLINT(*-member-init)
  for (std::size_t done = 0; done < input.count(); done += floats.size()) {
    ConstView from = detail::clamp(input, done, floats.size());
    const View to = output.slice(done, from.count());
    const View tile(floats.data(), from.count());
    if (from.dtype() == DType::f64) {
      for (std::size_t at = 0; at < from.count(); ++at)
        floats[at] = rounded_to_odd(element_at<double>(from.data(), at));
      from = tile;
    } else if (from.dtype() != DType::f32) {
      detail::is_float8(from.dtype()) ? HWY_DYNAMIC_DISPATCH(decode)(from, floats.data())
                                      : cast(from, tile);
      from = tile;
    }
    detail::is_float8(to.dtype()) ? HWY_DYNAMIC_DISPATCH(encode)(from, to) : cast(from, to);
  }
}

}  // namespace meshard::kernels::host
#endif
