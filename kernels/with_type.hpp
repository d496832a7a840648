#pragma once

#include <cstdint>
#include <type_traits>

#include "core/views.hpp"

namespace meshard::kernels {

/// Calls body(T{}) for the C++ type of a float dtype.
template <class Body>
auto with_float_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::f64: return body(double{});
    case DType::f16: return body(Float16{});
    case DType::bf16: return body(BFloat16{});
    default: return body(float{});
  }
}

/// The same, also for the 8-bit floats.
template <class Body>
auto with_any_float_type(DType dtype, Body body) {
  if (dtype == DType::f8_e4m3) return body(Float8E4M3{});
  if (dtype == DType::f8_e5m2) return body(Float8E5M2{});
  return with_float_type(dtype, body);
}

/// The same for an integer dtype, or bool as u8.
template <class Body>
auto with_integer_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::i8: return body(std::int8_t{});
    case DType::u8:
    case DType::boolean: return body(std::uint8_t{});
    case DType::i16: return body(std::int16_t{});
    case DType::u16: return body(std::uint16_t{});
    case DType::i32: return body(std::int32_t{});
    case DType::u32: return body(std::uint32_t{});
    case DType::i64: return body(std::int64_t{});
    default: return body(std::uint64_t{});
  }
}

/// The same for the dtype of a Located.
template <class Body>
auto with_located_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::located_f64: return body(Located<double>{});
    case DType::located_f32: return body(Located<float>{});
    case DType::located_i64: return body(Located<std::int64_t>{});
    default: return body(Located<std::int32_t>{});
  }
}

/// Calls body(In{}, Out{}) for the types that a cast between two dtypes works on: the halves of
/// an element that has them, and plain bits where the dtypes are equal.
template <class Body>
void with_cast_types(DType from, DType to, Body body) {
  if (detail::has_halves(from)) {
    from = detail::half_of(from);
    to = detail::half_of(to);
  }
  if (from == to) {
    switch (size_of(from)) {
      case 1: body(std::uint8_t{}, std::uint8_t{}); break;
      case 2: body(std::uint16_t{}, std::uint16_t{}); break;
      case 4: body(std::uint32_t{}, std::uint32_t{}); break;
      default: body(std::uint64_t{}, std::uint64_t{});
    }
    return;
  }
  with_float_type(from, [&]<class In>(In input) {
    with_float_type(to, [&]<class Out>(Out output) {
      if constexpr (!std::is_same_v<In, Out>) body(input, output);
    });
  });
}

/// The lanes that hold values on their way between two float types.
template <class In, class Out>
using LaneFor =
    std::conditional_t<std::is_same_v<In, double> || std::is_same_v<Out, double>, double, float>;

}  // namespace meshard::kernels
