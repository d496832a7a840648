#pragma once

#include <cstdint>
#include <type_traits>

#include "meshard/dtype.hpp"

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

/// The same for an integer dtype.
template <class Body>
auto with_integer_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::i8: return body(std::int8_t{});
    case DType::u8: return body(std::uint8_t{});
    case DType::i32: return body(std::int32_t{});
    case DType::u32: return body(std::uint32_t{});
    case DType::i64: return body(std::int64_t{});
    default: return body(std::uint64_t{});
  }
}

/// The lanes that hold values on their way between two float types.
template <class In, class Out>
using LaneFor =
    std::conditional_t<std::is_same_v<In, double> || std::is_same_v<Out, double>, double, float>;

}  // namespace meshard::kernels
